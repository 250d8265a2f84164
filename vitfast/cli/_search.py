"""`vitfast search`: the pictures of a folder that suit a text."""

import argparse
import json
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import ExifTags, Image

from vitfast.cli._detector_options import add_extractor_options, extractor_options, report
from vitfast.cli._options import Subcommands, positive, precision_from, printable, quiet
from vitfast.io import BATCH, open_image, pictures_in, result_file

if TYPE_CHECKING:
    from vitfast.vinvl import Hit, Matcher

_MOST_DRAWN = 1000
_FOR_RANKING_AGAIN = "detector", "shortlist", "label_map", "nms_filter", "set"


def add_command(commands: Subcommands) -> None:
    parser = commands.add_parser(
        "search",
        help="find pictures by text",
        description="Pictures are embedded once. A later run embeds only those that are new or changed.",
    )
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="of pictures, at any depth")
    parser.add_argument("texts", nargs="+", metavar="TEXT", help="each in quotation marks")
    parser.add_argument("--top", type=positive, default=10, metavar="N", help="(default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print one JSON list")
    parser.add_argument("--draw", type=Path, metavar="FILE", help="save a contact sheet, as .jpg or .png")
    text = "a CLIP or SigLIP: a folder or Hugging Face name (default: %(default)s)"
    parser.add_argument("--encoder", default="google/siglip-base-patch16-224", metavar="NAME", help=text)
    text = "where the vectors are kept (default: in ~/.cache/vitfast/photos)"
    parser.add_argument("--index", type=Path, metavar="DIR", help=text)
    parser.add_argument("--batch-size", type=BATCH, help="(default: 64 on a GPU, 8 on a CPU)")
    text = "an OSCAR+ for retrieval, which with --detector ranks the shortlist again"
    parser.add_argument("--model", metavar="NAME", help=text)
    parser.add_argument("--shortlist", type=positive, metavar="N", help="(default: 20, or --top if more)")
    add_extractor_options(parser, "as the model's training features")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from vitfast.vinvl import PhotoIndex, checked_texts, contact_sheet

    checked_texts("TEXT", args.texts)
    if not (args.folder.is_dir() and pictures_in(args.folder)):  # before a download
        raise ValueError(
            f"{args.folder}: {'this folder holds no pictures' if args.folder.is_dir() else 'no such folder'}"
        )
    if args.draw:
        _check_sheet(args)
    with quiet(), result_file(args.draw) if args.draw else nullcontext() as sheet:
        matcher = _matcher(args)
        options = {name: getattr(args, name) for name in ("device", "dtype", "batch_size", "white")}
        index = PhotoIndex(args.folder, args.encoder, args.index, precision=precision_from(args), **options)
        unreadable = index.update(report).unreadable
        # A sheet of an earlier search shows the very words, so it would be found before any photo.
        own = args.draw and args.draw.resolve()
        found = [index.search(text, args.top + bool(own), matcher, args.shortlist) for text in args.texts]
        found = [[hit for hit in hits if hit.image.resolve() != own][: args.top] for hits in found]
        if sheet is not None:
            captions = [[f"{hit.score:.3f}  {hit.image.name}" for hit in hits] for hits in found]
            pictures = (open_image(hit.image, args.white) for hits in found for hit in hits)
            contact_sheet(args.texts, captions, pictures).save(sheet, exif=_mark())
    _print(args, found)
    return int(unreadable > 0)


def _check_sheet(args: argparse.Namespace) -> None:
    if args.draw.is_dir() or Image.registered_extensions().get(args.draw.suffix.lower()) not in (
        "JPEG",
        "PNG",
    ):
        raise ValueError(f"--draw {args.draw}: expected the name of a .jpg or .png file")
    if len(args.texts) * max(args.top, 5) > _MOST_DRAWN:
        raise ValueError(f"--draw shows at most {_MOST_DRAWN:,} pictures: give fewer texts, or lower --top")
    if args.draw.resolve().is_relative_to(args.folder.resolve()) and args.draw.exists():
        with Image.open(args.draw) as earlier:
            if dict(earlier.getexif()) != dict(_mark()):
                raise ValueError(f"--draw {args.draw} would replace one of the pictures: choose another name")


def _mark() -> Image.Exif:
    """By which a sheet is told from a photo."""
    (mark := Image.Exif())[ExifTags.Base.Software] = "vitfast search"
    return mark


def _matcher(args: argparse.Namespace) -> "Matcher | None":
    from vitfast.vinvl import Matcher

    if args.model is not None:
        return Matcher(args.model, **extractor_options(args))
    if given := [name for name in _FOR_RANKING_AGAIN if getattr(args, name) not in (None, [])]:
        raise ValueError(f"--{given[0].replace('_', '-')} is for ranking again, which needs --model")
    return None


def _print(args: argparse.Namespace, found: "list[list[Hit]]") -> None:
    if args.json:
        results = ([{"image": str(image), "score": score} for image, score in hits] for hits in found)
        pairs = zip(args.texts, results, strict=True)
        print(json.dumps([{"text": text, "results": own} for text, own in pairs], indent=2))
        return
    for text, hits in zip(args.texts, found, strict=True):
        print(printable(text), *(f"  {score:6.3f}  {printable(image)}" for image, score in hits), sep="\n")
