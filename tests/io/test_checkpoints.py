import errno

import pytest

from vitfast.io._checkpoints import staged_folder


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_failure_leaves_the_folder_as_it_was(failure, tmp_path):
    def write():
        with staged_folder(tmp_path) as stage:
            (stage / "model.safetensors").write_text("half")
            raise failure

    (tmp_path / "model.safetensors").write_text("old")
    with pytest.raises(type(failure)):
        write()
    assert contents(tmp_path) == {"model.safetensors": "old"}


def test_old_shards_go_and_other_files_stay(tmp_path):
    for name in ("model-00001-of-00002.safetensors", "model.safetensors.index.json", "notes.txt"):
        (tmp_path / name).write_text("old")
    with staged_folder(tmp_path) as stage:
        (stage / "model.safetensors").write_text("new")
    assert contents(tmp_path) == {"model.safetensors": "new", "notes.txt": "old"}
