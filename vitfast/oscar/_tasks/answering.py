"""VQA, GQA and NLVR2: classify the class token."""

import warnings
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from vitfast.io import check_finite, write_csv
from vitfast.oscar._coco_names import candidate_names
from vitfast.oscar._data.questions import Question, feature_names, read_questions, read_statements
from vitfast.oscar._inputs import Example, Image
from vitfast.oscar._pipeline import Pipeline
from vitfast.oscar._setup import ANSWER_FILES
from vitfast.oscar._tasks.split import TaskFile, write_predictions
from vitfast.training import Run


def answers_in(path: Path, task: str) -> dict[str, int]:
    """An answer set, most frequent first, for questions whose answers are texts."""
    counts = Counter(answer for question in read_questions(path) for answer, _ in question.answers)
    if not all(isinstance(answer, str) for answer in counts):
        raise ValueError(
            f"{path} gives answers by id, and no {ANSWER_FILES[task]} is beside it: give --answers"
        )
    if len(counts) < 2:
        raise ValueError(f"{path} has {len(counts)} distinct answers, and a classifier needs two")
    return {str(answer): index for index, (answer, _) in enumerate(counts.most_common())}


class _Classification(TaskFile[int]):
    def _prepare(self, questions: list[Question]) -> None:
        """Questions with no answer are left out, as in the original, except to predict."""
        self.questions = [question for question in questions if question.answers or self.purpose == "predict"]
        if not self.questions:
            raise ValueError(
                f"{self.path} holds no questions{'' if self.purpose == 'predict' else ' with answers'}"
            )
        if left_out := len(questions) - len(self.questions):
            warnings.warn(
                f"{self.path}: {left_out:,} questions have no answer, and are left out", stacklevel=1
            )
        untagged = self.setup.layout.use_tags and any(None in question.tags for question in self.questions)
        self.images = self.open_images(untagged, feature_names(self.setup.task, self.path))
        for question in self.questions:
            for key, tags in zip(question.images, question.tags, strict=True):
                self.images.require(key, self._where(question), untagged and tags is None)
        if self.purpose != "train":
            self.warn_if_cut(sum(map(self._is_cut, self.questions)), len(self.questions))

    def __len__(self) -> int:
        return len(self.questions)

    def predict(self, pipeline: Pipeline, run: Run, batch_size: int | None) -> list[int]:
        def classify(batch: Example) -> list[int]:
            return check_finite(pipeline.model(**batch)[0], self.path).argmax(dim=1).tolist()

        return run.map(classify, self, self.collate, batch_size)

    def score(self, predictions: list[int]) -> dict[str, float]:
        pairs = zip(self.questions, predictions, strict=True)
        return {"accuracy": fmean(self._scores(question).get(index, 0) for question, index in pairs)}

    def _scores(self, question: Question) -> Mapping[Any, float]:
        """By the index of the logit."""
        return dict(question.answers)

    def _images_of(self, question: Question) -> list[Image]:
        pairs = zip(question.images, question.tags, strict=True)
        return [self.images.read(key, None if tags is None else self._names(tags)) for key, tags in pairs]

    def _is_cut(self, question: Question) -> bool:
        inputs = self.inputs
        if (pieces := len(inputs.tokenizer.encode(question.text))) <= (inputs.layout.max_seq_length - 2) // 2:
            return False  # whatever the tags are, so they need not be read
        pairs = zip(question.images, question.tags, strict=True)
        names = [self.images.tags(key)[0] if tags is None else self._names(tags) for key, tags in pairs]
        sequences = names if inputs.layout.use_pair else [[name for own in names for name in own]]
        return any(pieces > inputs.room_beside(inputs.tag_ids(own)) for own in sequences)

    def _names(self, tags: str) -> list[str]:
        if self.setup.layout.coco_tags:
            return candidate_names(tags)
        return [tags] if self.setup.task == "nlvr2" else tags.split(";")  # as in the original

    def _where(self, question: Question) -> str:
        return f"{self.path}, question {question.number}"


class Questions(_Classification):
    """VQA scores every answer that people gave; GQA has one."""

    def read(self) -> None:
        self._prepare(read_questions(self.path))
        self._texts, self._soft = list(self.setup.answers or {}), self.setup.task == "vqa"
        self._indices: dict[int | str, int] = {}
        for index, (text, label) in enumerate((self.setup.answers or {}).items()):
            self._indices[text] = self._indices[label] = index
        for question in self.questions if self.purpose != "predict" else ():
            for answer, _ in question.answers:  # a text that the model cannot give is only a miss, in a score
                if answer not in self._indices and (self.purpose == "train" or isinstance(answer, int)):
                    raise ValueError(f"{self._where(question)}: {answer!r} is not in the answer set")

    def __getitem__(self, index: int) -> Example:
        question = self.questions[index]
        example = self.inputs.question(question.text, self._images_of(question)[0])
        if self.purpose != "train":
            return example
        scores = self._scores(question)
        if not self._soft:
            return {**example, "labels": torch.tensor(list(scores))}
        labels = torch.zeros(len(self._texts))
        labels[list(scores)] = torch.tensor(list(scores.values()))
        return {**example, "labels": labels}

    def write(self, predictions: list[int], path: Path) -> None:
        pairs = [(q.id, self._texts[index]) for q, index in zip(self.questions, predictions, strict=True)]
        if self._soft:
            write_predictions(path, [{"question_id": name, "answer": text} for name, text in pairs])
        else:
            write_predictions(path, [{"questionId": str(name), "prediction": text} for name, text in pairs])

    def _scores(self, question: Question) -> Mapping[Any, float]:
        answers = question.answers if self._soft else [(question.answers[0][0], 1.0)]
        return {self._indices.get(answer): score for answer, score in answers}


class Statements(_Classification):
    """NLVR2: whether a sentence is true of two images."""

    def read(self) -> None:
        self._prepare(read_statements(self.path))

    def __getitem__(self, index: int) -> Example:
        question = self.questions[index]
        example = self.inputs.statement(question.text, self._images_of(question))
        return (
            {**example, "labels": torch.tensor(question.answers[0][0])}
            if self.purpose == "train"
            else example
        )

    def write(self, predictions: list[int], path: Path) -> None:
        pairs = zip(self.questions, predictions, strict=True)
        write_csv(path, ((question.id, bool(label)) for question, label in pairs))
