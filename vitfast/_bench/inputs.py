"""The batches that a user's model is raced on: the user's own texts or pictures, or random ones."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from transformers import PreTrainedModel

from vitfast import labelling
from vitfast.io import find_images, read_lines
from vitfast.labelling import IMAGE_HEAD, TEXT_HEAD, HeadRecord, Pictures, Sentences
from vitfast.training import Batch

_USUAL_LENGTH = 128

Item = TypeVar("Item")


class Sample(NamedTuple):
    """The options that choose the inputs. With no `path`, they are random."""

    path: str | None = None
    rows: int = 256
    length: int | None = None
    columns: Sequence[str] | None = None
    white: float | None = None


def batches_for(model: PreTrainedModel, name: str, sample: Sample, size: int) -> list[Batch]:
    if sample.path is None:
        return [_random(model, sample.length, size)]
    if not os.path.exists(sample.path):
        raise FileNotFoundError(f"{sample.path}: no such file or folder")
    if os.path.isdir(sample.path):
        return _batches(*_pictures(model, name, sample.path, sample), sample.rows, size)
    return _batches(*_texts(model, name, sample.path, sample), sample.rows, size)


def _batches(
    items: Sequence[Item], collate: Callable[[list[Item]], Batch], most: int, size: int
) -> list[Batch]:
    items = evenly(items, most)
    return [collate(items[start : start + size]) for start in range(0, len(items), size)]


def evenly(items: Sequence[Item], most: int) -> list[Item]:
    count = min(len(items), most)
    return [items[index * len(items) // count] for index in range(count)]


def _pictures(
    model: PreTrainedModel, name: str, path: str, sample: Sample
) -> tuple[Sequence[int], Callable[[list[int]], Batch]]:
    config = labelling.vision_config(model.config)
    if hasattr(config, "vocab_size") and not hasattr(config, "patch_size"):
        raise ValueError(f"{path}: this model needs a table, or a .txt file")
    if sample.length or sample.columns:
        raise ValueError(f"--length and --columns are for text, but {path} is a folder of pictures")
    white = sample.white or labelling.read_record(name).get(IMAGE_HEAD, HeadRecord()).white
    data = Pictures(find_images([path]), labelling.pixels_for(model, name), white=white)
    return range(len(data)), lambda indices: data.collate([data[index] for index in indices])


def _texts(
    model: PreTrainedModel, name: str, path: str, sample: Sample
) -> tuple[Sequence[list[str]], Callable[[list[list[str]]], Batch]]:
    if not hasattr(model.config.get_text_config(), "vocab_size"):
        raise ValueError(f"{path}: this model needs a folder of pictures")
    how = labelling.read_record(name).get(TEXT_HEAD, HeadRecord())
    length = sample.length and labelling.check_length(sample.length, model, "the model", "--length")
    tokens = labelling.tokens_for(
        model, labelling.load_tokenizer(name, model.config), length or how.max_length
    )
    if not path.lower().endswith(".txt"):
        return Sentences(
            path, tokens, columns=sample.columns, usual=how.columns, labelled=False
        ).texts, tokens
    if not (texts := [[line.strip()] for line in read_lines(path) if line.strip()]):
        raise ValueError(f"{path}: there is no text")
    tokens.warn_if_cut(texts, path)
    return texts, tokens


def _random(model: PreTrainedModel, length: int | None, size: int) -> Batch:
    text, vision = model.config.get_text_config(), labelling.vision_config(model.config)
    inputs = {}
    if hasattr(text, "vocab_size"):
        length = length or min(labelling.positions_in(model), _USUAL_LENGTH)
        shape = size, labelling.check_length(length, model, "the model", "--length")
        inputs["input_ids"] = torch.randint(text.vocab_size, shape)
    elif length:
        raise ValueError("--length is for a model that reads text")
    if isinstance(side := getattr(vision, "image_size", None), int):
        inputs["pixel_values"] = torch.randn(size, getattr(vision, "num_channels", 3), side, side)
    if not inputs:
        raise ValueError(f"a {model.config.model_type} model has no size for random inputs: give --data")
    return inputs
