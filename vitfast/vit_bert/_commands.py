"""From the options of `vitfast vit-bert` to a task, or to metrics. All is checked before the first step."""

import warnings
from argparse import Namespace
from collections.abc import Sequence

import torch

from vitfast import labelling
from vitfast.io import load_complete
from vitfast.labelling import (
    IMAGE_HEAD,
    HeadRecord,
    ImageFolder,
    Pixels,
    check_length,
    image_processor,
    load_config,
    load_tokenizer,
)
from vitfast.training import HeldOut, Run
from vitfast.vit_bert._distillation import Blend
from vitfast.vit_bert._labeller import NamedHeads
from vitfast.vit_bert._loading import load_image_teacher, load_text_teacher
from vitfast.vit_bert._masking import IterativeMasking
from vitfast.vit_bert._model import MASKED_TOKENS, ViTBert
from vitfast.vit_bert._pretraining import Pretraining
from vitfast.vit_bert._text import NEXT_SENTENCE, MaskedText

_USUAL_LENGTH, _USUAL_MASK_RATE = 128, 0.15
_PRETRAINING_RECIPE = (
    *("norm", "image_size", "patch_size", "channels", "dropout", "augment", "max_length", "mask_rate"),
    *("next_sentence", "alpha", "temperature", "scale_kl", "masking", "beta", "delta", "interval", "scope"),
    "white",
)


class Commands(labelling.Commands):
    def load(self, to_train: bool) -> NamedHeads:
        name = self.args.model
        model = load_complete(ViTBert, name, config=load_config(name, "vit-bert"), dtype=torch.float32)
        if to_train and self.args.image_size:
            model.resize_images(self.args.image_size)
        return NamedHeads(model, load_tokenizer(name, model.config), _pixels(model))

    def pretrain(self) -> Pretraining:
        return _pretraining(self.args, self.run)

    def evaluate(self) -> dict[str, float]:
        if not self.args.data and not self.args.text:
            raise ValueError("give --data, --text or both")
        return super().evaluate()

    def held_out(self, paths: Sequence[str]) -> list[HeldOut]:
        sets, labeller = super().held_out(paths), self.labeller
        if files := getattr(self.args, "text", None):
            pairs = NEXT_SENTENCE in labeller.model.heads
            args, how = self.args, self.record_of(MASKED_TOKENS)
            if not (length := args.max_length or how.max_length):
                length = min(_USUAL_LENGTH, labelling.positions_in(labeller.model))
                warnings.warn(
                    f"{args.model} does not record its --max-length, so the texts have {length} tokens",
                    stacklevel=1,
                )
            rate = (how.mask_rate or _USUAL_MASK_RATE) if args.mask_rate is None else args.mask_rate
            length = check_length(length, labeller.model, "the model")
            text = MaskedText(files, labeller.tokenizer, length, rate, pairs)
            sets.append(HeldOut(text, MASKED_TOKENS))
        return sets


def _pixels(model: ViTBert) -> Pixels:
    return Pixels(image_processor(model.config), model.config.num_channels)


def _pretraining(args: Namespace, run: Run) -> Pretraining:
    torch.manual_seed(run.settings.seed)
    shape = {"image_size": args.image_size, "patch_size": args.patch_size, "num_channels": args.channels}
    rates = ("hidden_dropout_prob", "attention_probs_dropout_prob") if args.dropout is not None else ()
    model = ViTBert.from_bert(args.bert, norm=args.norm, **shape, **dict.fromkeys(rates, args.dropout))
    tokenizer = load_tokenizer(args.bert, model.config)
    labeller = NamedHeads(model, tokenizer, pixels := _pixels(model))
    labeller.record = {
        IMAGE_HEAD: HeadRecord(white=args.white),
        MASKED_TOKENS: HeadRecord(max_length=args.max_length, mask_rate=args.mask_rate),
    }
    images = ImageFolder(args.images, pixels, white=args.white, training=True, augment=args.augment)
    model.add_head(IMAGE_HEAD, images.classes)
    if args.next_sentence:
        model.add_head(NEXT_SENTENCE, ["next", "random"])

    image_teacher = load_image_teacher(args.image_teacher, images.classes) if args.image_teacher else None
    text_teacher = (
        load_text_teacher(args.text_teacher, tokenizer, model.config) if args.text_teacher else None
    )
    check_length(args.max_length, model, "the model")
    if text_teacher is not None:
        check_length(args.max_length, text_teacher.model, "the text teacher")

    masking = None
    if args.masking and not args.only:
        shared = model.encoder.parameters()
        masking = IterativeMasking(shared, args.beta, args.delta, args.interval, scope=args.scope)
        steps = run.settings.steps_for(len(images))
        if (last := (masking.total_updates - 1) * args.interval) >= steps:
            warnings.warn(
                f"the mask reaches beta at step {last + 1}, but the run has {steps}: lower --interval",
                stacklevel=1,
            )

    def masked_text(paths: Sequence[str]) -> MaskedText:
        return MaskedText(paths, tokenizer, args.max_length, args.mask_rate, args.next_sentence)

    held_out = []
    if args.eval_images:
        pictures = ImageFolder(args.eval_images, pixels, images.classes, white=args.white)
        held_out.append(HeldOut(pictures, IMAGE_HEAD))
    if args.eval_text:
        size = run.pass_size(args.text_batch_size)
        held_out.append(HeldOut(masked_text(args.eval_text), MASKED_TOKENS, size))
    options = {name: getattr(args, name) for name in _PRETRAINING_RECIPE}
    options |= {f"having a {name}": bool(getattr(args, name)) for name in ("image_teacher", "text_teacher")}
    return Pretraining(
        labeller,
        images,
        held_out,
        options,
        text=masked_text(args.text),
        text_batch_size=args.text_batch_size,
        image_teacher=image_teacher,
        text_teacher=text_teacher,
        blend=Blend(args.alpha, args.temperature, args.scale_kl),
        masking=masking,
        only=args.only,
    )
