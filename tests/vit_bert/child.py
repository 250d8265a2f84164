"""`vitfast`, as a process that is killed while it saves, or as a rank that reports what it holds."""

import copy
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.nn.parallel import DistributedDataParallel

from tests.vit_bert.test_masking import TwoHeads
from vitfast.cli import _labelling, main
from vitfast.training import _checkpoint, train
from vitfast.vit_bert import IterativeMasking


def save_half_and_die(tensors, path, header):
    save_file(tensors, path, header)
    if tensors["/optimizer/state/0/step"] > 3:
        os.truncate(path, 1000)
        os.kill(os.getpid(), signal.SIGKILL)


def train_and_report(task, settings):
    counts, schedule = [], task.schedule
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        task.schedule = lambda run: (counts.append(all_reduce.call_count), schedule(run))[1]
        metrics = train(task, settings)
    state = copy.deepcopy({**task.masking.state_dict(), **task.model.encoder.state_dict()})
    state["all_reduces"] = torch.tensor([*counts, all_reduce.call_count]).diff()
    save_file(state, Path(sys.argv[2], f"rank-{dist.get_rank()}"))
    check_ddp()
    return metrics


def check_ddp():
    """A user's own loop under DistributedDataParallel gives the gradient of the whole batch."""
    torch.manual_seed(0)
    model, rank = TwoHeads(), dist.get_rank()
    whole, shared = copy.deepcopy(model), list(model.shared.parameters())
    wrapped = DistributedDataParallel(model, find_unused_parameters=True)
    masking = IterativeMasking(shared, interval=2)
    for text, images in torch.randn(3, 2, 8, 9):
        model.zero_grad()
        with wrapped.no_sync():
            wrapped(text[rank::2], 0).backward()
        with masking.image_gradients():
            wrapped(images[rank::2], 1).backward()
        masks = dict(zip(shared, masking.mask.to_dense(), strict=True))
        losses, params = (whole(text, 0), whole(images, 1)), list(whole.parameters())
        grads = (torch.autograd.grad(loss, params, materialize_grads=True) for loss in losses)
        for param, a, b in zip(model.parameters(), *grads, strict=True):
            torch.testing.assert_close(param.grad, a.where(masks[param], b) if param in masks else a + b)


if __name__ == "__main__":
    if sys.argv[1] == "kill":
        _checkpoint.save_file = save_half_and_die
    else:
        _labelling.train = train_and_report
    sys.exit(main(sys.argv[3:]))
