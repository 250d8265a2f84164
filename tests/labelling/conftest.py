import json

import pytest

from tests.vit_bert.world import make_world
from vitfast.cli import main


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    return make_world(tmp_path_factory.mktemp("world"))


@pytest.fixture
def run(capsys):
    def run(*words, device="cpu", status=0):
        capsys.readouterr()
        found = main([*map(str, words), f"--device={device}"])
        run.out, run.err = capsys.readouterr()
        assert found == status, run.err
        return json.loads(run.out or "null")

    return run
