"""Giving pictures and sentences a class or a score: the data, metrics and commands that the models share."""

from vitfast.labelling._commands import Commands
from vitfast.labelling._examples import Labelling, Prediction
from vitfast.labelling._labeller import IMAGE_HEAD, TEXT_HEAD, Labeller
from vitfast.labelling._loading import (
    check_length,
    load_config,
    load_tokenizer,
    positions_in,
    tokenizer_of,
    tokens_for,
)
from vitfast.labelling._names import match_classes
from vitfast.labelling._one_head import OneHead, load_classifier
from vitfast.labelling._pictures import ImageFolder, Pictures
from vitfast.labelling._pixels import (
    Pixels,
    has_fixed_size,
    image_processor,
    load_processor,
    normalisation_of,
    pixels_for,
    vision_config,
)
from vitfast.labelling._record import HeadRecord, read_record
from vitfast.labelling._sentences import Sentences

__all__: list[str] = []
