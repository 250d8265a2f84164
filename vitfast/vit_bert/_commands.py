"""From the options of `vitfast vit-bert` to a task, or to metrics. All is checked before the first step."""

import os
import warnings
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from vitfast.training import Run, Settings
from vitfast.vit_bert._distillation import Blend
from vitfast.vit_bert._evaluation import NEXT_SENTENCE, HeldOut, evaluate
from vitfast.vit_bert._images import ImageFolder
from vitfast.vit_bert._loading import load_image_teacher, load_model, load_text_teacher, load_tokenizer
from vitfast.vit_bert._masking import IterativeMasking
from vitfast.vit_bert._model import MASKED_TOKENS, ViTBert
from vitfast.vit_bert._sentences import REGRESSION, Sentences
from vitfast.vit_bert._tasks import IMAGE_HEAD, TEXT_HEAD, FineTuning, Pretraining
from vitfast.vit_bert._text import MaskedText

_PRETRAINING_RECIPE = (
    *("norm", "image_size", "patch_size", "channels", "dropout", "augment", "max_length", "mask_rate"),
    *("next_sentence", "alpha", "temperature", "scale_kl", "masking", "beta", "delta", "interval", "scope"),
)


def pretraining(args: Namespace, settings: Settings) -> Pretraining:
    torch.manual_seed(settings.seed)
    shape = {"image_size": args.image_size, "patch_size": args.patch_size, "num_channels": args.channels}
    rates = ("hidden_dropout_prob", "attention_probs_dropout_prob") if args.dropout is not None else ()
    model = ViTBert.from_bert(args.bert, norm=args.norm, **shape, **dict.fromkeys(rates, args.dropout))
    tokenizer = load_tokenizer(args.bert, model.config)
    images = ImageFolder(args.images, model.config, training=True, augment=args.augment)
    model.add_head(IMAGE_HEAD, images.classes)
    if args.next_sentence:
        model.add_head(NEXT_SENTENCE, ["next", "random"])

    image_teacher = load_image_teacher(args.image_teacher, images.classes) if args.image_teacher else None
    text_teacher = (
        load_text_teacher(args.text_teacher, tokenizer, model.config) if args.text_teacher else None
    )
    _check_length(args.max_length, model.config, "the model")
    if text_teacher is not None:
        _check_length(args.max_length, text_teacher.model.config, "the text teacher")

    masking = None
    if args.masking and not args.only:
        shared = model.encoder.parameters()
        masking = IterativeMasking(shared, args.beta, args.delta, args.interval, scope=args.scope)
        steps = settings.steps_for(len(images))
        if (last := (masking.total_updates - 1) * args.interval) >= steps:
            warnings.warn(
                f"the mask reaches beta at step {last + 1}, but the run has {steps}: lower --interval",
                stacklevel=1,
            )

    def masked_text(paths: Sequence[str]) -> MaskedText:
        return MaskedText(paths, tokenizer, args.max_length, args.mask_rate, args.next_sentence)

    held_out = []
    if args.eval_images:
        held_out.append(
            HeldOut("image", IMAGE_HEAD, ImageFolder(args.eval_images, model.config, images.classes))
        )
    if args.eval_text:
        held_out.append(
            HeldOut(MASKED_TOKENS, MASKED_TOKENS, masked_text(args.eval_text), args.text_batch_size)
        )
    options = {name: getattr(args, name) for name in _PRETRAINING_RECIPE}
    options |= {f"having a {name}": bool(getattr(args, name)) for name in ("image_teacher", "text_teacher")}
    return Pretraining(
        *(model, tokenizer, images, held_out, options),
        text=masked_text(args.text),
        text_batch_size=args.text_batch_size,
        image_teacher=image_teacher,
        text_teacher=text_teacher,
        blend=Blend(args.alpha, args.temperature, args.scale_kl),
        masking=masking,
        only=args.only,
    )


def fine_tuning(args: Namespace, settings: Settings) -> FineTuning:
    torch.manual_seed(settings.seed)
    model = load_model(args.model)
    tokenizer, head = load_tokenizer(args.model, model.config), _head_for(args.train, args)
    if args.image_size:
        model.resize_images(args.image_size)
    data: Any
    if not os.path.isdir(args.train):
        data = _labelled(args.train, model, tokenizer, REGRESSION if args.regression else None, args)
    elif args.regression:
        raise ValueError(f"--regression needs a table, but {args.train} is a folder")
    else:
        data = ImageFolder(args.train, model.config, training=True, augment=args.augment)
    if mixed := [path for path in args.eval if os.path.isdir(path) != os.path.isdir(args.train)]:
        raise ValueError(f"--train and --eval must both be folders or both be tables, but see {mixed[0]}")
    if model.config.heads.get(head) != data.classes:
        model.add_head(head, data.classes)
    options = {
        name: getattr(args, name) for name in ("head", "image_size", "augment", "max_length", "columns")
    }
    return FineTuning(
        model, tokenizer, data, _held_out(args.eval, model, tokenizer, args), options, head=head
    )


def evaluation(args: Namespace, run: Run) -> dict[str, float]:
    model = load_model(args.model)
    tokenizer = load_tokenizer(args.model, model.config)
    sets = _held_out(args.data, model, tokenizer, args)
    if args.text:
        _check_length(args.max_length, model.config, "the model")
        text = MaskedText(args.text, tokenizer, args.max_length, args.mask_rate, NEXT_SENTENCE in model.heads)
        sets.append(HeldOut(MASKED_TOKENS, MASKED_TOKENS, text))
    return evaluate(model.to(run.device), sets, run)


def _held_out(paths: Sequence[str], model: ViTBert, tokenizer: Any, args: Namespace) -> list[HeldOut]:
    names = [Path(path).stem for path in paths]
    names = [""] if len(paths) == 1 else names if len(set(names)) == len(names) else list(paths)
    sets = []
    for name, path in zip(names, paths, strict=True):
        if (head := _head_for(path, args)) not in model.heads:
            raise ValueError(
                f"{args.model} has no head named {head!r}, only {list(model.heads)}: fine-tune one"
            )
        sets.append(HeldOut(name, head, _labelled(path, model, tokenizer, model.config.heads[head], args)))
    return sets


def _head_for(path: str, args: Namespace) -> str:
    if not os.path.exists(path):
        raise FileNotFoundError(f"{path}: no such file or folder")
    return args.head or (IMAGE_HEAD if os.path.isdir(path) else TEXT_HEAD)


def _labelled(
    path: str, model: ViTBert, tokenizer: Any, classes: Sequence[str] | None, args: Namespace
) -> Any:
    if os.path.isdir(path):
        return ImageFolder(path, model.config, classes)
    _check_length(args.max_length, model.config, "the model")
    return Sentences(path, tokenizer, args.max_length, classes, args.columns)


def _check_length(length: int, config: Any, owner: str) -> None:
    if length > config.max_position_embeddings:
        raise ValueError(
            f"--max-length is {length}, but {owner} has {config.max_position_embeddings} positions"
        )
