"""Text, JSON, YAML and TOML files, read within bounds."""

import itertools
import json
import os
import tomllib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import yaml

LARGEST_FILE = 2**34  # bytes; the annotations of Objects365 take 6 GB
LONGEST_LINE = 2**24  # characters, also in a quoted field
LARGEST_SETTINGS, MOST_SETTINGS, DEEPEST_SETTINGS = 2**20, 100_000, 32  # characters, values, levels


@contextmanager
def open_text(path: str | os.PathLike[str]) -> Iterator[TextIO]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: not UTF-8 text ({error.reason}); save it as UTF-8") from error


def read_text(path: str | os.PathLike[str], most: int = -1) -> str:
    """The whole of a UTF-8 file, which may have `most` characters."""
    _check_size(path)
    with open_text(path) as file:
        text = file.read(most)
        if file.read(1):
            raise ValueError(f"{path}: longer than {most:,} characters")
        return text


def read_lines(path: str | os.PathLike[str]) -> Iterator[str]:
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE + 1), ""), 1):
            if len(line) > LONGEST_LINE:
                raise ValueError(f"{path}, line {number}: longer than {LONGEST_LINE:,} characters")
            yield line


def whole_characters(text: str) -> str:
    """With U+FFFD for half of a surrogate pair, which JSON and a command line can hold but no tokenizer."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def parse_json(text: str | bytes, place: object) -> Any:
    """`place` names the file, or its row, in a refusal."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{place}: not valid JSON ({error})") from error


def read_json(path: str | os.PathLike[str], kind: type | tuple[type, ...] = dict) -> Any:
    _check_size(path)
    if not isinstance(value := parse_json(Path(path).read_bytes(), path), kind):
        raise ValueError(f"{path}: expected a JSON {'list' if kind is list else 'object'}")
    return value


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def read_settings(path: str | os.PathLike[str], syntax: str, *, convert: bool = True) -> Any:
    """A small file of settings, refused if it is long, deep, or made huge by YAML's aliases.

    Args:
        syntax: "toml", "json" or "yaml".
        convert: without it, every YAML value stays text.
    """
    text = read_text(path, LARGEST_SETTINGS)
    try:
        if syntax == "yaml":
            return _parse_yaml(text, convert)
        check_extent(value := tomllib.loads(text) if syntax == "toml" else json.loads(text))
        return value
    except RecursionError as error:
        raise ValueError(f"{path}: nested more than {DEEPEST_SETTINGS} deep") from error
    except (ValueError, yaml.YAMLError) as error:
        raise ValueError(f"{path}: {error}") from error


def _parse_yaml(text: str, convert: bool) -> Any:
    loader = (yaml.SafeLoader if convert else yaml.BaseLoader)(text.expandtabs(4))
    if (root := loader.get_single_node()) is None:
        return None
    check_extent(root, lambda node: _children(node.value if isinstance(node, yaml.Node) else node))
    return loader.construct_document(root)


def _children(value: object) -> Iterable[object]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ()


def check_extent(root: object, children: Callable[[object], Iterable[object]] = _children) -> None:
    """Walk a level at a time, counting a shared value wherever it appears, and stop at the limits."""
    level, room = [root], MOST_SETTINGS
    for _ in range(DEEPEST_SETTINGS):
        level = list(itertools.islice(itertools.chain.from_iterable(map(children, level)), room + 1))
        if (room := room - len(level)) < 0:
            raise ValueError(f"more than {MOST_SETTINGS:,} values")
    if level:
        raise ValueError(f"nested more than {DEEPEST_SETTINGS} deep")


def _check_size(path: str | os.PathLike[str]) -> None:
    if os.path.getsize(path) > LARGEST_FILE:
        raise ValueError(f"{path}: larger than {LARGEST_FILE:,} bytes")
