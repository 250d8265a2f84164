"""From nothing to captions and answers about new pictures, through vitfast's commands alone.

    python examples/shapes.py [FOLDER]

It draws scenes of coloured shapes, trains a tiny detector on them, extracts region features, trains a tiny
OSCAR+ to caption and then to answer, and tries both on scenes that neither has seen. It needs the `train`
extra and no download, and takes a few minutes on one core.
"""

import contextlib
import io
import json
import random
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageDraw

import vitfast.cli

COLOURS = {"red": (220, 40, 40), "green": (40, 180, 60), "blue": (50, 80, 230), "yellow": (235, 215, 40)}
SHAPES = ("circle", "square", "triangle")
WIDTH, HEIGHT = 96, 64

DETECTOR = {
    "MODEL": {
        "RESNETS": {
            "WIDTH_PER_GROUP": 8,
            "STRIDE_IN_1X1": False,
            "STEM_OUT_CHANNELS": 16,
            "RES2_OUT_CHANNELS": 16,
        },
        "RPN": {
            "ANCHOR_SIZES": [32],
            "ASPECT_RATIOS": [1],
            "STRADDLE_THRESH": -1,
            "FG_IOU_THRESHOLD": 0.5,
            "POST_NMS_TOP_N_TRAIN": 12,
            "POST_NMS_TOP_N_TEST": 8,
        },
        "ROI_HEADS": {
            "BATCH_SIZE_PER_IMAGE": 12,
            "POSITIVE_FRACTION": 0.5,
            "SCORE_THRESH": 0.5,
            "NMS": 0.2,
            "MIN_DETECTIONS_PER_IMG": 2,
        },
        "ROI_BOX_HEAD": {"POOLER_RESOLUTION": 4},
        "ROI_ATTRIBUTE_HEAD": {
            "CLS_EMD_DIM": 8,
            "ATTR_EMD_DIM": 32,
            "POSTPROCESS_ATTRIBUTES_THRESHOLD": 0.05,
        },
    },
    "INPUT": {"MIN_SIZE_TRAIN": [HEIGHT], "MIN_SIZE_TEST": HEIGHT},
}
OSCAR = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}


class Thing(NamedTuple):
    colour: str
    shape: str
    x: int
    y: int
    side: int


def draw_scene(path: Path, rng: random.Random) -> list[Thing]:
    """Two things of different shapes and colours, one in each half of the picture."""
    picture = Image.new("RGB", (WIDTH, HEIGHT), tuple(rng.randint(100, 150) for _ in range(3)))
    pen, things, half = ImageDraw.Draw(picture), [], WIDTH // 2
    for start, colour, shape in zip(
        (0, half), rng.sample(list(COLOURS), 2), rng.sample(SHAPES, 2), strict=True
    ):
        side = rng.randint(24, 40)
        x, y = start + rng.randint(0, half - side), rng.randint(0, HEIGHT - side)
        right, bottom = x + side - 1, y + side - 1
        if shape == "triangle":
            pen.polygon([(x, bottom), (right, bottom), ((x + right) / 2, y)], COLOURS[colour])
        else:
            (pen.ellipse if shape == "circle" else pen.rectangle)((x, y, right, bottom), COLOURS[colour])
        things.append(Thing(colour, shape, x, y, side))
    picture.save(path)
    return things


def draw_scenes(folder: Path, count: int, seed: int) -> list[list[Thing]]:
    """Pictures 0.png, 1.png and so on, and beside their folder the boxes in COCO's format."""
    folder.mkdir(parents=True)
    rng = random.Random(seed)
    scenes = [draw_scene(folder / f"{index}.png", rng) for index in range(count)]
    annotations = {
        "categories": [{"id": index, "name": shape} for index, shape in enumerate(SHAPES)],
        "images": [
            {"id": i, "file_name": f"{i}.png", "width": WIDTH, "height": HEIGHT} for i in range(count)
        ],
        "annotations": [
            {
                "image_id": index,
                "category_id": SHAPES.index(shape),
                "bbox": [x, y, side, side],
                "attributes": [colour],
            }
            for index, scene in enumerate(scenes)
            for colour, shape, x, y, side in scene
        ],
    }
    folder.with_suffix(".json").write_text(json.dumps(annotations))
    return scenes


def caption_of(scene: list[Thing]) -> str:
    left, right = scene
    return f"a {left.colour} {left.shape} left of a {right.colour} {right.shape}"


def questions_about(scene: list[Thing]) -> dict[str, str]:
    questions = {}
    for side, thing in zip(("left", "right"), scene, strict=True):
        questions[f"what colour is the {thing.shape}?"] = thing.colour
        questions[f"what shape is on the {side}?"] = thing.shape
    return questions


def write_texts(scenes: list[list[Thing]]) -> None:
    """Captions and questions in Oscar's formats, and the config and vocabulary that the models start from."""
    captions = [{"image_id": str(index), "caption": caption_of(scene)} for index, scene in enumerate(scenes)]
    questions = [
        {"img_id": index, "q": question, "an": [answer]}
        for index, scene in enumerate(scenes)
        for question, answer in questions_about(scene).items()
    ]
    words = [*COLOURS, *SHAPES, "a", "left", "right", "of", "on", "what", "colour", "shape", "is", "the", "?"]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    Path("untrained").mkdir()
    Path("untrained/vocab.txt").write_text("\n".join(tokens) + "\n")
    Path("untrained/config.json").write_text(json.dumps(OSCAR | {"vocab_size": len(tokens)}))
    Path("captions.json").write_text(json.dumps(captions))
    Path("questions.json").write_text(json.dumps(questions))


def run(command: str) -> None:
    """As `vitfast COMMAND` in a shell, without starting Python each time."""
    print(f"\n$ vitfast {command}", file=sys.stderr)
    if status := vitfast.cli.main(shlex.split(command)):
        sys.exit(status)


def result_of(command: str) -> Any:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        run(f"{command} --json")
    return json.loads(output.getvalue())


def train_detector() -> None:
    Path("tiny.json").write_text(json.dumps(DETECTOR))
    common = "--data corpus --optimizer adamw --lr 2e-3 --warmup 30 --batch-size 8"
    run("vinvl merge --base train.json train 1 --out corpus")
    run(f"vinvl train {common} --backbone none --settings tiny.json --steps 300 --out objects")
    run(f"vinvl train {common} --detector objects --attributes --steps 400 --out detector")
    run("vinvl evaluate new.json new --detector detector")


def train_oscar() -> None:
    run("extract train --detector detector --out features --name train --captions captions.json")
    common = "--max-img-seq-length 4 --batch-size 32 --warmup 100 --dropout 0"
    run(
        f"oscar finetune caption --model untrained --from-scratch --train features/train.yaml {common} "
        "--set attention_probs_dropout_prob=0 initializer_range=0.1 freeze_embedding=false "
        "--max-seq-a-length 10 --max-seq-length 15 --max-gen-length 10 --lr 2e-3 --steps 1500 --out captioner"
    )
    # The captioner has learnt left from right, which questions alone teach slowly.
    run(
        f"oscar finetune gqa --model captioner --train questions.json --features features {common} "
        "--max-seq-length 14 --lr 1e-3 --steps 1000 --out answerer"
    )


def try_on(scenes: list[list[Thing]]) -> bool:
    run("extract new/0.png new/1.png --detector detector --out seen --draw")
    captions = result_of("caption new --detector detector --model captioner")
    captioned = [(row["caption"], caption_of(scenes[int(Path(row["image"]).stem)])) for row in captions]
    answered = []
    for index, scene in enumerate(scenes[:25]):
        truth = questions_about(scene)
        rows = result_of(f"ask new/{index}.png {shlex.join(truth)} --detector detector --model answerer")
        answered += [(row["answers"][0]["answer"], truth[row["question"]]) for row in rows]
    print(f"\nnew/0.png: {captioned[0][0]}")
    for question, (answer, _) in zip(questions_about(scenes[0]), answered, strict=False):
        print(f"  {question} {answer}")
    shares = []
    for name, pairs in {"captions, word for word": captioned, "answers": answered}.items():
        right = sum(found == expected for found, expected in pairs)
        print(f"right {name}: {right} of {len(pairs)}")
        shares.append(right / len(pairs))
    return min(shares) > 0.5


def main() -> int:
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else tempfile.mkdtemp(prefix="vitfast-shapes-"))
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        sys.exit(f"{folder} is not empty")
    with contextlib.chdir(folder):
        write_texts(draw_scenes(Path("train"), 2000, seed=0))
        new = draw_scenes(Path("new"), 100, seed=1)
        train_detector()
        train_oscar()
        mostly_right = try_on(new)
    print(f"The pictures and models are in {folder}")
    return 0 if mostly_right else 1


if __name__ == "__main__":
    sys.exit(main())
