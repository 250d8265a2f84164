"""The recipes of docs/gradient-mask.md: loss scaling, and several ranks."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from tests.support.targets import NATIVE_DEVICES
from vitfast import GradientMask


@pytest.mark.parametrize("device", NATIVE_DEVICES)
@pytest.mark.parametrize(
    ("text", "image", "stepped"),
    [
        ([1, 2, 3], [4, 5, 6], [-4, -2, -3]),
        ([torch.inf, 2, 3], [4, torch.inf, 6], [-4, -2, -3]),
        ([1, torch.inf, 3], [4, 5, 6], [0, 0, 0]),
        ([1, 2, 3], [torch.inf, 5, 6], [0, 0, 0]),
    ],
    ids=["finite", "infinities left out", "text infinity selected", "image infinity selected"],
)
def test_loss_scaling(device, text, image, stepped):
    weight = torch.zeros(3, device=device, requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weight], lr=1), torch.amp.GradScaler(device, init_scale=1024)
    mask = GradientMask([weight])
    mask.prune_([torch.arange(3.0, device=device)], 1 / 3)

    losses = [weight @ weight.new_tensor(slopes) for slopes in (text, image)]
    (weight.grad,) = mask.merge_(*(torch.autograd.grad(scaler.scale(loss), weight) for loss in losses))
    scaler.step(optimizer)
    assert weight.tolist() == stepped


def masked_step(rows, reduce):
    """A shared Linear under two heads. Its numbers are small and whole, so sums are exact in any order."""
    torch.manual_seed(0)
    weight, bias, inputs, heads = (
        torch.randint(-9, 10, shape).float() for shape in [(4, 5), (4,), (2, 6, 5), (2, 4)]
    )
    params = [weight.requires_grad_(), bias.requires_grad_()]
    texts, images = (
        torch.autograd.grad((torch.nn.functional.linear(x[rows], *params) @ head).square().sum(), params)
        for x, head in zip(inputs, heads, strict=True)
    )
    mask = GradientMask(params)
    mask.prune_([reduce(text.clone()) for text in texts], 0.25)
    return [reduce(grad) for grad in mask.merge_(texts, images)], mask.to_dense()


def test_two_fresh_ranks_equal_one_process(tmp_path):
    """Each rank's prune is also the first call of its process, which must clear its share just once."""
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}
    ranks = [subprocess.Popen([sys.executable, __file__, tmp_path, rank], env=env) for rank in "01"]
    try:
        assert [rank.wait(timeout=600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    expected = masked_step(slice(None), lambda grad: grad)
    assert sum((~is_set).sum() for is_set in expected[1]) == 6
    for rank in "01":
        torch.testing.assert_close(torch.load(tmp_path / rank), expected, atol=0, rtol=0)


if __name__ == "__main__":
    folder, rank = sys.argv[1], int(sys.argv[2])
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.save(
        masked_step(slice(rank, None, 2), lambda grad: dist.all_reduce(grad) or grad), f"{folder}/{rank}"
    )
    dist.destroy_process_group()
