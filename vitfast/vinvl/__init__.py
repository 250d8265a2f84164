"""The VinVL object and attribute detector, which makes the region features that OSCAR+ reads."""

from vitfast.vinvl._boxes import BoxList
from vitfast.vinvl._checkpoints import LabelMap
from vitfast.vinvl._config import load_config
from vitfast.vinvl._extractor import RegionExtractor, Regions
from vitfast.vinvl._model import AttrRCNN
from vitfast.vinvl._photos import Answerer, Captioner, Matcher, Scored

__all__ = [
    "Answerer",
    "AttrRCNN",
    "BoxList",
    "Captioner",
    "LabelMap",
    "Matcher",
    "RegionExtractor",
    "Regions",
    "Scored",
    "load_config",
]
