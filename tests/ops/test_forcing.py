"""`vitfast.backend` ends with its block, in any thread, and a recomputation follows its forward pass."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import vitfast
from vitfast import ops
from vitfast.ops._forcing import requested


def test_blocks_that_overlap_in_two_threads():
    step = threading.Barrier(2, timeout=20).wait

    def first():
        with vitfast.backend("reference"):
            step(), step()
            inside = requested()
        step()
        return inside

    def second():
        step()
        with vitfast.backend("native"):
            step(), step()
            return requested()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda work: work(), (first, second))) == ["reference", "native"]
        assert pool.submit(requested).result() is None
    assert requested() is None


def test_a_worker_follows_the_block_around_it():
    with vitfast.backend("reference"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(requested).result() == "reference"


def test_an_error_ends_the_block():
    with pytest.raises(ZeroDivisionError), vitfast.backend("reference"), vitfast.backend("native"):
        _ = 1 / 0
    assert requested() is None


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("forward", "backward"), [("reference", None), (None, "reference"), ("native", "reference")]
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_checkpoint_is_recomputed_on_the_back_end_of_its_forward_pass(device, forward, backward, reentrant):
    forward = "triton" if (forward, device) == ("native", "cuda") else forward
    q, seen = torch.randn(1, 2, 5, 16, device=device, requires_grad=True), []

    def layer(q):
        seen.append(requested())
        return ops.attention(q, q, q).sin()

    def under(name, work):
        return vitfast.backend(name)(work)() if name else work()

    out = under(forward, lambda: checkpoint(layer, q, use_reentrant=reentrant))
    under(backward, out.sum().backward)
    assert seen == [forward, forward]
    torch.testing.assert_close(q.grad, torch.autograd.grad(layer(q).sum(), q)[0], atol=1e-4, rtol=1e-4)
