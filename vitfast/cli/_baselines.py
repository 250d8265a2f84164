"""`vitfast vit` and `vitfast bert`: one encoder for one kind of input."""

from functools import partial

from vitfast.cli._labelling import Family, add_data, add_labelling, add_model, option, run
from vitfast.cli._options import Subcommands
from vitfast.cli._training import add_training_options
from vitfast.io import SHARE

VIT = Family("vitfast.vit", "a picture encoder", pictures=True, text=False)
BERT = Family("vitfast.bert", "a text encoder", pictures=False, text=True)


def add_command(commands: Subcommands) -> None:
    vit, bert = (
        commands.add_parser(name, help=summary).add_subparsers(
            title="commands", metavar="COMMAND", required=True
        )
        for name, summary in (
            ("vit", "train a ViT or another picture encoder"),
            ("bert", "train a BERT or another text encoder"),
        )
    )
    pretrain = vit.add_parser("pretrain", help="learn to predict masked patches")
    pretrain.set_defaults(run=partial(run, VIT, "pretrain"))
    add_model(pretrain, VIT)
    add_data(pretrain, VIT, "a folder of pictures, at any depth")
    option(pretrain, "--mask-rate", "the share of patches to predict", 0.5, type=SHARE, metavar="X")
    add_training_options(pretrain, epochs=10, lr=2e-4)
    for parser in (pretrain, add_labelling(vit, VIT)["finetune"]):
        option(parser, "--from-scratch", "take only the config of --model", action="store_true")
    add_labelling(bert, BERT)
