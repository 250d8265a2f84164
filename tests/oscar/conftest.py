import json
import shutil

import pytest

from tests.support.oscar_files import write_all
from vitfast.cli import main


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    write_all(root := tmp_path_factory.mktemp("oscar"))
    return root


@pytest.fixture
def files(world, tmp_path, monkeypatch):
    """A copy of the generated files, as the working directory."""
    monkeypatch.chdir(root := shutil.copytree(world, tmp_path / "files"))
    return root


@pytest.fixture
def oscar(files, capsys):
    """Runs `vitfast oscar ...`. Gives the JSON that it prints, or with `fails`, its one line of complaint."""

    def run(line, fails=False):
        capsys.readouterr()
        status = main(["oscar", *line.split()])
        out, err = capsys.readouterr()
        assert status == fails, err
        return err.splitlines()[-1] if fails else json.loads(out or "null")

    return run
