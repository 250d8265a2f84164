"""`vitfast caption`, `ask` and `match`: the detector and a fine-tuned OSCAR+, on the user's own pictures."""

import argparse
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from vitfast.cli._detector_options import add_extractor_options, extractor_options, report
from vitfast.cli._options import Subcommands, positive, printable
from vitfast.io import find_images, open_image

if TYPE_CHECKING:
    from vitfast.vinvl import RegionExtractor, Regions, Scored

_WHERE_FROM = {
    "caption": "michelecafagna26/vinvl-base-image-captioning is a community copy of the released one",
    "vqa": "we know of no copy of the released one that still downloads",
    "retrieval": "we know of no copy of the released one that still downloads",
}


def add_command(commands: Subcommands) -> None:
    caption = commands.add_parser("caption", help="caption pictures")
    caption.add_argument("images", nargs="+", metavar="IMAGE", help="a picture, or a folder of them")
    caption.add_argument("--num-beams", type=positive, default=5, metavar="N", help="(default: %(default)s)")
    caption.add_argument("--constrained", action="store_true", help="name the surest detected objects")
    caption.set_defaults(run=_caption, task="caption")

    ask = commands.add_parser("ask", help="answer questions about a picture")
    ask.add_argument("image", metavar="IMAGE")
    ask.add_argument("questions", nargs="+", metavar="QUESTION", help="each in quotation marks")
    ask.add_argument("--top", type=positive, default=1, help="answers to each (default: %(default)s)")
    ask.add_argument("--answers", metavar="FILE", help="ans2label, for a checkpoint that holds none")
    ask.set_defaults(run=_ask, task="vqa")

    match = commands.add_parser("match", help="score how well texts describe pictures")
    match.add_argument("image", metavar="IMAGE", help="a picture, or a folder of them")
    match.add_argument("texts", nargs="+", metavar="TEXT", help="each in quotation marks")
    match.set_defaults(run=_match, task="retrieval")

    for parser in (caption, ask, match):
        parser.add_argument(
            "--model", metavar="NAME", help="a fine-tuned OSCAR+: a folder or Hugging Face name"
        )
        parser.add_argument("--json", action="store_true", help="print one JSON list")
        add_extractor_options(parser, "as the model's training features")


def _options(args: argparse.Namespace) -> dict[str, Any]:
    if args.model is None:
        from vitfast.vinvl import WHAT_TO_GET

        raise ValueError(
            f"--model is missing. It is the folder or Hugging Face name of an OSCAR+ checkpoint, such as "
            f"`vitfast oscar finetune {args.task}` writes; {_WHERE_FROM[args.task]}."
            + ("" if args.detector else f" --detector is missing too. {WHAT_TO_GET}")
        )
    return {"model": args.model, **extractor_options(args)}


def _caption(args: argparse.Namespace) -> int:
    from vitfast.vinvl import Captioner

    paths, results = find_images(args.images), list[dict[str, object]]()
    captioner = Captioner(**_options(args))
    for path, regions in _readable(captioner.extractor, paths, results):
        caption = captioner(regions, args.num_beams, args.constrained)
        results.append({"image": str(path), "caption": caption.text, "score": caption.score})
        if not args.json:
            tqdm.write(f"{printable(path)}\t{printable(caption.text)}")
    return _conclude(args, results)


def _ask(args: argparse.Namespace) -> None:
    from vitfast.vinvl import Answerer, checked_texts

    checked_texts("QUESTION", args.questions)
    picture = open_image(args.image, args.white)
    answerer = Answerer(**_options(args), answers=args.answers)
    regions, results = answerer.extractor(picture), []
    for question in args.questions:
        answers = answerer(regions, question, args.top)
        results.append({"question": question, "answers": [{"answer": a, "score": p} for a, p in answers]})
        if not args.json:
            print(printable(question), *map(_line, answers), sep="\n")
    if args.json:
        print(json.dumps(results, indent=2))


def _match(args: argparse.Namespace) -> int:
    from vitfast.vinvl import Matcher, checked_texts

    def ranked(scored: "list[Scored]") -> str:
        return "\n".join(map(_line, sorted(scored, key=lambda one: -one.score)))

    checked_texts("TEXT", args.texts)
    if not os.path.isdir(args.image):
        picture = open_image(args.image, args.white)
        scored = Matcher(**_options(args))(picture, args.texts)
        print(json.dumps([one._asdict() for one in scored], indent=2) if args.json else ranked(scored))
        return 0
    paths, results = find_images([args.image]), list[dict[str, object]]()
    matcher = Matcher(**_options(args))
    for path, regions in _readable(matcher.extractor, paths, results):
        scored = matcher(regions, args.texts)
        results += ({"image": str(path), **one._asdict()} for one in scored)
        if not args.json:
            tqdm.write(f"{printable(path)}\n{ranked(scored)}")
    return _conclude(args, results)


def _readable(
    extractor: "RegionExtractor", paths: list[Path], results: list[dict[str, object]]
) -> "Iterator[tuple[Path, Regions]]":
    """The other pictures are reported, and their errors join the `results`."""
    progress = tqdm(paths, unit="picture", disable=len(paths) == 1 or None, leave=False)
    for path, regions in zip(progress, extractor.stream(paths), strict=True):
        if isinstance(regions, ValueError):
            results.append({"image": str(path), "error": str(regions)})
            report(str(regions))
        else:
            yield path, regions


def _conclude(args: argparse.Namespace, results: list[dict[str, object]]) -> int:
    if args.json:
        print(json.dumps(results, indent=2))
    return int(any("error" in result for result in results))


def _line(scored: "Scored") -> str:
    return f"  {scored.score:6.1%}  {printable(scored.text)}"
