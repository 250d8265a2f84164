"""Short runs of every task, and a program that makes them all as one of two ranks."""

import copy
import json
import shutil
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import save_file
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from examples.shapes import DETECTOR, draw_scenes
from tests.support.oscar_files import SPLITS, WORDS, write_all, write_json
from tests.vit_bert.test_masking import TwoHeads
from tests.vit_bert.world import make_world, pretraining
from vitfast.cli import main
from vitfast.io import write_tsv
from vitfast.oscar._decoding import search
from vitfast.oscar._tasks.split import Training
from vitfast.training import Settings, Task, _loop, train
from vitfast.vit_bert import IterativeMasking

OSCAR = "--model start --from-scratch --dropout 0 --max-img-seq-length 3 --max-seq-length 24"
CAPTIONS = "--train val.yaml --max-seq-a-length 20 --max-gen-length 5"
COMMANDS = {
    "pretrain": f"oscar pretrain {OSCAR} --train long.yaml --extra-dataset-file val_corpus.yaml",
    "vqa": f"oscar finetune vqa {OSCAR} --train val2014_qla_mrcnn.json --valid val2014_qla_mrcnn.json",
    "gqa": f"oscar finetune gqa {OSCAR} --train gqa_bal_qla_val.json --gradient-checkpointing",
    "nlvr2": f"oscar finetune nlvr2 {OSCAR} --train nlvr2_val.json --warmup 0",
    "retrieval": f"oscar finetune retrieval {OSCAR} --train val_captions.pt",
    "caption": f"oscar finetune caption {OSCAR} {CAPTIONS} --set drop_worst_after=1 drop_worst_ratio=0.4",
    "scst": "oscar finetune caption --scst --model captioner --train val.yaml --dropout 0",
    "vit-pretrain": "vit pretrain --model vit --train train",
    "vit": "vit finetune --model vit --train train --eval held-out",
    "bert": "bert finetune --model plain-bert --train table.tsv --max-length 8",
    "vit-bert": " ".join(pretraining(Path(), "out", "--next-sentence", "--interval=1", "--beta=0.2")),
    "detector": "vinvl train --data corpus --backbone none --settings tiny.json --attributes --warmup 0",
}
PREDICT = "oscar predict retrieval --model retrieval-1 --data val_captions.pt --image-keys val_img_keys.tsv"


def write_inputs():
    """Into the working directory. Texts and pictures vary in size, so that passes differ in their terms."""
    write_all(Path())
    texts = {image: " ".join(WORDS[: 1 + image * 7 % 18]) for image in SPLITS["val"]}
    write_json(Path("val_caption.json"), [{"image_id": str(i), "caption": x} for i, x in texts.items()])
    write_tsv("long.tsv", [(f"coco_{i}", f"coco_{i}", text) for i, text in texts.items()])
    write_json(
        Path("long.yaml"), json.loads(Path("val_corpus.yaml").read_text()) | {"corpus_file": "long.tsv"}
    )
    make_world(Path())
    config = transformers.AutoConfig.from_pretrained(shutil.copytree("bert", "plain-bert"))
    transformers.BertModel(config).save_pretrained("plain-bert")
    Path("table.tsv").write_text("text\tlabel\n" + "good cats purr\tyes\nbad dogs\tno\nthe sky\tno\n" * 3)
    draw_scenes(Path("scenes"), 12, seed=0)
    write_json(Path("tiny.json"), DETECTOR | {"INPUT": {"MIN_SIZE_TRAIN": [48, 64]}})
    run("vinvl merge --base scenes.json scenes 1 --min-instances 1 --out corpus")
    run(f"oscar finetune caption {OSCAR} {CAPTIONS} --steps 1 --out captioner")
    run(f"{COMMANDS['retrieval']} --steps 1 --out retrieval-1")


def run(line):
    assert main(line.split()) == 0


@contextmanager
def comparable():
    """Plain descent, since Adam would hide a gradient's scale, and samples that no rank's seed decides."""

    def descent(task, settings):
        return torch.optim.SGD([param for param in task.model.parameters() if param.requires_grad], 0.1)

    def draw(log_probs, count):
        noise = torch.empty(log_probs.shape[1:]).exponential_(generator=torch.Generator().manual_seed(0))
        return (log_probs.detach() - noise.log()).topk(count).indices

    with (
        mock.patch.object(Task, "optimizer", descent),
        mock.patch.object(Training, "optimizer", descent),
        mock.patch.object(search, "_draw", draw),
    ):
        yield


class Normalised(Task):
    """It has buffers, which each rank moves its own way."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Sequential(nn.BatchNorm1d(2, momentum=0.9), nn.Linear(2, 1)), torch.randn(16, 2))

    def losses(self, batch):
        return {"loss": self.model(batch).square().mean()}

    def evaluate(self, run):
        return {"sum": sum(run.map(lambda x: self.model(x)[:, 0].tolist(), self.data, self.collate))}

    def save(self, folder):
        time.sleep(0.2)  # the other rank would have returned by now
        save_file(self.model.state_dict(), folder / "model.safetensors")


class OwnStep(Task):
    """It makes its gradients by itself, trains a weight outside its model, and thaws a layer on the way."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1), nn.Linear(1, 1)), torch.randn(16, 2))
        self.scale = nn.Parameter(torch.ones(()))
        self.model[0].requires_grad_(False)

    def optimizer(self, settings):
        return torch.optim.SGD([*self.model.parameters(), self.scale], 0.1, weight_decay=0.1)

    def losses(self, batch):
        return {"loss": self.model[:2](batch).square().mean()}

    def step(self, batches, run):
        self.model[0].requires_grad_(run.step > 0)
        values = super().step(batches, run)
        run.backward(self.model[:2](torch.cat(batches)).sin().mean())
        (self.scale.grad,) = torch.autograd.grad((self.scale * torch.cat(batches)).cos().mean(), self.scale)
        return values

    def save(self, folder):
        save_file({**self.model.state_dict(), "scale": self.scale.data}, folder / "model.safetensors")


def train_all(name, passes):
    with comparable():
        for task, line in COMMANDS.items():
            run(f"{line} --steps 3 --batch-size 8 --device cpu --accumulate {passes} --out {task}-{name}")
    train(OwnStep(), Settings(out=f"own-{name}", steps=3, batch_size=8, accumulate=passes, device="cpu"))


def check_masking_in_a_loop_of_ones_own():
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


def as_a_rank():
    with mock.patch.object(dist, "init_process_group", wraps=dist.init_process_group) as start:
        train(Normalised(), Settings(out="normalised", steps=3, batch_size=8, device="cpu", timeout=321))
    report = {"timeout": start.call_args.kwargs["timeout"].seconds, "reductions": []}
    report["written"] = Path("normalised/metrics.json").exists()
    step = _loop._Loop.step

    def counted_step(loop, *arguments):
        ddp, syncs = loop.run._replica._ddp, []
        with ddp.register_forward_pre_hook(lambda *_: syncs.append(ddp.require_backward_grad_sync)):
            step(loop, *arguments)
        if not isinstance(loop.task, OwnStep):
            report["reductions"].append([sum(syncs), syncs[-1]])

    with mock.patch.object(_loop._Loop, "step", counted_step):
        train_all("ranks", 1)
        train_all("both", 2)
    run(f"{PREDICT} --device cpu --out ranks.json")
    check_masking_in_a_loop_of_ones_own()
    write_json(Path(f"rank-{dist.get_rank()}.json"), report)


if __name__ == "__main__":
    as_a_rank()
