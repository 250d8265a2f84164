"""`vitfast classify`: the top labels of pictures."""

import argparse
import io
import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from PIL import Image
from tqdm import tqdm

from vitfast.cli._options import (
    Subcommands,
    add_device_options,
    add_precision_option,
    add_white_option,
    positive,
    precision_from,
    printable,
)
from vitfast.io import BATCH, find_images, open_image, staged_folder

if TYPE_CHECKING:
    from vitfast.vit import Classifier


class Result(TypedDict, total=False):
    """One picture's, as `--json` prints it."""

    image: str
    labels: list[dict[str, Any]]
    drawing: str
    error: str


def add_command(commands: Subcommands) -> None:
    parser = commands.add_parser("classify", help="label pictures with a published classifier")
    parser.add_argument("images", nargs="+", metavar="IMAGE", help="a picture, or a folder of them")
    parser.add_argument(
        "--model",
        default="google/vit-base-patch16-224",
        help="a folder or Hugging Face name (default: %(default)s)",
    )
    parser.add_argument("--top", type=positive, default=5, help="labels per picture (default: %(default)s)")
    parser.add_argument("--batch-size", type=BATCH, default=8, help="(default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print one JSON list, with an object per picture")
    parser.add_argument(
        "--draw", type=Path, metavar="DIR", help="save each picture there, lit by its attention rollout"
    )
    add_white_option(parser)
    add_device_options(parser)
    add_precision_option(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    paths = find_images(args.images)
    from vitfast.vit import Classifier

    classifier = Classifier(args.model, args.device, args.dtype, precision_from(args))
    if args.draw and not classifier.can_draw:
        raise ValueError(
            f"--draw needs a vit model, but {args.model} is a {classifier.model.config.model_type}"
        )
    results: list[Result] = []
    size = args.batch_size
    with tqdm(total=len(paths), unit="picture", disable=len(paths) <= size, leave=False) as progress:
        for start in range(0, len(paths), size):
            results += (batch := _classify(classifier, paths[start : start + size], args))
            for result in batch:
                _show(result, args.json)
            progress.update(len(batch))
    if args.json:
        print(json.dumps(results, indent=2))
    return int(any("error" in result for result in results))


def _classify(classifier: "Classifier", paths: list[Path], args: argparse.Namespace) -> list[Result]:
    results, readable, prepared = [Result(image=str(path)) for path in paths], [], []
    for result in results:
        try:
            prepared.append(classifier.prepare(open_image(result["image"], args.white)))
            readable.append(result)
        except ValueError as error:
            result["error"] = str(error)
    for result, labels in zip(readable, classifier.top(prepared, args.top), strict=True):
        result["labels"] = labels
        if args.draw:
            drawing = classifier.draw(open_image(result["image"], args.white))
            result["drawing"] = str(_save(drawing, Path(result["image"]).stem, args.draw))
    return results


def _save(drawing: Image.Image, stem: str, folder: Path) -> Path:
    """Under the first name that is free, or that holds this very drawing."""
    drawing.save(encoded := io.BytesIO(), "PNG")
    path, number = folder / f"{stem}.rollout.png", 1
    while os.path.lexists(path):
        if path.is_file() and path.read_bytes() == encoded.getvalue():
            return path
        path = folder / f"{stem}.rollout{(number := number + 1)}.png"
    with staged_folder(folder, replace=False) as stage:
        (stage / path.name).write_bytes(encoded.getvalue())
    return path


def _show(result: Result, as_json: bool) -> None:
    if "error" in result:
        tqdm.write(f"vitfast: {printable(result['error'])}", file=sys.stderr)
    elif not as_json:
        lines = [f"  {entry['score']:6.1%}  {printable(entry['label'])}" for entry in result["labels"]]
        drawn = [f"  drawn in {printable(result['drawing'])}"] if "drawing" in result else []
        tqdm.write("\n".join([printable(result["image"]), *lines, *drawn]))
