"""Giving pictures and sentences a class or a score: the data, metrics and commands that the models share."""

from vitfast.labelling._commands import Commands, check_length
from vitfast.labelling._labeller import IMAGE_HEAD, TEXT_HEAD, HeldOut, Labeller, Labelling, OneHead
from vitfast.labelling._loading import (
    image_processor,
    load_config,
    load_processor,
    load_tokenizer,
    normalisation_of,
    tokenizer_of,
)
from vitfast.labelling._names import match_classes
from vitfast.labelling._pictures import ImageFolder, Pictures

__all__: list[str] = []
