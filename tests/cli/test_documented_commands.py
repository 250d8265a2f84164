import re
import shlex
from pathlib import Path

import pytest

from vitfast.cli import _parser

PAGES = sorted(Path(__file__).parents[2].glob("docs/*.md"))


def commands_of(page):
    scripts = re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    lines = "".join(scripts).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("vitfast ")]


@pytest.mark.parametrize("page", [page for page in PAGES if commands_of(page)], ids=lambda page: page.name)
def test_the_commands_of_a_page_are_understood(page):
    parser = _parser()
    for words in commands_of(page):
        assert callable(parser.parse_args(words).run)
