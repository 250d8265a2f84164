"""The VinVL object and attribute detector, which makes the region features that OSCAR+ reads."""

from vitfast.vinvl._boxes import BoxList
from vitfast.vinvl._checkpoints import WHAT_TO_GET, LabelMap
from vitfast.vinvl._clients import DetectronCheckpointer, build_transforms, cfg, set_seed, sg_cfg
from vitfast.vinvl._coco import Aliases
from vitfast.vinvl._config import load_config
from vitfast.vinvl._corpus import COPIES, Corpus, Source, merge
from vitfast.vinvl._drawing import contact_sheet
from vitfast.vinvl._evaluation import Evaluation
from vitfast.vinvl._extraction import Extraction, keyed_images
from vitfast.vinvl._extractor import RegionExtractor
from vitfast.vinvl._model import AttrRCNN, freeze_detector
from vitfast.vinvl._photo_index import Hit, PhotoIndex
from vitfast.vinvl._photos import Answerer, Captioner, Matcher, Scored, checked_texts
from vitfast.vinvl._recipe import Recipe
from vitfast.vinvl._regions import Regions

__all__ = [
    "Answerer",
    "AttrRCNN",
    "BoxList",
    "Captioner",
    "DetectronCheckpointer",
    "Hit",
    "LabelMap",
    "Matcher",
    "PhotoIndex",
    "RegionExtractor",
    "Regions",
    "Scored",
    "build_transforms",
    "cfg",
    "load_config",
    "set_seed",
    "sg_cfg",
]
