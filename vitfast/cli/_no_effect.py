"""The options that other options leave with nothing to do. Each that was given gets a warning."""

import os
import warnings
from argparse import Namespace
from collections.abc import Iterator

_MASK = "beta delta interval scope"
_BLEND = "temperature scale_kl"
_DECODING = "num_beams length_penalty repetition_penalty constrained min_constraints_to_satisfy"
_HELD_OUT = "eval", "valid", "val", "eval_images", "eval_text"


def warn_of_no_effect(args: Namespace) -> None:
    given = dict(args.given)
    for applies, names, reason in _rules(vars(args)):
        for name in names.split() if applies else ():
            if flag := given.pop(name, None):
                warnings.warn(f"{flag} does nothing {reason}", stacklevel=1)


def _rules(values: dict[str, object]) -> Iterator[tuple[bool, str, str]]:
    """Whether a rule applies, the options that it concerns, and why. Commands lack each other's options."""

    def without(*names: str) -> bool:
        return any(name in values for name in names) and not any(map(values.get, names))

    yield values.get("steps") is not None, "epochs", "with --steps"
    yield without(*_HELD_OUT), "eval_every", "without held-out data"

    only = values.get("only")
    yield only is not None, f"masking {_MASK}", "with --only"
    yield only == "text", "image_teacher augment", "with --only text"
    yield only == "images", "text_teacher", "with --only images"
    yield (
        only == "images" and without("eval_text"),
        "max_length mask_rate next_sentence",
        "with --only images",
    )
    yield without("masking"), _MASK, "with --no-masking"
    yield values.get("beta") == 0, "delta interval scope", "with --beta 0"
    teachers = [
        name for name, idle in (("image_teacher", "text"), ("text_teacher", "images")) if only != idle
    ]
    yield without(*teachers), f"alpha {_BLEND}", "without a teacher"
    yield values.get("alpha") == 0, f"image_teacher text_teacher {_BLEND}", "with --alpha 0"
    yield values.get("temperature") == 1, "scale_kl", "at a --temperature of 1"
    yield without("text"), "mask_rate", "without --text"

    if isinstance(data := values.get("train"), str) and os.path.exists(data):
        yield os.path.isdir(data), "columns max_length", "for a folder of pictures"
        yield not os.path.isdir(data), "white augment", "for a table"

    held_out_only = f"valid_features valid_labels eval_batch_size image_keys candidates {_DECODING}"
    yield without("valid"), held_out_only, "without --valid"
    yield without("scst"), "samples baseline cider_words", "without --scst"
    yield (
        without("extra_dataset_file"),
        "extra_loss_weight extra_textb_sample_mode",
        "without --extra-dataset-file",
    )
    yield values.get("use_tags") is False, "coco_tags labels valid_labels textb_sample_mode", "with --no-tags"
    yield without("constrained"), "min_constraints_to_satisfy", "without --constrained"
    yield bool(values.get("constrained")), "length_penalty repetition_penalty", "in constrained decoding"
    yield values.get("num_beams") == 1, "length_penalty", "with one beam"
    yield (
        str(values.get("predictions")).lower().endswith(".tsv"),
        "image_info",
        "in a TSV, which has the keys",
    )
    yield without("questions"), "answers", "without --questions"

    yield without("val"), "aliases", "without --val"
    yield without("add_sampled"), "sample_to", "without --add-sampled"
