"""Teachers by name, refused at once if they do not fit the student."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from vitfast.bert import BertForMaskedLM
from vitfast.io import load_complete
from vitfast.labelling import load_config, normalisation_of, tokenizer_of
from vitfast.vit import ViTForImageClassification
from vitfast.vit_bert._distillation import ImageTeacher, TextTeacher


def load_text_teacher(
    name: str, tokenizer: PreTrainedTokenizerBase, student: PreTrainedConfig
) -> TextTeacher:
    config = load_config(name, "bert")
    if config.vocab_size != student.vocab_size:
        raise ValueError(
            f"the text teacher's vocabulary has {config.vocab_size} tokens, "
            f"but the student's has {student.vocab_size}"
        )
    if (theirs := tokenizer_of(name)) is not None:
        differences = theirs.get_vocab().items() ^ tokenizer.get_vocab().items()
        if differences:
            token, index = min(differences, key=lambda entry: entry[::-1])
            raise ValueError(
                f"the text teacher's vocabulary differs from the student's at {index} ({token!r})"
            )
    return TextTeacher(load_complete(BertForMaskedLM, name, config=config, dtype=torch.float32))


def load_image_teacher(name: str, classes: Sequence[str]) -> ImageTeacher:
    config = load_config(name, "vit")
    model = load_complete(ViTForImageClassification, name, config=config, dtype=torch.float32)
    return ImageTeacher(model, classes, *normalisation_of(name))
