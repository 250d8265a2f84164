"""Merging a corpus, training on it and scoring the result."""

import base64
import contextlib
import json
import random
from collections import Counter

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torchvision.models.resnet import Bottleneck, ResNet

from examples.shapes import DETECTOR, draw_scenes
from tests.support.detectors import NARROW, random_detector
from vitfast.cli import _vinvl, main
from vitfast.io import write_tsv
from vitfast.training import Run, Settings
from vitfast.training._loop import _Loop
from vitfast.vinvl import AttrRCNN, BoxList, LabelMap, RegionExtractor, _start, load_config
from vitfast.vinvl._coco import Aliases, open_annotated, read_annotations
from vitfast.vinvl._corpus import Augmented, Corpus, _jittered, class_aware_repeats
from vitfast.vinvl._evaluation import Evaluation, Found
from vitfast.vinvl._inputs import prepare
from vitfast.vinvl._training import Detection


def vinvl(*arguments):
    return main(["vinvl", *map(str, arguments)])


def annotate(path, *pictures):
    """A COCO file about the `photos` fixture. Each picture is a list of names, or of (name, extra fields)."""
    pictures = [[(one, {}) if isinstance(one, str) else one for one in picture] for picture in pictures]
    names = sorted({name for picture in pictures for name, _ in picture})
    sizes = [
        {"width": 60, "height": 40} if i % 3 else {"width": 30, "height": 50} for i in range(len(pictures))
    ]
    tree = {
        "categories": [{"id": 10 + index, "name": name} for index, name in enumerate(names)],
        "attributes": [{"id": 5, "name": "Red"}],
        "images": [{"id": i, "file_name": f"photo_{i:03}.png", **size} for i, size in enumerate(sizes)],
        "annotations": [
            {"image_id": index, "category_id": 10 + names.index(name), "bbox": [2, 3, 20, 30], **extra}
            for index, picture in enumerate(pictures)
            for name, extra in picture
        ],
    }
    path.write_text(json.dumps(tree))
    return path


@pytest.mark.parametrize(
    "aliases",
    ["bicycle,bike,cycle\nsofa,couch\n", '\ufeffAliases\r\n\r\n"Bicycle"; Bike ;cycle\r\nSOFA\tcouch\t\r\n'],
)
def test_merge(aliases, photos, tmp_path):
    red, both = {"attributes": [5]}, {"attributes": ["red", "odd"]}
    ignored = [("dog", {"iscrowd": 1}), ("dog", {"bbox": [70, 0, 5, 5]})]
    base = annotate(
        tmp_path / "a.json", [("bike", red), "dog"], [("bike", both), "cycle", "dog"], ["yak", *ignored]
    )
    plain = annotate(tmp_path / "b.json", ["Bicycle", "Couch"])
    sampled = annotate(tmp_path / "c.json", ["sofa"], ["Dog"] * 3, ["Dog"] * 2)
    (tmp_path / "aliases.txt").write_bytes(aliases.encode())
    sources = ["--base", base, photos, 8, "--add", plain, photos, 3, "--add-sampled", sampled, photos, 2]
    options = ["--aliases", tmp_path / "aliases.txt", "--min-instances", 2, "--sample-to", 5]
    assert vinvl("merge", *sources, *options, "--out", tmp_path / "corpus") == 0
    corpus = Corpus(tmp_path / "corpus")
    assert corpus.label_map == LabelMap({1: "bike", 2: "dog", 3: "Couch"}, {1: "Red"})
    examples = Counter(tuple(corpus[index]["labels"]) for index in range(len(corpus)))
    assert examples == {(1, 2): 8, (1, 1, 2): 8, (1, 3): 3, (3,): 10, (2, 2, 2): 2, (2, 2): 2}
    assert (corpus[8]["boxes"][0], corpus[8]["attributes"]) == ([2, 3, 21, 32], [[1], [], []])


@given(
    st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=4), min_size=1, max_size=30), st.integers(0, 60)
)
def test_class_aware_sampling_reaches_the_floor_and_repeats_nothing_needlessly(labels, least):
    repeats, before, after = class_aware_repeats(labels, least), Counter(), Counter()
    for own, times in zip(labels, repeats, strict=True):
        before.update(own), after.update(own * times)
    assert min(after.values()) >= least
    assert (repeats - 1).sum() <= sum(max(least - count, 0) for count in before.values())
    assert all(
        times == 1 for own, times in zip(labels, repeats, strict=True) if min(map(before.get, own)) >= least
    )


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("annotations", {"bbox": [1, 2, 3]}, r"annotations\[0\]: bbox must be"),
        ("annotations", {"category_id": 99}, "none of the categories has id 99"),
        ("annotations", {"image_id": 99}, "none of the images has id 99"),
        ("images", {"file_name": "gone.png"}, r"images\[0\]: there is no picture"),
        ("images", {"width": 1e30}, "width must be a whole number from 1 to"),
        ("images", {"id": 1}, "id 1 comes twice"),
    ],
)
def test_a_bad_annotation_is_named(part, change, message, photos, tmp_path):
    tree = json.loads((path := annotate(tmp_path / "a.json", ["dog"], ["dog"])).read_text())
    tree[part][0].update(change)
    path.write_text(json.dumps(tree))
    with pytest.raises(ValueError, match=message):
        read_annotations(path, photos)


def test_a_data_set_of_the_original_gives_the_same_examples(photos, tmp_path):
    coco = annotate(tmp_path / "a.json", [("Big_Dog", {"attributes": ["Red"]})], ["cat", "big dog"])
    files = [photos / f"photo_{i:03}.png" for i in range(2)]
    write_tsv(tmp_path / "img.tsv", [(x.stem, base64.b64encode(x.read_bytes()).decode()) for x in files])
    box = {"rect": [2, 3, 21, 32]}
    labels = (
        [box | {"class": "Big_Dog", "attributes": ["Red"]}],
        [box | {"class": x} for x in ("cat", "big dog")],
    )
    write_tsv(
        tmp_path / "label.tsv", [(x.stem, json.dumps(own)) for x, own in zip(files, labels, strict=True)]
    )
    (dataset := tmp_path / "set.yaml").write_text("img: img.tsv\nlabel: label.tsv\n")
    examples = []
    for source in (coco, dataset):
        with (
            pytest.warns(UserWarning, match="called 'big dog'")
            if source == coco
            else contextlib.nullcontext()
        ):
            assert (
                vinvl("merge", "--base", source, photos, 1, "--min-instances", 1, "--out", tmp_path / "c")
                == 0
            )
        data = Augmented(Corpus(tmp_path / "c"), load_config(None, {"INPUT.MIN_SIZE_TRAIN": 40}))
        assert data.corpus.label_map == LabelMap({1: "Big_Dog", 2: "cat"}, {1: "Red"})
        random.seed(0)
        examples.append([(x.pixels, x.target.bbox, x.target.extra_fields) for x in (data[0], data[1])])
    torch.testing.assert_close(*examples, atol=0, rtol=0)


def test_pictures_open_as_they_were_annotated(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (60, 40)).save(path := tmp_path / "turned.jpg", exif=exif)
    assert [open_annotated(path, size).size for size in [(60, 40), (400, 600)]] == [(60, 40), (40, 60)]
    with pytest.raises(ValueError, match="annotations say 90 x 20"):
        open_annotated(path, (90, 20))


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    for split, count in [("train", 200), ("test", 20)]:
        draw_scenes(folder / split, count, seed=count)
    (folder / "tiny.json").write_text(json.dumps(DETECTOR))
    assert (
        vinvl("merge", "--base", folder / "train.json", folder / "train", 1, "--out", folder / "corpus") == 0
    )
    return folder


def train(scenes, out, *options):
    common = ["--data", scenes / "corpus", "--out", out, "--warmup", 10, "--batch-size", 4]
    start = [] if "--detector" in options else ["--backbone", "none", "--settings", scenes / "tiny.json"]
    return vinvl("train", *common, *start, *options)


def test_boxes_follow_the_scaling_and_the_flip(scenes):
    data = Augmented(Corpus(scenes / "corpus"), load_config(None, {"INPUT.MIN_SIZE_TRAIN": (64, 96)}))
    data.cfg.INPUT.VERTICAL_FLIP_PROB_TRAIN = 0.5
    random.seed(0)
    seen = set()
    for _ in range(48):
        pixels, target, _ = data[0]
        seen.add((target.size, *target.bbox[0, :2].tolist()))
        ys, xs = (pixels.amax(0) - pixels.amin(0) > 100).nonzero().T
        extent = torch.stack([xs.min(), ys.min(), xs.max(), ys.max()]).float()
        expected = torch.cat([target.bbox[:, :2].amin(0), target.bbox[:, 2:].amax(0)])
        torch.testing.assert_close(extent, expected, atol=1.6, rtol=0)
    assert len(seen) == 8


@pytest.mark.slow
def test_a_detector_learns_shapes_and_then_colours(scenes, tmp_path, capsys):
    test, first, second = (scenes / "test.json", scenes / "test"), tmp_path / "first", tmp_path / "second"
    adamw = ("--optimizer", "adamw", "--lr", 3e-3)
    assert train(scenes, first, *adamw, "--steps", 200, "--val", *test) == 0
    metrics = json.loads((first / "metrics.json").read_text())
    assert metrics["mAP50"] > 0.5
    capsys.readouterr()
    assert vinvl("evaluate", *test, "--detector", first) == 0
    assert json.loads(capsys.readouterr().out) == pytest.approx(metrics, abs=1e-3)
    assert train(scenes, second, *adamw, "--steps", 200, "--detector", first, "--attributes") == 0
    assert AttrRCNN.from_pretrained(second).cfg.MODEL.ROI_ATTRIBUTE_HEAD.LOSS_WEIGHT == 1.25
    capsys.readouterr()
    assert vinvl("evaluate", *test, "--detector", second) == 0
    scores = json.loads(capsys.readouterr().out)
    assert "attribute_mAP" not in metrics
    assert scores["attribute_mAP"] > 0.7  # about 0.35 by chance
    assert scores["localisation_mAP50"] > 0.6


def test_a_resumed_run_equals_an_unbroken_one(scenes, tmp_path, monkeypatch, capsys):
    options, step = ("--steps", 4, "--save-every", 2, "--device", "cpu"), Detection.step

    def interrupted(task, batches, run):
        if run.step == 3:
            raise KeyboardInterrupt
        return step(task, batches, run)

    assert train(scenes, tmp_path / "whole", *options) == 0
    with monkeypatch.context() as patch:
        patch.setattr(Detection, "step", interrupted)
        assert train(scenes, tmp_path / "broken", *options) == 130
    assert train(scenes, tmp_path / "broken", *options, "--resume", "--set", "MODEL.RPN.NMS_THRESH=0.1") == 1
    vinvl("merge", "--base", scenes / "train.json", scenes / "train", 1, "--out", other := tmp_path / "other")
    names = LabelMap.read(other / "labelmap.json")
    names._replace(classes=names.classes | {1: "renamed"}).write(other / "labelmap.json")
    assert train(scenes, tmp_path / "broken", *options, "--resume", "--data", other) == 1
    assert "--data has changed" in capsys.readouterr().err
    assert train(scenes, tmp_path / "broken", *options, "--resume") == 0
    weights = [load_file(tmp_path / name / "model.safetensors") for name in ("whole", "broken")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


@pytest.fixture
def started(scenes, tmp_path, monkeypatch):
    """Gives the loop that a command would run, and each group's rate at a step."""

    def start(*options):
        loops = []
        monkeypatch.setattr(_vinvl, "train", lambda task, settings: loops.append(_Loop(task, Run(settings))))
        assert vinvl("train", "--data", scenes / "corpus", "--out", tmp_path / "out", *options) == 0
        (loop,) = loops
        loop.task.batches(loop.run)

        def rates(step):
            loop.run.step = step
            return pytest.approx([rate * loop.task.schedule(loop.run) for rate in loop.rates])

        return loop, rates

    return start


def test_the_defaults_are_the_authors_recipe(started, detector):
    narrow = [f"{key}={x}" for key, x in NARROW.items() if "RESNETS" in key or "BODY" in key]
    loop, rates = started("--backbone", "none", "--set", *narrow)
    scales = loop.task.model.cfg.INPUT
    assert (scales.MIN_SIZE_TRAIN, scales.MAX_SIZE_TRAIN) == ((448, 512, 576, 640, 704, 768, 800), 1333)
    assert [group["weight_decay"] for group in loop.optimizer.param_groups] == [5e-5, 0]
    for step, rate in [(0, 0.005 / 3), (2000, 0.01 / 3), (4000, 0.005), (1_200_000, 0.0005)]:
        assert rates(step) == [rate, 2 * rate]
    assert started("--detector", detector)[1](4000) == [0.002, 0.004]


SOLVER = {
    **{
        "BASE_LR": 0.1,
        "BIAS_LR_FACTOR": 3,
        "MOMENTUM": 0.5,
        "WEIGHT_DECAY": "2e-05",
        "WEIGHT_DECAY_BIAS": 0.25,
    },
    **{"MAX_ITER": 9, "STEPS": "(4, 6.0)", "GAMMA": 0.5, "IMS_PER_BATCH": 2, "GRAD_CLIP": False},
    **{"WARMUP_ITERS": 2, "WARMUP_FACTOR": 0.2, "WARMUP_METHOD": "constant", "USE_LARC": False, "MIN_LR": 1},
}


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_yaml_is_followed_and_flags_win_over_it(started, tmp_path):
    (path := tmp_path / "a.yaml").write_text(json.dumps(DETECTOR | {"SOLVER": SOLVER}))
    loop, rates = started("--backbone", "none", "--settings", path)
    assert (loop.run.steps, loop.run.settings.batch_size, loop.run.settings.clip) == (9, 2, 0)
    assert [(x["weight_decay"], x["momentum"]) for x in loop.optimizer.param_groups] == [
        (2e-5, 0.5),
        (0.25, 0.5),
    ]
    for step, rate in [(1, 0.02), (3, 0.1), (4, 0.05), (6, 0.025)]:
        assert rates(step) == [rate, 3 * rate]
    _, rates = started("--backbone", "none", "--settings", path, "--lr", 1, "--set", "SOLVER.GAMMA=0.1")
    assert rates(4) == [0.1, 0.3]


def test_a_run_saves_the_settings_that_it_used_and_names_the_others(scenes, tmp_path):
    unread = {"OUTPUT_DIR": "x", "SOLVER": SOLVER | {"USE_LARC": True, "STEPS": 1}}
    tree = DETECTOR | unread | {"MODEL": DETECTOR["MODEL"] | {"WEIGHT": "x.pth", "ATTRIBUTE_ON": True}}
    (path := tmp_path / "a.yaml").write_text(json.dumps(tree))
    options = "--settings", path, "--steps", 2, "--warmup", 0, "--lr", 1e-3, "--set", "TEST.IMS_PER_BATCH=2"
    options += ("SOLVER.BASE_LR=1",)
    with pytest.warns(UserWarning) as caught:  # noqa: PT030
        assert train(scenes, tmp_path / "out", *options) == 0
    for text in (
        "SOLVER.USE_LARC",
        "SOLVER.BASE_LR",
        "TEST.IMS_PER_BATCH",
        "MODEL.WEIGHT",
        "ATTRIBUTE_ON is False, not True",
    ):
        assert any(text in str(warning.message) for warning in caught)
    saved = json.loads((tmp_path / "out/config.json").read_text())
    assert (
        saved["SOLVER"].items() >= {"BASE_LR": 1e-3, "MAX_ITER": 2, "IMS_PER_BATCH": 4, "GAMMA": 0.5}.items()
    )
    assert not {"OUTPUT_DIR", "WEIGHT", "USE_LARC"} & {*saved, *saved["MODEL"], *saved["SOLVER"]}
    assert EventAccumulator(str(tmp_path / "out/logs")).Reload().Images("samples/boxes/0")[0].step == 2
    assert (
        vinvl("merge", "--base", scenes / "train.json", scenes / "train", 1, "--out", tmp_path / "out") == 1
    )


@pytest.mark.parametrize(
    "setting", ["BASE_LR=fast", "MAX_ITER=0", "STEPS=(1, -2)", "WARMUP_METHOD=cosine", "MOMENTUM=None"]
)
def test_a_bad_solver_is_named(scenes, tmp_path, capsys, setting):
    assert train(scenes, tmp_path, "--set", f"SOLVER.{setting}") == 1
    assert f"SOLVER.{setting.partition('=')[0]} must be" in capsys.readouterr().err


@pytest.mark.parametrize("key", ["BRIGHTNESS", "CONTRAST", "SATURATION", "HUE"])
def test_colours_change_as_in_torchvision(key, photos, monkeypatch):
    monkeypatch.setattr(random, "uniform", lambda low, high: low)
    with Image.open(photos / "photo_001.png") as picture:
        adjust = getattr(torchvision.transforms.functional, f"adjust_{key.lower()}")
        assert (
            _jittered(picture, {key: 0.2}).tobytes()
            == adjust(picture, -0.2 if key == "HUE" else 0.8).tobytes()
        )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_training_scoring_and_extraction_on_a_gpu(scenes, tmp_path, capsys, dtype):
    test, device = (scenes / "test.json", scenes / "test"), ("--device", "cuda", "--dtype", dtype)
    assert train(scenes, out := tmp_path / "detector", "--steps", 3, "--attributes", *device) == 0
    capsys.readouterr()
    assert vinvl("evaluate", *test, "--detector", out, *device) == 0
    assert all(0 <= score <= 1 for score in json.loads(capsys.readouterr().out).values())
    assert main(["extract", *map(str, (test[1], "--detector", out, "--out", tmp_path, *device))]) == 0
    assert json.loads((tmp_path / "test.extract.json").read_text())["rows"] == 20


def test_scores_count_only_known_classes_and_forgive_crowds(photos, tmp_path):
    crowd = ("thing 1", {"iscrowd": 1, "bbox": [30, 0, 30, 40]})
    path = annotate(tmp_path / "a.json", ["Thing_1", "unicorn"], ["thing 2", crowd])
    evaluation = Evaluation(random_detector(), path, photos, Aliases())
    assert evaluation.unknown == ["unicorn"]

    def scores(*pictures):
        found = [
            BoxList([one[0] for one in picture], (60, 50), "xywh").convert("xyxy") for picture in pictures
        ]
        for boxes, picture in zip(found, pictures, strict=True):
            boxes.add_field("labels", torch.tensor([one[1] for one in picture]))
            boxes.add_field("scores", torch.tensor([one[2] for one in picture]))
        return evaluation.score([Found(*evaluation._records(*pair), None) for pair in enumerate(found)])

    box, in_crowd = [2, 3, 20, 30], [35, 5, 9, 9]
    found = scores([(box, 1, 0.5)], [(in_crowd, 1, 0.9)])
    assert (found["mAP"], found["localisation_recall"]) == pytest.approx((1 / 2, 1 / 3))
    found = scores([(box, 5, 0.9), (box, 6, 0.8)], [(box, 5, 0.7)])  # wrong names, and one box under two
    assert (found["mAP"], found["localisation_mAP"]) == pytest.approx((0, 2 / 3), abs=0.01)
    assert set(scores([], []).values()) == {0}


def test_attributes_are_scored_on_the_true_boxes_that_have_any(photos, tmp_path):
    model = random_detector({"MODEL.ROI_ATTRIBUTE_HEAD.POSTPROCESS_ATTRIBUTES_THRESHOLD": 0})
    boxes = [[x, y, x + 14, y + 14] for x in (0, 7, 14) for y in (0, 15, 30)]
    everything = {"MODEL.ROI_ATTRIBUTE_HEAD": {"MAX_NUM_ATTR_PER_IMG": 0, "MAX_NUM_ATTR_PER_OBJ": 20}}
    described = RegionExtractor(model, overrides=everything)(photos / "photo_000.png", boxes).attributes
    ranked = sorted(range(9), key=lambda index: -described[index]["trait 19"])
    names = [["Trait_19"], ["odd"], [], ["trait 19"], *[["odd"]] * 5]  # so it is first and third
    objects = [
        ("yak", {"bbox": [*boxes[i][:2], 15, 15], "attributes": x})
        for i, x in zip(ranked, names, strict=True)
    ]
    evaluation = Evaluation(model, annotate(tmp_path / "a.json", objects, []), photos, Aliases())
    scores = evaluation(model, Run(Settings(device="cpu")))
    assert scores["attribute_mAP"] == pytest.approx((1 + 2 / 3) / 2)
    assert (evaluation.unknown_attributes, "mAP" in scores) == (["odd"], False)


def test_absurd_sizes_are_refused_at_once(scenes, tmp_path, capsys):
    wide = [f"MODEL.RESNETS.{name}=4096" for name in ("NUM_GROUPS", "WIDTH_PER_GROUP")]
    assert train(scenes, tmp_path, "--set", *wide) == 1
    assert train(scenes, tmp_path, "--batch-size", 10**6, "--set", "INPUT.MIN_SIZE_TRAIN=900") == 1
    assert vinvl("merge", "--base", scenes / "train.json", scenes / "train", 10**30, "--out", tmp_path) == 1
    advice = "lower the widths", "lower --batch-size", "from 1 to 1,000,000"
    assert all(x in line for x, line in zip(advice, capsys.readouterr().err.splitlines(), strict=True))


@torch.no_grad()
def test_an_imagenet_classifier_computes_the_same_as_a_backbone(photos, tmp_path):
    classifier = ResNet(Bottleneck, [3, 4, 6, 3], groups=2, width_per_group=4).eval()
    for norm in (module for module in classifier.modules() if isinstance(module, torch.nn.BatchNorm2d)):
        norm.running_var.uniform_(0.5, 2), norm.running_mean.normal_(0, 0.1)
        norm.running_var[0], norm.weight[0] = 0, 1e-3  # a dead channel, which needs the epsilon
    torch.save(classifier.state_dict(), path := tmp_path / "resnext.pth")
    model = _start.from_imagenet(str(path), load_config(), {}, LabelMap({1: "dog"}, {}))
    with Image.open(photos / "photo_001.png") as picture:
        found = model.backbone(prepare(model.cfg, picture, picture.size)[None])
        x = torchvision.transforms.functional.to_tensor(picture)
    x = torchvision.transforms.functional.normalize(x, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    expected = torch.nn.Sequential(*list(classifier.children())[:8])(x[None])
    found = model.roi_heads.box.feature_extractor.head(found)
    torch.testing.assert_close(found, expected, atol=1e-4 * expected.max().item(), rtol=0)


def test_fine_tuning_carries_classes_over_by_name(detector):
    before, names = AttrRCNN.from_pretrained(detector), LabelMap({1: "new", 2: "thing 5"}, {1: "trait 9"})
    old, new = before.state_dict(), _start.from_detector(str(detector), {}, names).state_dict()
    for key, now, then in [
        ("roi_heads.box.predictor.cls_score.weight", [0, 2], [0, 5]),
        ("roi_heads.box.predictor.bbox_pred.weight", range(8, 12), range(20, 24)),
        ("attribute.predictor.attr_score.weight", [1], [9]),
        ("rpn.head.bbox_pred.weight", range(36), range(36)),
    ]:
        assert torch.equal(new[key][list(now)], old[key][list(then)])
    with pytest.raises(ValueError, match="change the network"):
        _start.from_detector(str(detector), {"MODEL.RESNETS.WIDTH_PER_GROUP": 4}, names)
