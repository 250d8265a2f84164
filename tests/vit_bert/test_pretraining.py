"""Whole runs: against the algorithm as written, and after a kill."""

import copy
import signal
import subprocess
import sys

import pytest
import torch
import transformers
from torch.nn import functional as F

from tests.vit_bert.world import pretraining
from vitfast.cli import _labelling, main
from vitfast.training import train
from vitfast.training._checkpoint import checkpoints, load_checkpoint


def last_state(out):
    state = load_checkpoint(checkpoints(out)[-1])
    return {"model": state["model"], "optimizer": state["optimizer"]["state"], **state["task"]}


def assert_same_run(found, expected):
    torch.testing.assert_close(last_state(found), last_state(expected), rtol=0, atol=0)
    assert (found / "metrics.json").read_text() == (expected / "metrics.json").read_text()


def slow_encode(model, x):
    for layer in model.encoder.layers:
        normed, projections = layer.attention_norm(x), (layer.query, layer.key, layer.value)
        q, k, v = (project(normed).unflatten(2, (2, -1)).transpose(1, 2) for project in projections)
        attended = (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v
        x = x + layer.attention_output(attended.transpose(1, 2).flatten(2))
        x = x + layer.output(F.gelu(layer.intermediate(layer.mlp_norm(x))))
    return model.encoder.norm(x)


def slow_loss(student, teacher, labels, alpha=0.3, temperature=2):
    q, p = (student / temperature).softmax(1), (teacher / temperature).softmax(1)
    return (1 - alpha) * F.cross_entropy(student, labels) + alpha * (p * (p / q).log()).sum(1).mean()


def slow_run(model, world, steps, beta=0.5, delta=0.1, interval=2):
    """The paper's algorithm in plain torch. Yields the parameters and the mask after each step."""
    vit = transformers.ViTForImageClassification.from_pretrained(world / "vit")
    bert = transformers.BertForMaskedLM.from_pretrained(world / "bert")
    params, shared = list(model.parameters()), list(model.encoder.parameters())
    sizes = [param.numel() for param in shared]
    mask, updates = torch.ones(sum(sizes), dtype=torch.bool), 0
    for step, (text, images) in enumerate(steps):
        pixels, embeddings = images["pixel_values"], model.image_embeddings
        patches = embeddings.projection(pixels).flatten(2).mT
        tokens = torch.cat([embeddings.class_token.expand(len(pixels), 1, -1), patches], 1)
        logits = model.heads["image"](slow_encode(model, tokens + embeddings.positions)[:, 0])
        image_loss = slow_loss(logits, vit(pixels).logits.flip(1).detach(), images["labels"])
        ids, rows = text["input_ids"], text["labels"] != -100
        logits = model.vocabulary_head(slow_encode(model, model.text_embeddings(ids)))
        text_loss = slow_loss(logits[rows], bert(ids).logits[rows].detach(), text["labels"][rows])

        g_txt, g_img = (
            dict(zip(params, torch.autograd.grad(loss, params, materialize_grads=True), strict=True))
            for loss in (text_loss, image_loss)
        )
        if step % interval == 0 and (~mask).sum() < round(beta * len(mask)):
            updates += 1
            size = torch.cat([g_txt[param].flatten() for param in shared]).abs().masked_fill(~mask, -1)
            mask[size.argsort(stable=True)[: round(min(updates * delta, beta) * len(mask))]] = False
        g = {param: g_txt[param] + g_img[param] for param in params}
        for param, part in zip(shared, mask.split(sizes), strict=True):
            m = part.view_as(param).float()
            g[param] = m * g_txt[param] + (1 - m) * g_img[param]
        norm = sum(grad.square().sum() for grad in g.values()).sqrt()
        for param in params:
            param.data -= 0.1 * g[param] * min(1, 1 / norm)
        yield copy.deepcopy(model.state_dict()), mask.clone(), updates


@pytest.mark.parametrize("passes", [1, 2])
def test_run_equals_the_algorithm_step_by_step(world, tmp_path, monkeypatch, passes):
    fed, states = [], []

    def watched_train(task, settings):
        def step(batches, run):
            kinds = zip(*batches, strict=True)
            fed.append([{name: torch.cat([b[name] for b in kind]) for name in kind[0]} for kind in kinds])
            return type(task).step(task, batches, run)

        def note(*_):
            mask = torch.cat([part.flatten() for part in task.masking.mask.to_dense()])
            states.append((copy.deepcopy(task.model.state_dict()), mask, task.masking.updates))

        states.append(copy.deepcopy(task.model))
        (optimizer := torch.optim.SGD(task.model.parameters(), lr=0.1)).register_step_post_hook(note)
        task.step, task.optimizer, task.schedule = step, lambda _: optimizer, lambda _: 1
        return train(task, settings)

    monkeypatch.setattr(_labelling, "train", watched_train)
    assert main(pretraining(world, tmp_path, "--accumulate", passes)) == 0
    start, *states = states
    for (params, mask, updates), expected in zip(states, slow_run(start, world, fed), strict=True):
        torch.testing.assert_close(params, expected[0], rtol=0, atol=2e-6)
        assert torch.equal(mask, expected[1])
        assert updates == expected[2]
    assert (len(states), updates, mask.float().mean()) == (12, 5, 0.5)


@pytest.mark.slow
def test_killed_run_resumes_exactly(world, tmp_path):
    options = ["--dropout=0.2", "--next-sentence", "--save-every=3", "--steps=20"]
    arguments = pretraining(world, tmp_path / "killed", *options)
    command = [sys.executable, "-m", "tests.vit_bert.child", *arguments]
    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
    assert load_checkpoint(checkpoints(tmp_path / "killed")[-1])["step"] == 3
    assert main([*arguments, "--resume"]) == 0
    assert main(pretraining(world, tmp_path / "whole", *options)) == 0
    assert_same_run(tmp_path / "killed", tmp_path / "whole")
    assert {path.name for path in (tmp_path / "killed").rglob(".*")} <= {
        ".training.lock"
    }  # which nobody holds
