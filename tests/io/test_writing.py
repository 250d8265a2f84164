import errno
import os
import threading

import pytest

from vitfast.io import MODEL_FILES, check_vacant, result_file, staged_folder, write_csv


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


@pytest.mark.parametrize("name", ["config.json", "model-00001-of-00002.safetensors"])
def test_without_leave_to_replace_nothing_moves(name, tmp_path):
    def write():
        with staged_folder(tmp_path, replace=False) as stage:
            (stage / "config.json").write_text("new")
            (stage / "model.safetensors").write_text("new")

    (tmp_path / name).write_text("old")
    with pytest.raises(ValueError, match=f"already holds {name}"):
        write()
    assert contents(tmp_path) == {name: "old"}


@pytest.mark.parametrize("name", ["pytorch_model.bin", "Model.SAFETENSORS", "config.json", "vocab.txt"])
def test_any_part_of_a_model_occupies_a_folder(name, tmp_path):
    (tmp_path / "notes.txt").touch()
    check_vacant(tmp_path, *MODEL_FILES)
    (tmp_path / name).touch()
    with pytest.raises(ValueError, match=f"already holds {name}"):
        check_vacant(tmp_path, *MODEL_FILES)


def test_a_result_goes_through_a_link_and_keeps_its_mode(tmp_path):
    (tmp_path / "store").mkdir()
    (target := tmp_path / "store/real.csv").touch(0o600)
    (link := tmp_path / "link.csv").symlink_to(target)
    with result_file(link) as whole:
        whole.write_text("new")
        whole.with_suffix(".lineidx").write_text("0")
    assert link.is_symlink()
    assert contents(target.parent) == {"real.csv": "new"}
    assert target.stat().st_mode & 0o777 == 0o600
    assert (tmp_path / "link.lineidx").exists()


def test_a_result_goes_through_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    heard = []
    reader = threading.Thread(target=lambda: heard.append(pipe.read_text()), daemon=True)
    reader.start()
    write_csv(pipe, [["a", 1]])
    reader.join(10)
    assert heard == ["a,1\n"]
    assert pipe.is_fifo()


def test_a_descriptor_keeps_what_it_has_written(tmp_path):
    with (tmp_path / "log").open("a") as file:
        print("before", file=file, flush=True)
        write_csv(f"/dev/fd/{file.fileno()}", [["a"]])
    assert contents(tmp_path) == {"log": "before\na\n"}


def test_a_result_is_no_input_and_no_folder(tmp_path):
    (data := tmp_path / "data.csv").touch()
    (link := tmp_path / "link.csv").symlink_to(data)
    for path, message in (link, "is an input"), (tmp_path, "is a folder"):
        with pytest.raises(ValueError, match=message), result_file(path, None, data):
            pass
