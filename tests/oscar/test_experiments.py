"""The paper's ablations and submissions, and mistakes that would otherwise give a plausible wrong number."""

import itertools
import json
import random
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.oscar_files import (
    COLOURS,
    SHAPES,
    SPLITS,
    WIDTH,
    caption,
    colour,
    detections,
    encoded,
    regions,
    shape,
    write_json,
)
from vitfast import oscar as library
from vitfast.cli import main
from vitfast.io import TsvFile, write_tsv
from vitfast.oscar._data.corpus import open_corpus
from vitfast.oscar._tasks import commands
from vitfast.training import Run, Settings

FRESH = "--model start --from-scratch --out model --steps 2 --batch-size 4"
WORDS, DECODER = "bert.embeddings.word_embeddings.weight", "cls.predictions.decoder.weight"


def read(name):
    return json.loads(Path(name).read_text())


def write_images(name, images):
    """As `vitfast extract` does. `images` gives each key's picture."""
    records = ({"num_boxes": len(regions(i)), "features": encoded(regions(i))} for i in images.values())
    write_tsv(f"{name}.feature.tsv", zip(images, map(json.dumps, records), strict=True))
    write_tsv(f"{name}.label.tsv", [(key, json.dumps(detections("thing"))) for key in images])
    base = Path(name).name
    Path(f"{name}.yaml").write_text(f"feature: {base}.feature.tsv\nlabel: {base}.label.tsv\n")


@pytest.fixture
def started(oscar, monkeypatch):
    """Gives the task and the settings that a command would train with."""

    def start(line):
        runs = []
        with monkeypatch.context() as patch:
            patch.setattr(commands, "train", lambda *run: runs.append(run))
            oscar(line)
        return runs[0]

    return start


@pytest.fixture
def corpus(files):
    """In a caption the text is a colour, and in a question the answer is a shape."""
    images = {f"my_set/qa_{i}": i for i in range(16)}
    write_images("own/test", images)
    Path("c.csv").write_text("Image;Caption\n" + "".join(f"{k};{colour(i)}\n" for k, i in images.items()))
    asked = [{"q": "what", "img_id": k, "an": ["a", shape(i)], "s": [0.3, 1]} for k, i in images.items()]
    write_json(Path("q.json"), [*asked, {"q": "no answer", "img_id": "my_set/qa_0"}])
    line = "oscar corpus --features own --captions c.csv --questions q.json --out own/corpus.yaml"
    assert main(line.split()) == 0
    return shutil.move("own", "moved") + "/corpus.yaml"


def test_a_corpus_of_ones_own_captions_and_questions(corpus):
    rows = open_corpus(Path(corpus))
    found = [(rows[i].text, rows.names(rows[i])) for i in range(len(rows))]
    assert found == [(colour(i), ["thing"]) for i in range(16)] + [("what", [shape(i)]) for i in range(16)]
    assert torch.equal(rows.image(rows[21], []).features, regions(5))
    assert rows.questions.tolist() == list(range(16, 32))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--out new/c.yaml", "give --captions, --questions or both"),
        ("--captions train_caption.json --out new/c.yaml", "image '100' is not in"),
        ("--captions val_caption.json --out val.yaml", "new or holds a corpus"),
        ("--questions val2014_qla_mrcnn.json --out new/c.yaml", "give --answers"),
    ],
)
def test_a_corpus_is_whole_or_absent(oscar, flags, message):
    assert message in oscar(f"corpus --features val.feature.tsv {flags}", fails=True)
    assert not list(Path().glob("new/*"))


@pytest.mark.parametrize(
    ("flags", "shares", "wrong_tags"),
    [
        ("", [0.5, 0.25, 0.25], {"thing", *SHAPES}),
        ("--texta-false-prob 0 --textb-sample-mode 0", [0.5, 0.5], {"thing", "what", *SHAPES, *COLOURS}),
        ("--texta-false-prob 0 --textb-sample-mode 2", [0.5, 0.5], {*SHAPES}),
    ],
)
def test_the_ablation_of_the_contrastive_loss(started, corpus, monkeypatch, flags, shares, wrong_tags):
    task, _ = started(f"pretrain {FRESH} --train {corpus} {flags}")
    assert task.model.config.num_contrast_classes == len(shares)
    monkeypatch.setattr(task.data.inputs, "masked_pair", lambda text, image: {"tags": image.names[0]})
    random.seed(0)
    examples = [task.data[i % 32] for i in range(600)]
    counts = Counter(int(x["next_sentence_label"]) for x in examples)
    assert [counts[label] / 600 for label in sorted(counts)] == pytest.approx(shares, abs=0.06)
    assert {x["tags"] for x in examples if x["next_sentence_label"] == 1} == wrong_tags


def test_a_second_corpus_is_weighted(started, corpus):
    extra = f"--extra-dataset-file {corpus} --extra-loss-weight 0.2 --extra-textb-sample-mode 2"
    task, settings = started(f"pretrain {FRESH} --train val_corpus.yaml {extra} --dropout 0 --device cpu")
    assert [x.setup.layout.textb_sample_mode for x in (task.data, task.extra)] == [1, 2]
    first, second = batch = next(task.batches(run := Run(settings)))
    assert not torch.equal(first["img_feats"], second["img_feats"])
    expected = 0.8 * task.model(**first)[0] + 0.2 * task.model(**second)[0]
    torch.testing.assert_close(sum(task.step([batch], run).values()), expected)


def test_only_cocos_names_are_kept_on_request(started):
    Path("start/vocab.txt").write_text(Path("start/vocab.txt").read_text().replace("star", "dog"))
    tags = ["zebra;red ball;dog;red zebra", "red zebra thing dog", None]
    write_json(
        Path("q.json"), [{"q": "", "o": o, "an": i, "img_id": 100} for i, o in zip("aba", tags, strict=True)]
    )
    write_tsv("tags.tsv", [(100, json.dumps(detections("thing", "Zebra", "red dog", "dog")))])
    write_json(Path("answers.json"), ["a", "b"])
    task, _ = started(
        f"finetune gqa {FRESH} --train q.json --labels tags.tsv --answers answers.json --coco-tags"
    )
    texts = [task.predictor.tokenizer.decode(task.data[i]["input_ids"], True) for i in range(3)]
    assert texts == ["zebra dog"] * 3


def test_predictions_have_the_ids_that_the_servers_take(oscar):
    def ids(line):
        oscar(f"predict {line} --model model --num-beams 1 --no-constrained --out out.json")
        return [row["image_id"] for row in read("out.json")]

    oscar(f"finetune nocaps {FRESH} --train train.yaml --max-gen-length 3")
    write_images("open", {"0013ea20": 1, "00144": 2})
    listed = [{"open_images_id": "00144", "id": 0}, {"open_images_id": "0013ea20", "id": 9}]
    write_json(Path("info.json"), {"images": listed})
    assert ids("nocaps --data open.yaml --image-info info.json") == [9, 0]
    with pytest.warns(UserWarning, match="give --image-info"):
        ids("nocaps --data open.yaml")
    line = "predict nocaps --model model --data val.yaml --image-info info.json --out out.json"
    assert "open_images_id is '500'" in oscar(line, fails=True)
    write_images("twins", {"7": 1, "007": 2})
    assert ids("caption --data twins.yaml") == ["7", "007"]
    write_images("apart", {"7": 1, "008": 2})
    assert ids("caption --data apart.yaml") == [7, 8]


@pytest.mark.parametrize(("task", "last_rate"), [("nocaps", 1), ("caption", 0.1)])
def test_self_critical_nocaps_keeps_its_rate(oscar, started, task, last_rate):
    oscar(f"finetune caption {FRESH} --train val.yaml")
    training, settings = started(f"finetune {task} --scst --model model --train val.yaml --out x --steps 10")
    (run := Run(settings)).step = 9
    assert training.schedule(run) == last_rate


def test_one_key_for_two_pictures_is_refused_and_each_split_may_have_its_own(oscar, started):
    for name, first in (("seen", 0), ("new", 4)):
        write_images(name, {str(key): first + key for key in range(4)})
    write_json(Path("q.json"), [{"q": "what", "an": colour(key), "img_id": key} for key in range(4)])
    line = f"finetune gqa {FRESH} --train q.json --valid q.json --features seen.feature.tsv"
    message = oscar(f"{line} new.feature.tsv", fails=True)
    assert "'0' stands for one picture in seen.feature.tsv, and for another in new.feature.tsv" in message
    task, _ = started(
        f"{line} {shutil.copy('seen.feature.tsv', 'same.tsv')} --valid-features new.feature.tsv"
    )
    splits = task.data, task.held_out[0].split
    assert [split[0]["img_feats"][0].tolist() for split in splits] == [regions(i)[0].tolist() for i in (0, 4)]


def test_a_flag_that_would_do_nothing_is_named(started):
    line = f"finetune caption {FRESH} --train val.yaml"
    with pytest.warns(UserWarning, match="no field hidden_dropout_prb; the nearest is hidden_dropout_prob"):
        started(f"{line} --set hidden_dropout_prb=0")
    with pytest.warns(UserWarning, match="--samples does nothing without --scst"):
        started(f"{line} --samples 3")
    with pytest.warns(UserWarning, match="--set label_smoothing does nothing in this task"):
        started(f"finetune nlvr2 {FRESH} --train nlvr2_val.json --set label_smoothing=0.1")


@pytest.mark.parametrize(("step", "share"), [(2, 1), (3, 0.5)])
def test_the_worst_tokens_of_a_whole_step_are_dropped_after_so_many_steps(started, step, share):
    fields = "drop_worst_after=3 drop_worst_ratio=0.5"
    task, _ = started(f"finetune caption {FRESH} --train val.yaml --dropout 0 --set {fields}")
    (run := Run(Settings(batch_size=16, accumulate=4, device="cpu"))).step = step
    batches = list(itertools.islice(task.batches(run), 4))
    terms = torch.cat([task.losses(batch)["loss"] for batch in batches]).sort().values
    for _ in range(2):  # calls do not count
        torch.testing.assert_close(task.step(batches, run)["loss"], terms[: int(share * len(terms))].mean())


def test_a_head_is_kept_for_the_same_answers_in_another_order(oscar, started):
    line = "finetune gqa --train q.json --steps 1 --set classifier=mlp"
    write_json(
        Path("q.json"), [{"q": "what", "an": colour(i), "img_id": i, "o": ""} for i in range(100, 104)]
    )
    for name, answers in (("first.json", COLOURS), ("second.json", COLOURS[1:] + COLOURS[:1])):
        write_json(Path(name), answers)
    oscar(f"{line} --model start --from-scratch --answers first.json --out model")
    task, _ = started(f"{line} --model model --answers second.json --out other")
    before = load_file("model/model.safetensors")["classifier.2.weight"]
    assert torch.equal(task.model.classifier[2].weight, before.roll(-1, 0))
    assert "other answers" in oscar(
        "evaluate gqa --model model --data q.json --answers second.json", fails=True
    )
    write_json(Path("second.json"), {"blue": 2, "green": 1, "pink": 3, "red": 0})
    assert "ids do not rise" in oscar(f"{line} --model model --answers second.json --out other", fails=True)


@pytest.mark.parametrize(
    ("train", "use"),
    [
        ("finetune gqa --train gqa_bal_qla_val.json", "predict gqa --data gqa_bal_qla_val.json --out out"),
        ("finetune nlvr2 --train nlvr2_val.json", "evaluate nlvr2 --data nlvr2_val.json"),
        ("pretrain --train val_corpus.yaml", "evaluate pretrain --data val_corpus.yaml"),
        *(
            (
                "finetune caption --train val.yaml --max-gen-length 5",
                f"predict caption --data val.yaml --out out {x}",
            )
            for x in ("", "--num-beams 1", "--constrained")
        ),
    ],
)
def test_logits_that_are_not_finite_are_no_answer(oscar, train, use):
    oscar(f"{train} {FRESH}")
    weights = load_file("model/model.safetensors")
    weights["bert.encoder.layer.1.output.dense.weight"][0, 0] = torch.nan
    save_file({name: x.clone() for name, x in weights.items()}, "model/model.safetensors")
    assert "not finite" in oscar(f"{use} --model model", fails=True)
    assert not Path("out").exists()


def test_a_prediction_replaces_no_input_and_goes_through_a_link(oscar):
    oscar(f"finetune nlvr2 {FRESH} --train nlvr2_val.json")
    line = "predict nlvr2 --model model --data nlvr2_val.json --out"
    for name in ("nlvr2_val.json", "nlvr2_img_frcnn_feats.pt", "model/config.json"):
        assert "is an input" in oscar(f"{line} {name}", fails=True)
    Path("link").symlink_to("real.csv")
    oscar(f"{line} link")
    assert len(Path("real.csv").read_text().splitlines()) == len(read("nlvr2_val.json"))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("tags", "room"), [("", 22), ("red", 20), ("red " * 30, 11)])
def test_questions_that_are_cut_are_counted(oscar, tags, room):
    image = SPLITS["val"][0]
    asked = [
        {"q": "a " * count, "img_id": image, "o": tags, "an": [COLOURS[0]]} for count in (room, room + 1)
    ]
    write_json(Path("q.json"), asked)
    features = "--features val_img_frcnn_feats.pt"
    oscar(f"finetune vqa {FRESH} --train q.json {features} --max-seq-length 24")
    with pytest.warns(UserWarning, match="1 of 2 texts are cut to fit a --max-seq-length of 24"):
        oscar(f"predict vqa --model model --data q.json {features} --out out.json")


def test_a_yaml_is_not_read_with_the_files_of_the_working_directory(oscar):
    oscar(f"finetune caption {FRESH} --train val.yaml")
    write_images("other/val", {"x": 1})
    error = oscar("predict caption --model model --data other/val.yaml --out out.json", fails=True)
    assert f"may be {Path('val.feature.tsv').absolute()} or other/val.feature.tsv" in error


def test_sample_captions_go_to_tensorboard(oscar):
    oscar(f"finetune caption {FRESH} --train val.yaml --max-gen-length 4")
    oscar("predict caption --model model --data val.yaml --num-beams 1 --out out.json")
    (event,) = EventAccumulator("model/logs").Reload().Tensors("samples/captions/text_summary")
    expected = [f"    {row['image_id']}: {row['caption']}" for row in read("out.json")[:8]]
    assert event.tensor_proto.string_val[0].decode().splitlines() == expected


def test_fine_tuning_leaves_a_decoder_of_its_own_untied(oscar):
    config = library.BertConfig.from_pretrained("start", img_feature_dim=WIDTH)
    (before := library.BertForImageCaptioning(config)).save_pretrained("start")
    oscar("finetune caption --model start --train val.yaml --out model --steps 1 --lr 0")
    after = load_file("model/model.safetensors")
    assert all(torch.equal(after[key], before.get_parameter(key)) for key in (WORDS, DECODER))
    assert read("model/config.json")["tie_weights"] is False


def test_a_run_does_not_resume_with_other_inputs(oscar):
    oscar(f"finetune caption {FRESH} --train val.yaml")
    line = "finetune caption --model model --train val.yaml --out run --steps 1 --batch-size 2 --resume"
    oscar(line)
    oscar(line.replace("model --train", "run --train"))
    write_json(Path("val_caption.json"), [{"image_id": i, "caption": caption(i + 1)} for i in SPLITS["val"]])
    write_tsv("val.label.tsv", [(key, "[]") for key, _ in TsvFile("val.label.tsv")])
    library.BertForImageCaptioning(library.BertConfig.from_pretrained("model")).save_pretrained("model")
    message = oscar(line, fails=True)
    assert all(
        f"{x} has changed" in message for x in ("--model", "training data", "features or their labels")
    )


def test_half_an_emoji_is_read_and_a_formula_stays_text(oscar):
    sentence = {"q": "red \ud83d", "img_id": {"left": 100, "right": 101}, "label": 1}
    write_json(Path("s.json"), [sentence | {"identifier": name} for name in ("=1+1", "a\ud83d", -3)])
    oscar(f"finetune nlvr2 {FRESH} --train s.json")
    oscar("predict nlvr2 --model model --data s.json --out out.csv")
    assert [line.split(",")[0] for line in Path("out.csv").read_text().splitlines()] == [
        "'=1+1",
        "a\ufffd",
        "-3",
    ]


def test_a_yaml_of_nested_aliases_is_refused(oscar):
    levels = (f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 10)}]" for n in range(10))
    Path("bomb.yaml").write_text("\n".join(["a0: &a0 x", *levels, "feature: *a10"]))
    assert "bomb.yaml: more than" in oscar(f"finetune caption {FRESH} --train bomb.yaml", fails=True)
