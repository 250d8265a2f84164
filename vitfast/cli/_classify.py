"""`vitfast classify`: the top labels of pictures."""

import argparse
import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from tqdm import tqdm

from vitfast.cli._options import (
    add_device_options,
    add_precision_option,
    add_white_option,
    positive,
    precision_from,
    printable,
)
from vitfast.io import BATCH, find_images, open_image, staged_folder


def add_command(commands: Any) -> None:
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
    stems: Counter[str] = Counter()
    results: list[dict[str, Any]] = []
    with tqdm(
        total=len(paths), unit="picture", disable=len(paths) <= args.batch_size, leave=False
    ) as progress:
        for start in range(0, len(paths), args.batch_size):
            batch: list[dict[str, Any]] = [
                {"image": str(path)} for path in paths[start : start + args.batch_size]
            ]
            readable = []
            for result in batch:
                try:
                    readable.append((result, classifier.prepare(open_image(result["image"], args.white))))
                except ValueError as error:
                    result["error"] = str(error)
            for (result, _), labels in zip(
                readable, classifier.top([x for _, x in readable], args.top), strict=True
            ):
                result["labels"] = labels
                if args.draw:
                    result["drawing"] = _save(
                        classifier.draw(open_image(result["image"], args.white)),
                        Path(result["image"]).stem,
                        args.draw,
                        stems,
                    )
            for result in batch:
                _show(result, args.json)
            results += batch
            progress.update(len(batch))
    if args.json:
        print(json.dumps(results, indent=2))
    return int(any("error" in result for result in results))


def _save(drawing: Any, stem: str, folder: Path, stems: Counter[str]) -> str:
    """Pictures of one name, from different folders, are numbered."""
    stems[stem.casefold()] += 1
    name = f"{stem}.rollout{'' if (count := stems[stem.casefold()]) == 1 else count}.png"
    with staged_folder(folder) as stage:
        drawing.save(stage / name)
    return str(folder / name)


def _show(result: dict[str, Any], as_json: bool) -> None:
    if "error" in result:
        tqdm.write(f"vitfast: {printable(result['error'])}", file=sys.stderr)
    elif not as_json:
        lines = [f"  {entry['score']:6.1%}  {printable(entry['label'])}" for entry in result["labels"]]
        tqdm.write("\n".join([printable(result["image"]), *lines]))
