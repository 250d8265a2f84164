"""OSCAR+: drop-ins for the classes of microsoft/Oscar, and for what its scripts import with them."""

from vitfast.oscar._classifiers import (
    ImageBertForMultipleChoice,
    ImageBertForSequenceClassification,
    OscarForMultipleChoice,
)
from vitfast.oscar._config import BertConfig
from vitfast.oscar._data.source import FeatureSource
from vitfast.oscar._encoder import BertImgModel
from vitfast.oscar._inputs import Image, Layout
from vitfast.oscar._language import BertForImageCaptioning, BertImgForPreTraining
from vitfast.oscar._optim import AdamW, WarmupConstantSchedule, WarmupLinearSchedule
from vitfast.oscar._pipeline import Pipeline
from vitfast.oscar._pretrained import WEIGHTS_NAME
from vitfast.oscar._recipes import RECIPES
from vitfast.oscar._setup import Setup
from vitfast.oscar._tasks.commands import Start, fit, infer, recipe_for
from vitfast.oscar._tasks.make_corpus import make_corpus
from vitfast.oscar._tasks.split import Options
from vitfast.oscar._tensorizer import CaptionTensorizer, _truncate_seq_pair
from vitfast.oscar._tokenizer import BertTokenizer

__all__ = [
    "WEIGHTS_NAME",
    "AdamW",
    "BertConfig",
    "BertForImageCaptioning",
    "BertImgForPreTraining",
    "BertImgModel",
    "BertTokenizer",
    "CaptionTensorizer",
    "ImageBertForMultipleChoice",
    "ImageBertForSequenceClassification",
    "OscarForMultipleChoice",
    "WarmupConstantSchedule",
    "WarmupLinearSchedule",
    "_truncate_seq_pair",
]
