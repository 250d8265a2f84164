import json
import random
import shutil
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from vitfast.training import DivergedError, Run, Settings, Task, fingerprint, train
from vitfast.training._checkpoint import checkpoints, load_checkpoint, save_checkpoint
from vitfast.training._recipe import changes, files_recipe


class Noisy:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return torch.randn(4) + random.random() + np.random.rand(), index


class Regression(Task):
    def __init__(self, dropout=0.0, spoil=None):
        torch.manual_seed(0)
        super().__init__(nn.Sequential(nn.Linear(4, 8), nn.Dropout(dropout), nn.Linear(8, 1)), Noisy())
        self.spoil, self.seen = spoil, []

    def losses(self, batch):
        inputs, indices = batch
        self.seen += indices.tolist()
        loss = (self.model(inputs)[:, 0].float() - indices / 10).square().mean()
        return {"loss": self.spoil(loss) if self.spoil and len(self.seen) > 20 else loss}

    def evaluate(self, run):
        assert not self.model.training
        return {"mean": np.mean(run.map(lambda b: self.model(b[0])[:, 0].tolist(), self.data, self.collate))}


def fit(task, **settings):
    return train(task, Settings(**{"steps": 8, "batch_size": 4, "lr": 0.01, "device": "cpu", **settings}))


def interrupt(loss):
    raise KeyboardInterrupt


def assert_same(first, second, **tolerance):
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), **tolerance)


def test_each_epoch_is_a_new_permutation():
    fit(task := Regression(), steps=None, epochs=2)
    assert sorted(task.seen[:10]) == sorted(task.seen[10:]) == list(range(10))
    assert task.seen[:10] != task.seen[10:]


@pytest.mark.parametrize("change", [{"accumulate": 2}, {"workers": 1}, {"eval_every": 2}])
def test_result_does_not_depend_on_how_the_work_is_split(change):
    fit(plain := Regression())
    fit(changed := Regression(), **change)
    assert_same(plain, changed)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_resumed_run_equals_an_unbroken_one(tmp_path, dtype):
    expected = fit(whole := Regression(0.5), dtype=dtype)
    with pytest.raises(KeyboardInterrupt):
        fit(Regression(0.5, interrupt), out=tmp_path, save_every=3, dtype=dtype)
    resumed = Regression(0.5)
    assert fit(resumed, out=tmp_path, resume=True, dtype=dtype) == expected
    assert resumed.seen == whole.seen[12:]
    assert_same(whole, resumed, rtol=0, atol=0)


@pytest.mark.parametrize("spoil", [lambda loss: loss * torch.nan, lambda loss: (loss * 0).sqrt()])
def test_divergence_leaves_the_last_good_checkpoint(tmp_path, spoil):
    with pytest.raises(DivergedError, match=r"at step 6.*step-00000005"):
        fit(Regression(spoil=spoil), out=tmp_path, save_every=1)
    assert [load_checkpoint(path)["step"] for path in checkpoints(tmp_path)] == [4, 5]


def test_a_run_is_neither_overwritten_nor_resumed_as_another(tmp_path):
    fit(Regression(), out=tmp_path)
    with pytest.raises(ValueError, match="--resume"):
        fit(Regression(), out=tmp_path)
    with pytest.raises(ValueError, match="seed was 0, not 1"):
        fit(Regression(), out=tmp_path, resume=True, seed=1)


def test_a_second_run_into_one_folder_is_refused_while_the_first_lasts(tmp_path):
    def second_run(loss):
        with pytest.raises(ValueError, match="another run is writing"):
            fit(Regression(), out=tmp_path, resume=True)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(Regression(spoil=second_run), out=tmp_path, save_every=1)
    fit(resumed := Regression(), out=tmp_path, resume=True)
    assert len(resumed.seen) == 12


def test_any_edit_of_a_long_text_is_noticed(tmp_path):
    (path := tmp_path / "text").write_bytes(text := bytearray(2**23))
    before = files_recipe("the text", [path])
    text[2**16 + 1] = 1  # between two of the blocks that a fingerprint reads
    path.write_bytes(text)
    assert list(changes(before, files_recipe("the text", [path]))) == ["a part of the text has changed"]


def test_a_fingerprint_follows_content_and_not_place(tmp_path):
    for name, content in (("a", "one"), ("b", "one"), ("c", "two")):
        (tmp_path / name).write_text(content)
    assert fingerprint(tmp_path / "a") == fingerprint(tmp_path / "b") != fingerprint(tmp_path / "c")
    model = Regression().model.bfloat16()
    assert fingerprint(model) == fingerprint(Regression().model.bfloat16())
    model[2].bias.data += 1
    assert fingerprint(model) != fingerprint(Regression().model.bfloat16())


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "config.json", "metrics.json"])
def test_a_folder_with_another_model_is_left_alone(tmp_path, name, resume):
    (tmp_path / name).write_text("someone's")
    (tmp_path / "logs").mkdir()
    with pytest.raises(ValueError, match="would overwrite"):
        fit(task := Regression(), out=tmp_path, resume=resume)
    assert (task.seen, {path.name for path in tmp_path.iterdir()}) == ([], {name, "logs"})


class Saving(Regression):
    def save(self, folder):
        (folder / "weights[1]").write_text(str(self.model[2].bias.item()))


def test_a_model_is_replaced_only_beside_its_own_checkpoint(tmp_path):
    fit(Saving(), out=tmp_path)
    saved = (path := tmp_path / "weights[1]").read_text()
    path.unlink()  # as if killed between the checkpoint and the model
    fit(Saving(), out=tmp_path, resume=True)
    assert path.read_text() == saved
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(ValueError, match="would overwrite"):
        fit(Saving(), out=tmp_path, resume=True, seed=1)
    assert (path.read_text(), checkpoints(tmp_path)) == (saved, [])


def test_each_launch_is_recorded_with_the_values_that_it_used(tmp_path):
    fit(Regression(), out=tmp_path, steps=None, epochs=2, warmup=0.4, command=["fit", "--fast"])
    fit(Regression(), out=tmp_path, resume=True, warmup=0.4, accumulate=2)
    first, second = json.loads((tmp_path / "vitfast_run.json").read_text())["launches"]
    assert (first["command"], first["first_step"], second["first_step"]) == (["fit", "--fast"], 0, 5)
    assert first["settings"].items() >= {"steps": 5, "warmup": 2, "device": "cpu", "ranks": 1}.items()
    assert (second["settings"]["accumulate"], second["recipe"]["lr"]) == (2, 0.01)


class Ragged(Task):
    """An example has as many terms as its index."""

    def __init__(self):
        super().__init__(nn.Linear(1, 1), range(8))

    def losses(self, batch):
        return {"loss": self.model(batch.repeat_interleave(batch)[:, None].float())[:, 0].square()}


@pytest.mark.parametrize("passes", [1, 4, 8])
def test_a_vector_of_terms_has_one_mean_for_the_whole_step(passes):
    task, indices = Ragged(), torch.arange(8)
    whole = task.losses(indices)["loss"].mean()
    values = task.step(indices.chunk(passes), Run(Settings(device="cpu")))
    torch.testing.assert_close(values["loss"], whole)
    torch.testing.assert_close(task.model.weight.grad, torch.autograd.grad(whole, task.model.weight)[0])


def test_a_warm_up_that_outlasts_the_run_is_named():
    with pytest.warns(UserWarning, match="takes 100 steps, the run only 8"):
        fit(Regression(), warmup=100)


def test_a_weight_outside_the_model_starts_each_step_with_no_gradient():
    class Scaled(Task):
        scale = nn.Parameter(torch.zeros(()))

        def optimizer(self, settings):
            return torch.optim.SGD([self.scale], 1)

        def schedule(self, run):
            return 1

        def losses(self, batch):
            return {"loss": self.scale}

    fit(task := Scaled(nn.Identity(), range(4)), steps=3, clip=0)
    assert task.scale == -3


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "accelerate", None)
    with pytest.raises(ImportError, match=r"install '\.\[train\]'.*install 'vitfast\[train\] @ git\+"):
        fit(Regression())


def test_map_keeps_order_and_the_last_short_batch():
    run = Run(Settings(batch_size=4, device="cpu"))
    assert run.map(lambda batch: batch, range(10), list) == list(range(10))


def test_checkpoint_keeps_types_and_tied_tensors(tmp_path):
    tied = torch.randn(3, 2).t()
    save_checkpoint(tmp_path, 1, {"a": tied, 3: [tied, (0.9, None)], "tensor": "text"}, keep=1)
    state = load_checkpoint(checkpoints(tmp_path)[0])
    assert torch.equal(state["a"], tied)
    assert torch.equal(state[3][0], tied)
    assert (state[3][1], state["tensor"]) == ((0.9, None), "text")


def test_newer_and_damaged_checkpoints_are_named(tmp_path):
    save_file({}, path := tmp_path / "state", {"format": "vitfast-training-state", "version": "2"})
    with pytest.raises(ValueError, match="version 2"):
        load_checkpoint(path)
    path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(ValueError, match="damaged"):
        load_checkpoint(path)
