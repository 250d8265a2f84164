"""The `vitfast` command. Each module has `add_command`, and imports its models only when it runs."""

import os
import sys
import warnings
from collections.abc import Sequence

from vitfast import __version__
from vitfast._extras import MissingExtraError
from vitfast.cli import (
    _baselines,
    _bench,
    _classify,
    _explain,
    _extract,
    _info,
    _oscar,
    _photos,
    _search,
    _selftest,
    _vinvl,
    _vit_bert,
)
from vitfast.cli._config import Parser
from vitfast.cli._memory import advice, ran_out

__all__ = ["main"]

_COMMANDS = (
    _classify,
    _baselines,
    _vit_bert,
    _oscar,
    _search,
    _photos,
    _extract,
    _vinvl,
    _info,
    _selftest,
    _bench,
    _explain,
)


def _parser() -> Parser:
    parser = Parser(prog="vitfast", description="Fast vision and vision-language encoders.")
    parser.add_argument("--version", action="version", version=f"vitfast {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.add_command(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status.

    Args:
        argv: the words after `vitfast`; by default, those of this process.
    """
    args, layout = _parser().parse_args(argv), warnings.formatwarning
    warnings.formatwarning = lambda message, *_, **__: f"vitfast: warning: {message}\n"  # type: ignore[assignment]
    try:
        status = args.run(args) or 0
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # the reader has had enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
        return 141
    except Exception as error:
        mistake = isinstance(error, (OSError, ValueError, MissingExtraError))  # as the library reports one
        if not mistake and not ran_out(error):
            raise
        print("vitfast:", *(advice(args) if ran_out(error) else str(error)).split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        warnings.formatwarning = layout
