import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.support.graphs import captured
from vitfast import ops
from vitfast.ops import _dropout


def reference_mask(p, rows, columns):
    seed = _dropout.draw_seed(p, torch.device("cpu"))
    return _dropout.drop(torch.ones(rows, columns), seed, p, torch.arange(rows)) != 0


def correlation(a, b):
    return torch.corrcoef(torch.stack([a.flatten(), b.flatten()]).double())[0, 1].abs()


def shown_mask(v):
    """With equal scores and V the identity, attention's output is its dropout mask."""
    zeros = torch.zeros_like(v)
    return ops.attention(zeros, zeros, v, dropout_p=0.5)


def identity(target):
    return torch.eye(32, device=target.device).repeat(2, 2, 1, 1).requires_grad_()


def assert_one_mask(out, grad_v, upstream):
    assert 0.45 < (out == 0).float().mean() < 0.55
    torch.testing.assert_close(grad_v, out.mT @ upstream)


# Kernels match the reference's mask bit for bit (test_attention.py), so its statistics are theirs.
@pytest.mark.parametrize("p", [0.003, 0.1, 0.5, 0.9])
def test_rate(p):
    dropped = ~reference_mask(p, 8192, 512)
    assert abs(dropped.double().mean() - p) < 1e-3
    for dim in (0, 1):  # rows and columns vary as a binomial does
        spread = dropped.double().mean(dim).std() / (p * (1 - p) / dropped.shape[dim]) ** 0.5
        assert 0.85 < spread < 1.15


def test_neighbours_are_uncorrelated():
    mask = reference_mask(0.5, 16 * 12 * 64, 64).view(16, 12, 64, 64)
    limit = 5 / mask.numel() ** 0.5
    for dim in range(4):
        assert correlation(mask, mask.roll(1, dim)) < limit
    off_diagonal = ~torch.eye(64, dtype=torch.bool)
    assert correlation(mask[..., off_diagonal], mask.mT[..., off_diagonal]) < limit
    assert correlation(mask, reference_mask(0.5, 16 * 12 * 64, 64)) < limit
    # A hash that only xors a row's bits with a column's would give every rectangle even parity.
    across = mask ^ mask.roll(1, 3)
    assert correlation(across, across.roll(1, 2)) < limit


def test_seeded_by_torch(main_target):
    v = identity(main_target)
    torch.manual_seed(3)
    first, second = shown_mask(v), shown_mask(v)
    torch.manual_seed(3)
    assert torch.equal(shown_mask(v), first)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("checkpointed", [False, True], ids=["plain", "checkpointed"])
def test_forward_and_backward_show_one_mask(main_target, checkpointed, compiled):
    def run(v):
        # The product makes backward need the output, and so recompute it.
        return shown_mask(v) * scale

    def maybe_checkpointed(v):
        return checkpoint(run, v, use_reentrant=False) if checkpointed else run(v)

    v, scale = identity(main_target), main_target.tensor(1.0).requires_grad_()
    torch.compiler.reset()
    out = torch.compile(maybe_checkpointed, fullgraph=True, backend="aot_eager", disable=not compiled)(v)
    upstream = torch.randn_like(out)
    grad_v, grad_scale = torch.autograd.grad(out, (v, scale), upstream)
    assert_one_mask(out, grad_v, upstream)
    torch.testing.assert_close(grad_scale, (out * upstream).sum())


def test_reentrant_checkpoint_shows_one_mask(main_target):
    v = identity(main_target)
    out = checkpoint(shown_mask, v, use_reentrant=True)
    upstream = torch.randn_like(out)
    out.backward(upstream)
    assert_one_mask(out, v.grad, upstream)


@pytest.mark.gpu
def test_cuda_graph_replays_draw_new_masks():
    v = torch.eye(32, device="cuda").repeat(2, 2, 1, 1).requires_grad_()
    upstream = torch.randn_like(v)

    def step():
        out = shown_mask(v)
        return out.detach(), *torch.autograd.grad(out, v, upstream)

    graph, (out, grad_v) = captured(step)
    masks = []
    for _ in range(2):
        graph.replay()
        assert_one_mask(out, grad_v, upstream)
        masks.append(out.clone())
    assert not torch.equal(*masks)


@pytest.mark.gpu
def test_cuda_graph_replays_draw_new_masks_in_add_layer_norm():
    x = torch.ones(64, 96, device="cuda", requires_grad=True)

    def step():
        _, total = ops.add_layer_norm(x, None, None, dropout_p=0.1, prenorm=True)
        return total.detach(), *torch.autograd.grad(total.sum(), x)

    graph, (total, grad) = captured(step)
    masks = []
    for _ in range(2):
        graph.replay()
        torch.testing.assert_close(grad, total)
        masks.append(total == 0)
        assert 0.07 < masks[-1].float().mean() < 0.13
    assert not torch.equal(*masks)
