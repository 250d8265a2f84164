"""`vitfast oscar`: pre-train OSCAR+, and fine-tune, evaluate and predict for its tasks."""

import argparse
import dataclasses
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vitfast.cli._no_effect import warn_of_no_effect
from vitfast.cli._options import (
    Subcommands,
    add_fields_option,
    add_precision_option,
    positive,
    precision_from,
    printable,
)
from vitfast.cli._training import add_evaluation_options, add_training_options, settings_from
from vitfast.io import BATCH, SHARE

if TYPE_CHECKING:
    from vitfast.oscar import Layout, Options

_TASKS = {
    "vqa": ("answer questions, with soft scores", "questions, such as train2014_qla_mrcnn.json"),
    "gqa": ("answer questions, with one right answer", "questions, such as gqa_bal_qla_train.json"),
    "nlvr2": ("judge a sentence about two images", "sentences, such as nlvr2_train.json"),
    "retrieval": ("find captions by image and images by caption", "captions, such as train_captions.pt"),
    "caption": ("caption images", "a yaml that names the feature, label and caption files"),
    "nocaps": ("caption images so as to name detected objects", "a yaml, as for caption"),
}
_CAPTIONING = "caption", "nocaps"
_METRICS = "bleu", "meteor", "rouge", "cider", "spice"
_DECODING = "num_beams", "length_penalty", "repetition_penalty", "min_constraints_to_satisfy"
_FROM_RECIPE = dict.fromkeys(("steps", "epochs", "batch_size", "lr", "weight_decay", "warmup", "clip"))
_SWITCH = argparse.BooleanOptionalAction


def add_command(commands: Subcommands) -> None:
    oscar = commands.add_parser("oscar", help="train and run OSCAR+ on region features")
    actions = oscar.add_subparsers(title="commands", metavar="COMMAND", required=True)
    _add_corpus(actions.add_parser("corpus", help="make a pre-training corpus from extracted features"))
    pretrain = actions.add_parser("pretrain", help="pre-train on (text, tags, image) triples")
    _add_training(pretrain, "pretrain", "a corpus yaml")
    for action, text, add in (
        ("finetune", "train a model for a task", _add_training),
        ("evaluate", "print a model's scores on a file, as JSON", _add_inference),
        ("predict", "write predictions in the form that the task's evaluation server takes", _add_inference),
    ):
        tasks = actions.add_parser(action, help=text).add_subparsers(
            title="tasks", metavar="TASK", required=True
        )
        if action == "evaluate":
            add(tasks.add_parser("pretrain", help="the pre-training objectives"), "pretrain", "a corpus yaml")
        for task, (summary, data) in _TASKS.items():
            add(parser := tasks.add_parser(task, help=summary), task, data)
            if action == "predict":
                parser.add_argument("--out", dest="predictions", type=Path, required=True, metavar="FILE")
                if task in _CAPTIONING:
                    text = "nocaps_val_image_info.json or the like, for the ids that the server takes"
                    parser.add_argument("--image-info", type=Path, metavar="FILE", help=text)
            elif task in _CAPTIONING:
                text = "default: all but spice, which downloads its parser"
                parser.add_argument(
                    "--metrics", nargs="+", choices=_METRICS, default=_METRICS[:-1], help=text
                )


def _add_corpus(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    files: dict[str, Any] = {"type": Path, "nargs": "+", "default": [], "metavar": "FILE"}
    add("--features", **files | {"metavar": "DIR"}, required=True, help="what `vitfast extract` wrote")
    add("--captions", **files, help="JSON or a table, with an image_id and a caption in each row")
    add("--questions", **files, help="a JSON list, with img_id, q and the answers an in each entry")
    add("--answers", type=Path, metavar="FILE", help="ans2label, for questions that give answers by id")
    add("--out", type=Path, required=True, metavar="FILE", help="the yaml to write, such as corpus.yaml")
    parser.set_defaults(run=_corpus)


def _add_training(parser: argparse.ArgumentParser, task: str, data: str) -> None:
    parser.epilog = "What has no default here follows the published recipe for the model's size."
    add = parser.add_argument
    if task in ("pretrain", "nocaps"):
        add("--model", default="google-bert/bert-base-uncased", help="to start from (default: %(default)s)")
    else:
        add("--model", required=True, help="a folder or Hugging Face name to start from")
    add("--from-scratch", action="store_true", help="take only the config and the vocabulary of --model")
    add("--train", type=Path, required=True, metavar="FILE", help=data)
    add("--valid", type=Path, metavar="FILE", help="held-out data of the same kind, to evaluate on")
    add("--eval-batch-size", type=BATCH, metavar="N", help="of each rank")
    add("--dropout", type=float, metavar="P", help="of the hidden states")
    add_fields_option(parser)
    add("--gradient-checkpointing", action="store_true", help="less memory, for a second forward pass")
    if task == "pretrain":
        add = parser.add_argument_group("a second corpus").add_argument
        add("--extra-dataset-file", type=Path, metavar="FILE", help="each step takes a batch of it too")
        add("--extra-loss-weight", type=SHARE, metavar="W", help="the first corpus gets 1 - W (default: 0.5)")
        add("--extra-textb-sample-mode", type=int, choices=range(3), help="(default: 1)")
    elif task not in _CAPTIONING:
        files: dict[str, Any] = {"type": Path, "nargs": "+", "metavar": "FILE"}
        add("--valid-features", **files, help="those of --valid (default: --features)")
        add("--valid-labels", **files, help="those of --valid (default: beside its features, or --labels)")
    else:
        add = parser.add_argument_group("self-critical training").add_argument
        add("--scst", action="store_true", help="go on from a captioning model, with CIDEr-D as the reward")
        add("--samples", type=positive, metavar="N", help="for each image (default: 5)")
        add("--baseline", choices=("greedy", "sample"), help="(default: greedy)")
        add("--cider-words", type=Path, metavar="FILE", help="coco-train-words.p; by default, counted anew")
    _add_task(parser, task)
    add_training_options(parser, **_FROM_RECIPE)
    parser.set_defaults(run=_train)


def _add_inference(parser: argparse.ArgumentParser, task: str, data: str) -> None:
    parser.add_argument("--model", required=True, help="a folder or Hugging Face name")
    parser.add_argument("--data", type=Path, required=True, metavar="FILE", help=data)
    _add_task(parser, task)
    add_evaluation_options(parser, batch_size=None)
    add_precision_option(parser)
    parser.set_defaults(run=_infer, predictions=None)


def _add_task(parser: argparse.ArgumentParser, task: str) -> None:
    parser.set_defaults(task=task)
    add = parser.add_argument_group("data (files are looked for under the original's names)").add_argument
    number: dict[str, Any] = {"type": positive, "metavar": "N"}
    file: dict[str, Any] = {"type": Path, "metavar": "FILE"}
    add("--max-seq-length", **number, help="tokens of text and tags")
    add("--max-img-seq-length", type=int, metavar="N", help="regions; 0 with --no-tags leaves only the text")
    add("--tags", dest="use_tags", action=_SWITCH, help="give the model the detected objects' names")
    if task == "pretrain":
        add("--data-dir", type=Path, metavar="DIR", help="where feature paths start (default: at the yaml)")
        add("--texta-false-prob", type=float, metavar="P", help="share with another text (default: 0.25)")
        text = "wrong tags are another image's: 0 text or tags, 1 tags or answer (default), 2 an answer"
        add("--textb-sample-mode", type=int, choices=range(3), help=text)
        return
    add("--coco-tags", action=_SWITCH, help="keep only the tags that are among COCO's 80 names")
    if task not in _CAPTIONING:
        add("--features", nargs="+", **file, help="feature files, or folders that hold one")
        add("--labels", nargs="+", **file, help="detections, for images whose tags are not in the data")
    if task in ("vqa", "gqa"):
        add("--answers", **file, help="ans2label, pickled or JSON")
    elif task == "nlvr2":
        add("--pair", dest="use_pair", action=_SWITCH, help="a sequence for each image (default), or one")
    elif task == "retrieval":
        add("--att-mask-type", choices=("CLR", "CL", "CR", "LR"), help="the parts that see each other")
        add("--captions-per-image", **number, help="the first so many (default: 5)")
        add("--image-keys", **file, help="evaluate on these images, such as test_img_keys_1k.tsv")
        add("--candidates", **file, help="rank only these captions: minival_caption_indexs_top20.pt")
    else:
        add("--max-seq-a-length", **number, help="the caption's part of --max-seq-length")
        add = parser.add_argument_group("decoding").add_argument
        add("--max-gen-length", **number, help="tokens, with [CLS] and [SEP] (default: 20)")
        add("--num-beams", **number, default=5, help="(default: 5)")
        add("--length-penalty", type=float, default=1.0, metavar="X", help="(default: 1)")
        add("--repetition-penalty", type=float, default=1.0, metavar="X", help="(default: 1)")
        add("--constrained", action=_SWITCH, default=task == "nocaps", help="name the surest detections")
        add("--min-constraints-to-satisfy", type=int, choices=range(4), default=2, help="(default: 2)")


def _given(args: argparse.Namespace, kind: "type[Layout | Options]") -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(kind))
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def _choices(args: argparse.Namespace) -> tuple[dict[str, Any], "Options"]:
    from vitfast.oscar import Layout, Options

    decoding = {name: getattr(args, name) for name in _DECODING if hasattr(args, name)}
    return _given(args, Layout), Options(**_given(args, Options), decoding=decoding)


def _corpus(args: argparse.Namespace) -> None:
    from vitfast.oscar import make_corpus

    warn_of_no_effect(args)
    counts = make_corpus(args.features, args.captions, args.questions, args.answers, args.out)
    print(
        "{captions} captions and {questions} questions about {images} images in".format(**counts),
        printable(args.out),
    )
    if counts["left out"]:
        print(f"{counts['left out']} left out, for an empty text, no answer or an unreadable picture")


def _train(args: argparse.Namespace) -> None:
    from vitfast.oscar import Start, fit, recipe_for

    layout, options = _choices(args)
    recipe = recipe_for(args.task, args.model, options.scst).training
    if args.task != "pretrain":  # the published batches are those of one GPU
        recipe = {**recipe, "batch_size": recipe["batch_size"] * int(os.environ.get("WORLD_SIZE", 1))}
    config = dict(args.set) | ({} if args.dropout is None else {"hidden_dropout_prob": args.dropout})
    start = Start(args.model, args.from_scratch, layout, config, args.gradient_checkpointing)
    fit(
        args.task, start, args.train, args.valid, options, settings_from(args, **recipe), args.eval_batch_size
    )


def _infer(args: argparse.Namespace) -> None:
    from vitfast.oscar import RECIPES, infer

    layout, options = _choices(args)
    settings = settings_from(args, batch_size=RECIPES[args.task].eval_batch_size)
    files, precision = (args.data, args.predictions), precision_from(args)
    if scores := infer(args.task, args.model, layout, *files, options, settings, precision):
        print(json.dumps(scores, indent=2))
