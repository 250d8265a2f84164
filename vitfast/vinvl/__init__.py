"""The VinVL object and attribute detector, which makes the region features that OSCAR+ reads."""

from vitfast.vinvl._boxes import BoxList
from vitfast.vinvl._config import load_config
from vitfast.vinvl._extractor import RegionExtractor, Regions
from vitfast.vinvl._model import AttrRCNN

__all__ = ["AttrRCNN", "BoxList", "RegionExtractor", "Regions", "load_config"]
