"""What `vitfast oscar` does: start a model for a task and train it, or load one and score or predict."""

import dataclasses
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import vitfast
from vitfast.io import load_complete, warn_unknown_fields
from vitfast.oscar._config import FIELDS, BertConfig, check_config
from vitfast.oscar._data.source import common_source
from vitfast.oscar._inputs import Inputs
from vitfast.oscar._pipeline import Pipeline, model_class
from vitfast.oscar._pretrained import has_own_decoder, read_weights, weights_file
from vitfast.oscar._recipes import RECIPES, SELF_CRITICAL, Recipe
from vitfast.oscar._setup import ANSWER_FILES, Setup, read_answers
from vitfast.oscar._tasks.answering import Questions, Statements, answers_in
from vitfast.oscar._tasks.captioning import Captioning, Captions, SelfCritical
from vitfast.oscar._tasks.pretraining import Pretraining, Triples, contrast_classes
from vitfast.oscar._tasks.retrieval import Pairs
from vitfast.oscar._tasks.split import Options, Purpose, TaskFile, Training
from vitfast.oscar._tokenizer import BertTokenizer
from vitfast.training import (
    HeldOut,
    Run,
    Settings,
    evaluate,
    fingerprint,
    predictions_file,
    stored_recipe,
    train,
)

_KINDS: dict[str, tuple[type[TaskFile], type[Training]]] = {
    "pretrain": (Triples, Pretraining),
    "vqa": (Questions, Training),
    "gqa": (Questions, Training),
    "nlvr2": (Statements, Training),
    "retrieval": (Pairs, Training),
    "caption": (Captions, Captioning),
    "nocaps": (Captions, Captioning),
}
_HEAD_FIELDS = "num_labels", "classifier", "cls_hidden_scale", "num_choice"
_CAPTION_LOSS_FIELDS = "label_smoothing", "drop_worst_ratio", "drop_worst_after"
_DETECTOR_WIDTH, _POSITION_VALUES = 2048, 6


@dataclasses.dataclass(frozen=True)
class Start:
    """The model that training starts from, and the user's changes to the task's recipe."""

    checkpoint: str
    from_scratch: bool  # take only its config and tokenizer
    layout: Mapping[str, object]
    config: Mapping[str, object]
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
    run = Run(settings)
    warn_unknown_fields(start.config, FIELDS)
    recipe, stored = recipe_for(task, start.checkpoint, options.scst), Setup.stored(start.checkpoint)
    setup = _training_setup(task, start, stored, data, options)
    tokenizer = BertTokenizer.from_pretrained(start.checkpoint, setup.do_lower_case)
    inputs, (split_class, training_class) = Inputs(tokenizer, setup.layout), _KINDS[task]
    examples, held_out, extra = split_class(data, "train", setup, inputs, options), None, None
    if valid is not None:
        held_out = split_class(valid, "evaluate", setup, inputs, options.for_held_out())
    if options.extra_dataset_file is not None:
        own = setup.with_layout(textb_sample_mode=options.extra_textb_sample_mode)
        extra = split_class(options.extra_dataset_file, "train", own, inputs, options)
    splits = [split for split in (examples, extra, held_out) if split is not None]
    source = common_source(path for split in splits for path in split.images.feature_paths)

    weights = None if start.from_scratch else read_weights(start.checkpoint)
    config = _training_config(start, recipe, examples, _ties_decoder(weights, settings))
    _warn_of_unread_fields(start.config, config, options.scst)
    batch_size = eval_batch_size or recipe.eval_batch_size
    for split in splits:
        split.prepare(config, batch_size if split is held_out else run.pass_size())
    torch.manual_seed(settings.seed)
    model = _starting_model(start, weights, stored, setup, config, options.scst)
    del weights
    pipeline = Pipeline(model, tokenizer, dataclasses.replace(setup, detector=source))
    pipeline.dtype = settings.dtype
    if start.gradient_checkpointing:
        model.gradient_checkpointing_enable()
    scored = [] if held_out is None else [HeldOut(held_out, batch_size=batch_size)]
    kind: Any = SelfCritical if options.scst else training_class
    training = kind(pipeline, examples, scored, _start_recipe(start, settings))
    if extra is not None:
        training.extra = extra
    return train(training, settings)


def infer(
    task: str,
    checkpoint: str,
    layout: Mapping[str, object],
    data: Path,
    out: Path | None,
    options: Options,
    settings: Settings,
    precision: str | None = None,
) -> dict[str, float]:
    """Write predictions to `out`, or with no `out`, score them. Only rank 0 returns the scores."""
    pipeline = Pipeline.load(checkpoint, task, _answer_file(task, data, options), **layout)
    purpose: Purpose = "evaluate" if out is None else "predict"
    setup = dataclasses.replace(pipeline.setup, task=task)
    split = _KINDS[task][0](data, purpose, setup, pipeline.inputs, options)
    split.prepare(pipeline.model.config, settings.batch_size)
    source = common_source(split.images.feature_paths)
    if setup.detector is not None:
        setup.detector.warn_unless(
            source, f"the detector of these features differs from that of {checkpoint}"
        )
    if options.answers and list(read_answers(options.answers).items()) != list((setup.answers or {}).items()):
        raise ValueError(f"{checkpoint} was trained with other answers than {options.answers}: leave it out")
    run = Run(settings)
    vitfast.freeze(pipeline.to(run.device, settings.dtype).model, precision=precision)
    if out is None:
        scores = evaluate(pipeline, [HeldOut(split, batch_size=settings.batch_size)], run)
        return scores if run.rank == 0 else {}
    lists = options.answers, options.image_info, options.image_keys, options.candidates
    with predictions_file(run, out, checkpoint, data, *split.images.paths, *lists) as path:
        predictions = split.predict(pipeline, run, settings.batch_size)
        if path:
            split.write(predictions, path)
    return {}


def _warn_of_unread_fields(given: Mapping[str, object], config: BertConfig, scst: bool) -> None:
    """Those that a model reads, but not in this task."""
    task = config.finetuning_task
    captions = _KINDS[task][0] is Captions
    is_read = {
        **dict.fromkeys((*_HEAD_FIELDS, "loss_type"), not captions and task != "pretrain"),
        **dict.fromkeys(_CAPTION_LOSS_FIELDS, captions and not scst),
        **dict.fromkeys(("tie_weights", "freeze_embedding"), captions),
        "num_choice": task == "nlvr2",
        "num_contrast_classes": task == "pretrain",
    }
    for name in given:
        if not is_read.get(name, True):
            warnings.warn(f"--set {name} does nothing in this task", stacklevel=1)
        elif name == "drop_worst_after" and not config.drop_worst_ratio:
            warnings.warn(f"--set {name} does nothing while drop_worst_ratio is 0", stacklevel=1)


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


def _ties_decoder(weights: Mapping[str, Tensor] | None, settings: Settings) -> bool:
    """Where no config says: tying would ruin a decoder of its own. A resumed run goes on as it began."""
    if settings.resume and settings.out is not None and (begun := stored_recipe(settings.out)):
        return begun.get("tie_weights", True)
    return weights is None or not has_own_decoder(weights)


def _start_recipe(start: Start, settings: Settings) -> dict[str, str]:
    """Nothing where a run resumes with its own folder as `--model`, since those weights have moved on."""
    path = None if start.from_scratch else weights_file(start.checkpoint)
    is_own = path is not None and path.parent.resolve() == Path(settings.out or "").resolve()
    return {} if is_own else {"--model": fingerprint(path)}


def _training_config(start: Start, recipe: Recipe, examples: TaskFile, tie: bool) -> BertConfig:
    fields, setup = BertConfig.from_pretrained(start.checkpoint).to_dict(), examples.setup
    changes = {
        **recipe.config,
        "finetuning_task": setup.task,
        "output_attentions": False,
        "output_hidden_states": False,
    }
    if "tie_weights" in changes:
        changes["tie_weights"] = fields.get("tie_weights", tie)
        has_learnt_words = not start.from_scratch
        changes["freeze_embedding"] = fields.get("freeze_embedding", has_learnt_words)
    if setup.answers is not None:
        changes["num_labels"] = len(setup.answers)
    if "img_feature_dim" not in fields:  # plain BERT
        width = examples.images.first_width()[0] if examples.images.feature_paths else _DETECTOR_WIDTH
        changes["img_feature_dim"] = width + _POSITION_VALUES if width == _DETECTOR_WIDTH else width
        changes["img_feature_type"] = "faster_r-cnn"
        if setup.task == "pretrain":
            changes |= {"use_img_layernorm": 1, "img_layer_norm_eps": 1e-12}
    if setup.task == "pretrain":
        changes["num_contrast_classes"] = contrast_classes(setup.layout.texta_false_prob)
    check_config(config := BertConfig.from_dict({**fields, **changes, **start.config}))
    return config


def _starting_model(
    start: Start,
    weights: Mapping[str, Tensor] | None,
    stored: Setup | None,
    setup: Setup,
    config: BertConfig,
    scst: bool,
) -> Any:
    if weights is None:
        return model_class(setup)(config)
    before = BertConfig.from_pretrained(start.checkpoint)
    same_head = all(
        vars(before).get(name, x) == x for name, x in vars(config).items() if name in _HEAD_FIELDS
    )
    if stored is not None:
        same_head &= model_class(stored) is model_class(setup) and stored.serves(setup.task)
        same_head &= set(stored.answers or ()) == set(setup.answers or ())
        if same_head and stored.answers and setup.answers:
            weights = _in_order_of(list(setup.answers), list(stored.answers), weights)
    if not same_head:
        weights = {name: value for name, value in weights.items() if not name.startswith("classifier.")}
    options: dict[str, Any] = {"config": config, "state_dict": weights}
    if scst:
        return load_complete(model_class(setup), start.checkpoint, **options)
    return model_class(setup).from_pretrained(start.checkpoint, **options)


def _in_order_of(answers: list[str], before: list[str], weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The weights with the rows of the head's last layer moved to the answers' new places."""
    layer = max(name for name in weights if name.startswith("classifier.")).rpartition(".")[0]
    places = {answer: index for index, answer in enumerate(before)}
    rows = [places[answer] for answer in answers]
    return {**weights, **{name: weights[name][rows] for name in (f"{layer}.weight", f"{layer}.bias")}}
