"""What the commands do besides learning: recipes, resuming, scores and complaints."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import default_collate

from tests.support.oscar_files import WIDTH, caption, colour, regions, write_json
from tests.support.twins import assert_close
from vitfast import oscar as library
from vitfast.io import TsvFile
from vitfast.oscar._inputs import Image, Layout
from vitfast.oscar._pipeline import Pipeline
from vitfast.oscar._setup import Setup
from vitfast.oscar._tasks import commands
from vitfast.oscar._tasks.caption_scores import CiderD, caption_scores
from vitfast.oscar._tasks.retrieval import _rank
from vitfast.oscar._tasks.split import Training
from vitfast.training import Task

FRESH = "--model start --from-scratch --out model --steps 2 --batch-size 4"
VQA = f"finetune vqa {FRESH} --train train2014_qla_mrcnn.json"


def read(name):
    return json.loads(Path(name).read_text())


@pytest.mark.parametrize(
    ("command", "width", "settings", "fields"),
    [
        ("pretrain --train train_corpus.yaml", 32, (1024, 5e-5, 0.01, 10, 0), {"num_contrast_classes": 3}),
        ("finetune vqa --train train2014_qla_mrcnn.json", 32, (32, 5e-5, 0.05, 1, 0), {"loss_type": "bce"}),
        ("finetune nlvr2 --train nlvr2_val.json", 32, (72, 3e-5, 0.05, 1, 10_000), {"cls_hidden_scale": 3}),
        ("finetune nlvr2 --train nlvr2_val.json", 1024, (24, 3e-5, 0.05, 1, 5000), {"cls_hidden_scale": 2}),
        ("finetune caption --train train.yaml", 1024, (64, 1e-5, 0.05, 1, 0), {"drop_worst_after": 20_000}),
    ],
)
def test_defaults_are_the_published_recipes(oscar, monkeypatch, command, width, settings, fields):
    runs = []
    monkeypatch.setattr(commands, "train", lambda *run: runs.append(run))
    library.BertConfig.from_pretrained("start", hidden_size=width, num_hidden_layers=1).save_pretrained(
        "start"
    )
    oscar(f"{command} --model start --from-scratch --out model")
    [(task, found)] = runs
    assert (found.batch_size, found.lr, found.weight_decay, found.clip, found.warmup) == settings
    assert vars(task.model.config).items() >= fields.items()


def test_a_resumed_run_equals_an_unbroken_one(oscar, monkeypatch):
    line = "finetune caption --model start --from-scratch --train train.yaml --steps 6 --batch-size 8"
    line += " --save-every 2 --set drop_worst_after=3 --gradient-checkpointing --device cpu"  # to the bit
    oscar(f"{line} --out whole")
    with monkeypatch.context() as patch:
        patch.setattr(Training, "step", lambda *x: sys.exit() if x[2].step == 3 else Task.step(*x))
        with pytest.raises(SystemExit):
            oscar(f"{line} --out broken")
    oscar(f"{line} --out broken --resume")
    torch.testing.assert_close(
        *(load_file(f"{x}/model.safetensors") for x in ("broken", "whole")), atol=0, rtol=0
    )


def test_own_questions_need_no_answer_file_and_no_tags_of_their_own(oscar):
    write_json(
        Path("mine.json"), [{"q": "what colour?", "an": colour(i), "img_id": i} for i in range(100, 106)]
    )
    Path("trainval_ans2label.pkl").unlink()
    oscar(f"finetune vqa {FRESH} --train mine.json --workers 1 --dtype bfloat16")
    assert read("model/vitfast_task.json")["answers"] == {"red": 0, "green": 1, "blue": 2, "pink": 3}
    write_json(Path("new.json"), [{"q": "what colour?", "an": ["mauve"], "img_id": "500"}])
    assert oscar("evaluate vqa --model model --data new.json") == {"accuracy": 0}
    oscar("finetune gqa --model model --out other --train gqa_bal_qla_val.json --steps 1")
    assert read("other/config.json")["num_labels"] == 8


def test_nlvr2_as_one_sequence(oscar):
    oscar(f"finetune nlvr2 {FRESH} --train nlvr2_val.json --no-pair --max-img-seq-length 2")
    pipeline = Pipeline.load("model", "nlvr2")
    assert isinstance(pipeline.model, library.ImageBertForSequenceClassification)
    example = pipeline.inputs.statement("left", [Image(regions(0)), Image(regions(2))])
    assert torch.equal(example["img_feats"], torch.cat([regions(0), regions(2)]))
    assert 0 <= oscar("evaluate nlvr2 --model model --data nlvr2_val.json")["accuracy"] <= 1


def test_a_checkpoint_as_the_original_writes_it(oscar):
    oscar(VQA)
    expected = oscar("evaluate vqa --model model --data val2014_qla_mrcnn.json")
    pipeline = Pipeline.load("model", "vqa")
    pipeline.model.save_pretrained("old", safe_serialization=False)
    pipeline.tokenizer.save_pretrained("old")
    assert oscar("evaluate vqa --model old --data val2014_qla_mrcnn.json") == expected
    assert "would leave cls.predictions" in oscar(
        "predict caption --model old --data val.yaml --out x", fails=True
    )


@pytest.mark.parametrize("mask_type", ["CLR", "CL", "CR", "LR"])
def test_matching_equals_the_model_on_padded_pairs(files, mask_type):
    config = library.BertConfig.from_pretrained("start", img_feature_dim=WIDTH, initializer_range=0.3)
    model, tokenizer = (
        library.ImageBertForSequenceClassification(config),
        library.BertTokenizer("start/vocab.txt"),
    )
    pipeline = Pipeline(model.eval(), tokenizer, Setup("retrieval", Layout(8, 2, att_mask_type=mask_type)))
    texts = ["red", "a blue ball", "pink", "a " * 9, "", "star", "a " * 5]
    images = [Image(regions(2), ["thing"] * 3), Image(regions(3))]
    batch = default_collate([pipeline.inputs.match(text, image) for image in images for text in texts])
    assert_close(pipeline.match(texts, images, batch_size=2), model(**batch)[0].softmax(1)[:, 1].view(2, -1))


def test_ties_count_against_the_model():
    right = np.array([False, True, False, True])
    assert [
        _rank(np.array(x), right) for x in ([1, 0, 1, 2], [3, 2, 1, 0], [1, 1, 1, 1], [0, np.nan, 0, 0])
    ] == [0, 1, 2, 2]


def test_retrieval_among_listed_candidates(oscar):
    oscar(f"finetune retrieval {FRESH} --train train_captions.pt")
    line = "evaluate retrieval --model model --data val_captions.pt --image-keys val_img_keys.tsv"
    torch.save({image: [(image, 0), (563, 0)] for image in range(500, 516)}, "top.pt")
    recalls = oscar(f"{line} --candidates top.pt")
    assert list(recalls.items())[1:] == [("image_to_text_R@5", 1), ("image_to_text_R@10", 1)]


def test_the_reward_is_pycocoevalcaps_cider():
    cider = pytest.importorskip("pycocoevalcap.cider.cider").Cider()
    references = [[caption(i), f"the {colour(i)} thing is a {colour(i)} thing"] for i in range(6)]
    captions = [
        "a red cube.",
        "the green thing is a cube",
        "",
        "a a a a a a",
        "red ball thing",
        "a green ball",
    ]
    reward = CiderD.of(references)
    found = [reward([text], wanted)[0] for text, wanted in zip(captions, references, strict=True)]
    ended = (
        {i: [f"{x.rstrip('.')} <eos>" for x in texts] for i, texts in enumerate(lists)}
        for lists in (references, zip(captions, strict=True))
    )
    assert found == pytest.approx(cider.compute_score(*ended)[1].tolist())


@pytest.mark.skipif(not shutil.which("java"), reason="needs Java")
def test_a_line_break_in_a_caption_does_not_shift_the_others():
    references = {"1": ["A red\u2028cube\ron a mat."], "2": ["a ball"], "3": ["a star"]}
    scores = caption_scores({"1": "a red cube on a mat", "2": "", "3": "A star!"}, references, ["rouge"])
    assert scores == {"ROUGE-L": pytest.approx(2 / 3)}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            f"{VQA} --features val_img_frcnn_feats.pt",
            "question 1: image '100' is not in val_img_frcnn_feats.pt",
        ),
        (f"{VQA} --set img_feature_dim=20", "six position values"),
        (f"{VQA} --set hidden_size=wide", "hidden_size"),
        (f"{VQA} --dropout 2", "dropout"),
        (f"{VQA} --set num_hidden_layers=1000000000", "num_hidden_layers must be a whole number from 1 to"),
        (f"{VQA} --set num_hidden_layers=1000 hidden_size=32768", "lower config.hidden_size"),
        (f"{VQA} --max-img-seq-length 1000000000", "from 0 to 4,096"),
        (f"{VQA} --max-img-seq-length 4096 --batch-size 1000000", "lower --batch-size"),
        (f"finetune caption {FRESH} --train train.yaml --num-beams 99999", "from 1 to 1,024"),
        (f"pretrain {FRESH} --train train_corpus.yaml --textb-sample-mode 2", "needs two questions"),
        (f"{VQA} --max-seq-length 600", "the model has 512 positions"),
        (f"{VQA} --answers val_caption.json", "as in ans2label.pkl"),
        (VQA.replace("--from-scratch", ""), "holds no model.safetensors"),
        (f"finetune vqa {FRESH} --train train.yaml", "train.yaml: expected a JSON list"),
        (f"finetune vqa {FRESH} --train nlvr2_val.json", "holds no questions with answers"),
        (f"finetune caption {FRESH} --train train_corpus.yaml", "names no feature file"),
        (f"finetune caption {FRESH} --train train.yaml --max-seq-length 30", "leave room for the tags"),
        (f"finetune retrieval {FRESH} --train val_captions.pt --labels train.label.tsv", "'500' is not in"),
        (f"pretrain {FRESH} --train train.yaml", "'corpus' is missing"),
    ],
)
def test_a_mistake_is_one_line_before_any_step(oscar, line, message):
    assert message in oscar(line, fails=True)
    assert not Path("model").exists()


def test_a_model_of_another_task_is_refused(oscar):
    oscar(VQA)
    assert "trained for vqa, not for retrieval" in oscar(
        "evaluate retrieval --model model --data x.pt", fails=True
    )


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_decoding_runs_in_the_precision_asked_for(oscar, precision):
    def confidences(option):
        oscar(f"predict caption --model model --data val.yaml --out out.tsv --device cpu {option}")
        return [json.loads(row[1])[0]["conf"] for row in TsvFile("out.tsv")]

    lengths = "--max-seq-length 9 --max-seq-a-length 7 --max-gen-length 4 --max-img-seq-length 3"
    oscar(f"finetune caption --model start --from-scratch --train train.yaml --out model --steps 1 {lengths}")
    exact, narrow = confidences(""), confidences(f"--precision {precision}")
    assert narrow != exact
    assert narrow == pytest.approx(exact, rel=0.05)
