"""Gradient merge and mask pruning."""

from functools import partial

import pytest
import torch

from benchmarks.rows import F32, SHORT_NAMES, cpu, gpu
from vitfast import GradientMask


def encoder_gradients(device, dtype, tiny):
    """Those of a base encoder: 85M elements in 192 tensors."""
    layers, width = (1, 8) if tiny else (12, 768)
    weights = [(width, width)] * 4 + [(4 * width, width), (width, 4 * width)]
    shapes = weights + [shape[:1] for shape in weights] + [(width,)] * 4
    return [torch.randn(shape, device=device, dtype=dtype) for shape in shapes * layers]


def replayed(work, device):
    """The GPU's share of `work`, which is all that it costs while the host is running ahead."""
    if device == "cpu":
        return work
    work()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = work()
    return lambda: graph.replay() or result


@pytest.mark.parametrize(
    ("dtype", "graph", "reach"),
    [cpu(F32, False, 0.85), gpu(F32, False, 0.85), gpu(F32, True, 0.85)],
)
def test_merge(race, device, tiny, dtype, graph, reach):
    texts, images = (encoder_gradients(device, dtype, tiny) for _ in range(2))
    mask = GradientMask(texts)
    mask.prune_(texts, 0.5)
    dense, theirs = mask.to_dense(), [text.clone() for text in texts]

    def where(chosen, text, image):
        return text.copy_(torch.where(chosen, text, image))

    def where_each(dense, texts, images):
        return [where(*triple) for triple in zip(dense, texts, images, strict=True)]

    def where_in_place():
        return [torch.where(*triple, out=triple[1]) for triple in zip(dense, theirs, images, strict=True)]

    # In place like ours, since a new tensor would cost the peer its page faults.
    peers = {"torch.where": where_in_place}
    if device == "cuda":
        peers["torch.where, compiled"] = partial(torch.compile(where_each), dense, theirs, images)
    elif not tiny:  # a CPU has no launches to save, so one kernel serves every tensor
        kernel = torch.compile(where, dynamic=True)
        flat = [
            [tensor.flatten().detach() for tensor in triple]
            for triple in zip(dense, theirs, images, strict=True)
        ]
        peers["torch.where, compiled"] = lambda: [kernel(*triple) for triple in flat] and theirs
    prepared = partial(replayed, device=device) if graph else lambda work: work
    race(
        f"Merge, 85M {SHORT_NAMES[dtype]} in 192 tensors{', as a CUDA graph' if graph else ''}",
        prepared(lambda: mask.merge_(texts, images)),
        {name: prepared(peer) for name, peer in peers.items()},
        reach_of_floor=reach,
        traffic=sum(3 * text.nbytes + text.numel() / 8 for text in texts),
    )


@pytest.mark.parametrize("reach", [cpu(14), gpu(10)])
def test_prune(race, record, device, tiny, reach):
    """The peers start from one flat tensor, and only find the cut. vitfast also clears the bits."""
    grads = encoder_gradients(device, F32, tiny)
    flat, mask = torch.cat([grad.flatten() for grad in grads]), GradientMask(grads)
    count, all_set = round(0.1 * len(flat)), mask._words.clone()

    def ours():
        mask._words.copy_(all_set)
        mask.prune_(grads, 0.1)

    peers = {"kthvalue": lambda: flat.abs().kthvalue(count).values}
    if device == "cuda":
        peers["topk"] = lambda: flat.abs().topk(count, largest=False, sorted=False).values.max()

    def check():
        cleared = flat[~torch.cat([is_set.flatten() for is_set in mask.to_dense()])]
        assert len(cleared) == count
        assert all(cleared.abs().max() == peer() for peer in peers.values())

    row = race("Prune 10% of 85M float32", ours, peers, reach=reach, traffic=flat.nbytes, check=check)
    shares = {runner: 100 * 2**20 * mb / flat.nbytes for runner, mb in row["peak_mb"].items()}
    record(
        "Extra memory to prune, over the gradients' size", shares.pop("vitfast"), "%", peers=shares, at_most=5
    )
