"""docs/limits.md says what the code holds. On a failure, paste the table that it prints into the page."""

import argparse
from collections import defaultdict
from pathlib import Path

import pytest
from PIL import Image

from vitfast.cli import _parser
from vitfast.io import CLASSES, MODEL_LIMITS, TOKENS, Range, _text, _tsv, limits_of
from vitfast.labelling._pixels import PROCESSOR_LIMITS
from vitfast.oscar import Layout, Options
from vitfast.oscar._config import LIMITS as OSCAR_LIMITS
from vitfast.oscar._tasks.split import DECODING_LIMITS
from vitfast.training import Settings
from vitfast.vinvl import _coco, _config, _corpus

PAGE = Path(__file__).parents[2] / "docs/limits.md"


def flag_limits(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from flag_limits(command)
        elif isinstance(action.type, Range):
            yield action.dest, action.type


def sections():
    oscar = limits_of(Layout) | limits_of(Options) | DECODING_LIMITS
    elsewhere = limits_of(Settings) | oscar | MODEL_LIMITS
    flags = {name: allowed for name, allowed in flag_limits(_parser()) if name not in elsewhere}
    return {
        "training": as_flags(limits_of(Settings)),
        "oscar": as_flags(oscar),
        "flags": as_flags(flags),
        "config": OSCAR_LIMITS | MODEL_LIMITS | PROCESSOR_LIMITS,
        "detector": _config.LIMITS,
    }


def as_flags(limits):
    return {"--" + name.replace("_", "-"): allowed for name, allowed in limits.items()}


def table(limits):
    names = defaultdict(list)
    for name, allowed in limits.items():
        names[str(allowed).removeprefix("a ")].append(f"`{name}`")
    rows = (f"| {', '.join(own)} | A {values} |\n" for values, own in names.items())
    return f"| Name | Values |\n|---|---|\n{''.join(rows)}"


@pytest.mark.parametrize("section", list(sections()))
def test_each_table_is_the_codes(section):
    print(expected := table(sections()[section]))
    assert f"\n{expected}\n" in PAGE.read_text()


def test_a_flag_has_the_limit_of_its_field():
    declared = limits_of(Settings) | limits_of(Layout) | limits_of(Options) | DECODING_LIMITS | MODEL_LIMITS
    assert not [name for name, own in flag_limits(_parser()) if own.most < declared.get(name, own).most]


@pytest.mark.parametrize(
    ("what", "most"),
    [
        ("Characters in a file of settings", _text.LARGEST_SETTINGS),
        ("Values in a file of settings", _text.MOST_SETTINGS),
        ("Levels in a file of settings", _text.DEEPEST_SETTINGS),
        ("Bytes in a JSON or text file", _text.LARGEST_FILE),
        ("Characters in a line", _text.LONGEST_LINE),
        ("Characters in a quoted field", _text.LONGEST_LINE),
        ("Bytes in a row", _tsv.LONGEST_ROW),
        ("Bytes in its key", _tsv._LONGEST_KEY - 1),
        ("Pixels in a picture", 2 * Image.MAX_IMAGE_PIXELS),
        ("Patches in a picture", TOKENS.most),
        ("Classes in a table", CLASSES.most),
        ("Boxes given", _config.REGIONS.most),
        ("Numbers in one of the detector's settings", _config._LONGEST_LIST),
        ("Pixels on a side of an annotated picture", _coco._SIDE.most),
        ("Copies of a source", _corpus.COPIES.most),
        ("Examples in an epoch", _corpus.EXAMPLES.most),
    ],
)
def test_each_limit_of_a_file_is_the_codes(what, most):
    (row,) = (line for line in PAGE.read_text().splitlines() if line.startswith(f"| {what}"))
    assert row.endswith(f"| {most:,} |")
