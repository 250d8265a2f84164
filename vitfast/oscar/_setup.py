"""What inference needs besides the weights: the task, its layout, its answers and its detector."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from vitfast.io import read_json, write_json
from vitfast.oscar._data.pickles import load_pickle
from vitfast.oscar._data.source import FeatureSource
from vitfast.oscar._files import PathLike, find_file
from vitfast.oscar._inputs import Layout
from vitfast.oscar._recipes import RECIPES

SETUP_NAME, FORMAT, VERSION = "vitfast_task.json", "vitfast-oscar-task", 1
ANSWER_FILES = {"vqa": "trainval_ans2label.pkl", "gqa": "trainval_testdev_all_ans2label.pkl"}

_SAME_MODEL = {"nocaps": "caption", "gqa": "vqa"}
_ORIGINAL_FLAGS = {"add_od_labels": "use_tags", "use_label_seq": "use_tags", "use_b": "use_tags"}


@dataclass(frozen=True)
class Setup:
    task: str
    layout: Layout
    answers: Mapping[str, int] | None = None  # text to the id that question files use, in the logits' order
    do_lower_case: bool | None = None  # None leaves it to the tokenizer's files
    detector: FeatureSource | None = None  # of the training features, if that is known

    @classmethod
    def stored(cls, checkpoint: PathLike) -> Self | None:
        """None for a checkpoint that vitfast's commands did not write, such as the original's."""
        if (path := find_file(checkpoint, SETUP_NAME)) is None:
            return None
        fields = read_json(path)
        if (fields.get("format"), fields.get("version")) != (FORMAT, VERSION):
            raise ValueError(
                f"{path} is not version {VERSION} of the {FORMAT} format, which this vitfast reads"
            )
        try:
            if fields["task"] not in RECIPES:
                raise ValueError(f"there is no task {fields['task']!r:.40}")
            answers, source = fields["answers"] and dict(fields["answers"]), fields.get("detector")
            source = source and FeatureSource(source["weights"], dict(source["settings"]))
            return cls(fields["task"], Layout(**fields["layout"]), answers, detector=source)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged ({error})") from error

    @classmethod
    def for_inference(cls, checkpoint: PathLike, task: str) -> Self:
        """The checkpoint's own, or for one of the original's, its training_args.bin over the recipe."""
        if (stored := cls.stored(checkpoint)) is not None:
            if not stored.serves(task) and (stored.task, task) != ("pretrain", "retrieval"):  # zero-shot
                raise ValueError(f"{checkpoint} was trained for {stored.task}, not for {task}")
            return stored
        path = find_file(checkpoint, "training_args.bin")
        flags = {} if path is None else getattr(load_pickle(path), "__dict__", {})
        try:
            return cls(task, _original_layout(task, flags), do_lower_case=flags.get("do_lower_case"))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path}: {error}") from error

    def serves(self, task: str) -> bool:
        return _SAME_MODEL.get(self.task, self.task) == _SAME_MODEL.get(task, task)

    def with_layout(self, **changes: Any) -> Self:
        given = {name: value for name, value in changes.items() if value is not None}
        return dataclasses.replace(self, layout=dataclasses.replace(self.layout, **given))

    def save(self, folder: Path) -> None:
        fields = {"task": self.task, "layout": dataclasses.asdict(self.layout), "answers": self.answers}
        detector = self.detector and self.detector._asdict()
        write_json(
            folder / SETUP_NAME, {"format": FORMAT, "version": VERSION, **fields, "detector": detector}
        )


def read_answers(path: PathLike, ordered: bool = True) -> dict[str, int]:
    """A pickled or JSON dict from answer to id, or a JSON list. `ordered`: they stand for logits, in turn."""
    is_json = Path(path).suffix.lower() == ".json"
    answers = read_json(path, (dict, list)) if is_json else load_pickle(path)
    if isinstance(answers, list) and all(isinstance(text, str) for text in answers):
        answers = {text: index for index, text in enumerate(answers)}
    ids = list(answers.values()) if isinstance(answers, dict) else []
    if not ids or not all(isinstance(label, int) for label in ids) or len(set(ids)) < len(ids):
        raise ValueError(f"{path}: expected each answer's text with an id of its own, as in ans2label.pkl")
    if ordered and is_json and ids != sorted(ids):  # as a tool leaves it that sorts the keys
        raise ValueError(
            f"{path}: its ids do not rise, so the logits may follow them or the file's order. "
            "Sort it by id, or give the answers as a pickle or a list"
        )
    return {str(text): label for text, label in answers.items()}


def _original_layout(task: str, flags: dict[str, Any]) -> Layout:
    layout = RECIPES[task].layout
    names = ["max_seq_length", "max_img_seq_length", "att_mask_type", "use_pair", "add_od_labels"]
    names += ["max_seq_a_length"] if layout.max_seq_a_length else ["use_label_seq"] if task == "nlvr2" else []
    names += ["texta_false_prob", "textb_sample_mode", "use_b"] if task == "pretrain" else []
    found = {_ORIGINAL_FLAGS.get(name, name): flags[name] for name in names if flags.get(name) is not None}
    if flags.get("scst") and {"max_seq_length", "max_seq_a_length", "max_gen_length"} <= flags.keys():
        # It ran as decoding does.
        found["max_seq_length"] += flags["max_seq_a_length"] - flags["max_gen_length"]
    return dataclasses.replace(layout, **found)
