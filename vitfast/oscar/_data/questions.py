"""The question files of VQA, GQA and NLVR2."""

import math
import re
import sys
from pathlib import Path
from typing import NamedTuple

from vitfast.io import json_items
from vitfast.oscar._data.images import reading


class Question(NamedTuple):
    text: str
    images: tuple[str, ...]
    tags: tuple[str | None, ...]  # for each image; None leaves them to a label file
    answers: tuple[tuple[int | str, float], ...]  # ids or texts, with their scores
    id: int | str
    number: int  # from 1


def read_questions(path: Path) -> list[Question]:
    questions = []
    for number, record in enumerate(json_items(path), 1):
        with reading(f"{path}, question {number}", "q, img_id, and an with a score in s for each, if any"):
            answers = record.get("an", [])
            answers = [] if answers is None else answers if isinstance(answers, list) else [answers]
            scores = [float(score) for score in record.get("s") or [1] * len(answers)]
            if not all(type(x) in (int, str) for x in answers) or not all(0 <= s < math.inf for s in scores):
                raise ValueError("an answer is no id or text, or a score is below 0")
            pairs, name = tuple(zip(answers, scores, strict=True)), record.get("q_id", number)
            images, tags = (str(record["img_id"]),), (_tags(record.get("o"), ";"),)
            questions.append(Question(record["q"].strip(), images, tags, pairs, name, number))
    return questions


def read_statements(path: Path) -> list[Question]:
    """NLVR2. The images are in the order of `img_id`, and the answer is the label."""
    questions = []
    for number, record in enumerate(json_items(path), 1):
        with reading(f"{path}, question {number}", "q, img_id with left and right, and a label of 0 or 1"):
            sides, label = record["img_id"], record.get("label")
            if len(sides) != 2:
                raise ValueError(f"img_id has {len(sides)} images")
            images = tuple(map(str, sides.values()))
            tags = tuple(_tags((record.get("o") or {}).get(side), " ") for side in sides)
            truth = {"0": 0, "1": 1, "false": 0, "true": 1, "none": None}.get(str(label).strip().lower(), -1)
            if truth == -1:
                raise ValueError(f"the label is {label!r}")
            answers, name = () if truth is None else ((truth, 1.0),), record.get("identifier", number)
            questions.append(Question(record["q"].strip(), images, tags, answers, name, number))
    return questions


def feature_names(task: str, path: Path) -> list[str]:
    """What the original calls the features of a question file, such as val2014_qla_mrcnn.json."""
    split = path.stem.partition("_qla")[0]
    prefixes = dict.fromkeys([split, re.sub(r"\d{4}$", "", split)] if task == "vqa" else [task])
    return [f"{prefix}_img_frcnn_feats.{suffix}" for prefix in prefixes for suffix in ("pt", "tsv")]


def _tags(tags: str | list[str] | None, separator: str) -> str | None:
    """One copy serves all the questions about an image."""
    return None if tags is None else sys.intern(separator.join(tags) if isinstance(tags, list) else tags)
