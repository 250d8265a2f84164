"""Absurd numbers and damaged checkpoints end in one line. Each runs under a cap on memory and time."""

import json
import multiprocessing
import resource
import shutil
import sys
from contextlib import chdir, redirect_stderr
from io import StringIO
from pathlib import Path

import pytest
import transformers

from tests.support.detectors import random_detector
from tests.support.oscar_files import write_all
from tests.vit_bert.world import make_world
from vitfast.cli import main
from vitfast.labelling import normalisation_of

BERT = "bert finetune --model bert --train t.csv --max-length 16 --out out"
VIT = "vit finetune --model vit --train train --out out"
CLASSIFY = "classify train/red/0.png --model vit"
VIT_BERT = "vit-bert pretrain --bert bert --images train --text train.txt --out out"
CAPTION = "oscar finetune caption --model start --from-scratch --train val.yaml --out out"
EXTRACT = "extract train --detector detector --out out"
BILLION, BRACKETS = 10**9, "[" * 100_000
ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(10))
PROCESSOR = "vit/preprocessor_config.json"
MOST_BYTES, MOST_SECONDS = 2**30, 30


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    write_all(root := make_world(tmp_path_factory.mktemp("world")))
    random_detector().save_pretrained(root / "detector")
    transformers.ViTImageProcessorPil(size={"height": 12, "width": 12}).save_pretrained(root / "vit")
    (root / "t.csv").write_text("text,label\ngood cats,a\nbad dogs,b\n")
    return root


@pytest.fixture(scope="module")
def processes():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [__name__, "vitfast.cli", "vitfast.oscar", "vitfast.vit_bert", "vitfast.vinvl"]
    )
    return context


def capped(folder, line):
    used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (used + MOST_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (MOST_SECONDS,) * 2)
    with chdir(folder), redirect_stderr(said := StringIO()):
        try:
            sys.exit(main([*line.split(), "--device=cpu"]))
        finally:
            Path("said").write_text(said.getvalue())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "file", "change", "message"),
    [
        (f"{CAPTION} --set num_hidden_layers={BILLION}", None, None, "from 1 to 1,024"),
        (f"{CAPTION} --max-img-seq-length {BILLION}", None, None, "from 0 to 4,096"),
        (f"{CAPTION} --length-penalty nan", None, None, "length_penalty must be"),
        (f"{CAPTION} --repetition-penalty 0", None, None, "repetition_penalty must be"),
        (f"{VIT_BERT} --image-size 1000000", None, None, "from 1 to 8,192"),
        (f"{VIT} --image-size 8192", None, None, "4,194,304 patches"),
        (f"{VIT.replace('finetune', 'pretrain')} --mask-rate 0", None, None, "above 0"),
        (f"{VIT} --image-size 1024 --batch-size 256 --steps 1", None, None, "lower --batch-size"),
        (f"{EXTRACT} --set INPUT.MIN_SIZE_TEST={BILLION}", None, None, "from 1 to 8,192"),
        (f"{BERT} --config x.json", "x.json", BRACKETS, "nested more than 32 deep"),
        (f"{BERT} --config x.yaml", "x.yaml", ALIASES, "more than 100,000 values"),
        (CAPTION, "val.yaml", ALIASES, "more than 100,000 values"),
        (BERT, "bert/config.json", {"num_hidden_layers": BILLION}, "from 1 to 1,024"),
        (BERT, "bert/config.json", {"hidden_size": None}, "hidden_size"),
        (BERT, "bert/config.json", {"hidden_act": "gleu"}, "'gleu' is unknown"),
        (BERT, "bert/config.json", BRACKETS, "bert: its config cannot be loaded"),
        (BERT, "bert/tokenizer_config.json", "[]", "bert: its tokenizer cannot be loaded"),
        (VIT_BERT, "bert/config.json", {"intermediate_size": 7}, "shapes are not those of its config"),
        ("bench --model bert", "bert/config.json", {"pad_token_id": BILLION}, "bert: its weights cannot"),
        (CLASSIFY, PROCESSOR, {"size": {"height": BILLION, "width": 12}}, "size.height must be"),
        (VIT, PROCESSOR, {"image_std": [0, 0, 0]}, "image_std must be"),
        (VIT, PROCESSOR, {"image_mean": None}, "needs image_mean"),
        (EXTRACT, "detector/labelmap.json", '{"label_to_idx": {"cat": Infinity}}', "expected label_to_idx"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_one_line(world, processes, tmp_path, line, file, change, message):
    folder = shutil.copytree(world, tmp_path / "world")
    if file:
        path = folder / file
        path.write_text(
            change if isinstance(change, str) else json.dumps(json.loads(path.read_text()) | change)
        )
    (process := processes.Process(target=capped, args=(folder, line))).start()
    process.join()
    assert process.exitcode in (1, 2)
    last = (folder / "said").read_text().splitlines()[-1]
    assert last.startswith("vitfast")
    assert message in last
    assert not list(folder.glob("out/*.safetensors"))


def test_a_processor_that_does_not_rescale_is_followed(tmp_path):
    transformers.ViTImageProcessorPil(do_rescale=False, image_mean=127.5, image_std=51).save_pretrained(
        tmp_path
    )
    assert normalisation_of(str(tmp_path)) == (0.5, 0.2)
