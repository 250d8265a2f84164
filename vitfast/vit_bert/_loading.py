"""Models, tokenizers and teachers by name, refused at once if they do not fit together."""

import os
from collections.abc import Sequence
from typing import Any

import torch
import transformers

from vitfast.bert import BertForMaskedLM
from vitfast.io import load_complete
from vitfast.vit import ViTForImageClassification
from vitfast.vit_bert._distillation import ImageTeacher, TextTeacher
from vitfast.vit_bert._from_bert import load_config
from vitfast.vit_bert._model import ViTBert


def load_model(name: str) -> ViTBert:
    return load_complete(ViTBert, name, config=load_config(name, "vit-bert"), dtype=torch.float32)


def load_tokenizer(name: str, config: Any) -> Any:
    if (tokenizer := _tokenizer_of(name)) is None:
        raise ValueError(f"{name} has no tokenizer: save one beside the model")
    if len(tokenizer) > config.vocab_size:
        raise ValueError(
            f"{name}: its tokenizer has {len(tokenizer)} tokens, but its model {config.vocab_size}"
        )
    return tokenizer


def load_text_teacher(name: str, tokenizer: Any, student: Any) -> TextTeacher:
    """`student` is the student's config."""
    config = load_config(name, "bert")
    if config.vocab_size != student.vocab_size:
        raise ValueError(
            f"the text teacher's vocabulary has {config.vocab_size} tokens, "
            f"but the student's has {student.vocab_size}"
        )
    if (theirs := _tokenizer_of(name)) is not None:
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
    if os.path.isdir(name) and not os.path.exists(os.path.join(name, "preprocessor_config.json")):
        return ImageTeacher(model, classes)
    processor = transformers.ViTImageProcessorPil.from_pretrained(name)
    normalisation = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
    return ImageTeacher(model, classes, *normalisation)


def _tokenizer_of(name: str) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Where there are no files, transformers makes one of the special tokens alone.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_tokens) else None
