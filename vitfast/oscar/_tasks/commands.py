"""What `vitfast oscar` does: start a model for a task and train it, or load one and score or predict."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from vitfast.io._checkpoints import load_complete, staged_folder
from vitfast.oscar._config import BertConfig
from vitfast.oscar._inputs import Inputs
from vitfast.oscar._pipeline import Pipeline, model_class
from vitfast.oscar._pretrained import read_weights
from vitfast.oscar._recipes import RECIPES, SELF_CRITICAL, Recipe
from vitfast.oscar._setup import ANSWER_FILES, Setup, read_answers
from vitfast.oscar._tasks.answering import Questions, Statements, answers_in
from vitfast.oscar._tasks.captioning import Captioning, Captions, SelfCritical
from vitfast.oscar._tasks.pretraining import Pretraining, Triples, contrast_classes
from vitfast.oscar._tasks.retrieval import Pairs
from vitfast.oscar._tasks.split import Options, Purpose, Split, Training
from vitfast.oscar._tokenizer import BertTokenizer
from vitfast.training import Run, Settings, train

_KINDS: dict[str, tuple[type[Split], type[Training]]] = {
    "pretrain": (Triples, Pretraining),
    "vqa": (Questions, Training),
    "gqa": (Questions, Training),
    "nlvr2": (Statements, Training),
    "retrieval": (Pairs, Training),
    "caption": (Captions, Captioning),
    "nocaps": (Captions, Captioning),
}
_HEAD_FIELDS = "num_labels", "classifier", "cls_hidden_scale", "num_choice"
_DETECTOR_WIDTH, _POSITION_VALUES = 2048, 6


@dataclasses.dataclass(frozen=True)
class Start:
    """The model that training starts from, and the user's changes to the task's recipe."""

    checkpoint: str
    from_scratch: bool  # take only its config and tokenizer
    layout: Mapping[str, Any]
    config: Mapping[str, Any]
    gradient_checkpointing: bool = False


def recipe_for(task: str, checkpoint: str, scst: bool = False) -> Recipe:
    return (SELF_CRITICAL if scst else RECIPES)[task].sized(BertConfig.from_pretrained(checkpoint))


def fit(
    task: str,
    start: Start,
    data: Path,
    valid: Path | None,
    options: Options,
    settings: Settings,
    eval_batch_size: int | None = None,
) -> dict[str, float]:
    """Every file is opened and checked before the first step."""
    recipe, stored = recipe_for(task, start.checkpoint, options.scst), Setup.stored(start.checkpoint)
    setup = _training_setup(task, start, stored, data, options)
    tokenizer = BertTokenizer.from_pretrained(start.checkpoint, setup.do_lower_case)
    inputs, (split_class, training_class) = Inputs(tokenizer, setup.layout), _KINDS[task]
    examples = split_class(data, "train", setup, inputs, options)
    held_out = None if valid is None else split_class(valid, "evaluate", setup, inputs, options)

    config = _training_config(start, recipe, setup, examples)
    for split in filter(None, (examples, held_out)):
        split.expect_width(config.img_feature_dim)
    torch.manual_seed(settings.seed)
    pipeline = Pipeline(_starting_model(start, stored, setup, config, options.scst), tokenizer, setup)
    pipeline.dtype = settings.dtype
    if start.gradient_checkpointing:
        pipeline.model.gradient_checkpointing_enable()
    batch_size = eval_batch_size or recipe.eval_batch_size
    evaluate = None if held_out is None else functools.partial(_scores, held_out, pipeline, batch_size)
    training: Any = SelfCritical if options.scst else training_class
    return train(training(pipeline, examples, evaluate), settings)


def infer(
    task: str,
    checkpoint: str,
    layout: Mapping[str, Any],
    data: Path,
    out: Path | None,
    options: Options,
    settings: Settings,
) -> dict[str, float]:
    """Write predictions to `out`, or with no `out`, score them. Only rank 0 returns the scores."""
    pipeline = Pipeline.load(checkpoint, task, _answer_file(task, data, options), **layout)
    purpose: Purpose = "evaluate" if out is None else "predict"
    setup = dataclasses.replace(pipeline.setup, task=task)
    split = _KINDS[task][0](data, purpose, setup, pipeline.inputs, options)
    split.expect_width(pipeline.model.config.img_feature_dim)
    run = Run(settings)
    pipeline.to(run.device, settings.dtype)
    if out is None:
        scores = _scores(split, pipeline, settings.batch_size, run)
        return scores if run.rank == 0 else {}
    if out.is_dir():
        raise IsADirectoryError(f"{out} is a folder, and --out names the file to write")
    with staged_folder(out.parent) as stage:  # first, so that a bad place does not waste the predictions
        predictions = split.predict(pipeline, run, settings.batch_size)
        if run.rank == 0:
            split.write(predictions, stage / out.name)
    return {}


def _scores(split: Split, pipeline: Pipeline, batch_size: int, run: Run) -> dict[str, float]:
    predictions = split.predict(pipeline, run, batch_size)
    return run.gather([split.score(predictions)] if run.rank == 0 else [])[0]


def _answer_file(task: str, data: Path, options: Options) -> Path | None:
    usual = task in ANSWER_FILES and data.with_name(ANSWER_FILES[task])
    return options.answers or (usual if usual and usual.exists() else None)


def _training_setup(task: str, start: Start, stored: Setup | None, data: Path, options: Options) -> Setup:
    """The recipe's layout, unless training goes on from a model of the same task."""
    setup = Setup(task, RECIPES[task].layout)
    if options.scst or (stored is not None and stored.task == task):
        setup = dataclasses.replace(Setup.for_inference(start.checkpoint, task), task=task)
    if task in ANSWER_FILES:
        file = _answer_file(task, data, options)
        answers = read_answers(file) if file else setup.answers or answers_in(data, task)
        setup = dataclasses.replace(setup, answers=answers)
    return setup.with_layout(**start.layout)


def _training_config(start: Start, recipe: Recipe, setup: Setup, examples: Split) -> BertConfig:
    fields = BertConfig.from_pretrained(start.checkpoint).to_dict()
    changes = {
        **recipe.config,
        "finetuning_task": setup.task,
        "output_attentions": False,
        "output_hidden_states": False,
    }
    if "tie_weights" in changes:  # tying a trained decoder would ruin it, and so would freezing random words
        changes["tie_weights"] = fields.get("tie_weights", True)
        changes["freeze_embedding"] = fields.get("freeze_embedding", not start.from_scratch)
    if setup.answers is not None:
        changes["num_labels"] = len(setup.answers)
    if "img_feature_dim" not in fields:  # plain BERT
        width, _ = examples.images.first_width()
        changes["img_feature_dim"] = width + _POSITION_VALUES if width == _DETECTOR_WIDTH else width
        changes["img_feature_type"] = "faster_r-cnn"
        if setup.task == "pretrain":
            changes |= {"use_img_layernorm": 1, "img_layer_norm_eps": 1e-12}
    if setup.task == "pretrain":
        changes["num_contrast_classes"] = contrast_classes(examples.options.texta_false_prob)
    return BertConfig.from_dict({**fields, **changes, **start.config})


def _starting_model(start: Start, stored: Setup | None, setup: Setup, config: BertConfig, scst: bool) -> Any:
    if start.from_scratch:
        return model_class(setup)(config)
    weights, before = read_weights(start.checkpoint), BertConfig.from_pretrained(start.checkpoint)
    same_head = all(
        vars(before).get(name, x) == x for name, x in vars(config).items() if name in _HEAD_FIELDS
    )
    if stored is not None:
        same_head &= model_class(stored) is model_class(setup) and stored.serves(setup.task)
        same_head &= list(stored.answers or ()) == list(setup.answers or ())
    if not same_head:
        weights = {name: value for name, value in weights.items() if not name.startswith("classifier.")}
    options = {"config": config, "state_dict": weights}
    if scst:
        return load_complete(model_class(setup), start.checkpoint, **options)
    return model_class(setup).from_pretrained(start.checkpoint, **options)
