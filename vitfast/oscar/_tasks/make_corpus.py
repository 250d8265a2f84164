"""`vitfast oscar corpus`: extracted features, with captions and questions, as a pre-training corpus."""

import glob
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import yaml

from vitfast.io import check_vacant, read_json, result_file, whole_characters, write_tsv
from vitfast.oscar._data.captions import read_captions, read_yaml
from vitfast.oscar._data.corpus import FORMAT, VERSION
from vitfast.oscar._data.images import Images, feature_files, label_files
from vitfast.oscar._data.questions import read_questions
from vitfast.oscar._data.source import common_source, manifest_of
from vitfast.oscar._setup import ANSWER_FILES, read_answers


def make_corpus(
    features: Sequence[Path],
    captions: Sequence[Path],
    questions: Sequence[Path],
    answers: Path | None,
    out: Path,
) -> Counter[str]:
    """Write the yaml `out`, and its rows beside it. Returns how many of each kind there are."""
    if not (captions or questions):
        raise ValueError("a corpus needs texts: give --captions, --questions or both")
    if out.suffix.lower() not in (".yaml", ".yml") or (
        out.exists() and read_yaml(out).get("format") != FORMAT
    ):
        raise ValueError(f"--out must name a yaml file that is new or holds a corpus, not {out}")
    name = f"{out.stem}.rows.tsv"
    if not out.exists():
        check_vacant(out.parent, glob.escape(name))
    features = feature_files(features, out)
    if not (labels := label_files((), features)):
        raise ValueError(f"{features[0]} has no label file beside it, as `vitfast extract` writes one")
    images, counts = Images(features, labels), Counter(captions=0, questions=0)
    common_source(features)
    unreadable = {key for path in map(manifest_of, features) if path for key in read_json(path)["unreadable"]}

    def rows() -> Iterator[tuple[str, str, str]]:
        keys = set()
        for key, text, answer, where in _texts(captions, questions, answers):
            if key in unreadable or not text or answer == "":
                counts["left out"] += 1
                continue
            if key not in keys:
                images.require(key, where, tags=True)
                keys.add(key)
            counts["questions" if answer else "captions"] += 1
            yield key, _one_line(text), _one_line(answer or "")
        if len(keys) < 2:
            raise ValueError(f"a corpus needs texts about two images or more, and these cover {len(keys)}")
        counts["images"] = len(keys)

    def relative(paths: Sequence[Path]) -> list[str]:
        return [os.path.relpath(path.parent.resolve() / path.name, out.parent.resolve()) for path in paths]

    fields = {"format": FORMAT, "version": VERSION, "corpus_file": name}
    fields |= {"features": relative(features), "labels": relative(labels)}
    with result_file(out) as path:
        write_tsv(path.with_name(name), rows())
        path.write_text(yaml.safe_dump(fields, sort_keys=False))
    return counts


def _texts(
    captions: Sequence[Path], questions: Sequence[Path], answers: Path | None
) -> Iterator[tuple[str, str, str | None, str]]:
    """The image's key, the text, a question's best answer, and where they are."""
    for path in captions:
        yield from ((key, text, None, str(path)) for key, text in read_captions(path))
    for path in questions:
        usual = (path.with_name(name) for name in ANSWER_FILES.values())
        found = [answers] if answers else list(filter(Path.exists, usual))
        texts = (
            {label: text for text, label in read_answers(found[0], ordered=False).items()}
            if len(found) == 1
            else {}
        )
        for question in read_questions(path):
            where = f"{path}, question {question.number}"
            answer, _ = max(question.answers, key=lambda pair: pair[1], default=("", 0))
            if isinstance(answer, int) and answer not in texts:
                raise ValueError(f"{where}: the answer is the id {answer}; give --answers that has its text")
            text = texts[answer] if isinstance(answer, int) else answer
            yield question.images[0], question.text, text.strip(), where


def _one_line(text: str) -> str:
    return " ".join(whole_characters(text).split())
