"""`vitfast selftest`: every kernel against its reference, on this machine's devices."""

import argparse
import time

from vitfast.cli._options import Subcommands
from vitfast.ops import run_checks


def add_command(commands: Subcommands) -> None:
    commands.add_parser("selftest", help="check every kernel against its reference").set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    start, checks, failures = time.monotonic(), 0, 0
    for place, op, count, problems in run_checks():
        print(f"{'FAILED' if problems else 'ok':<8}{op:<20}{place:<20}{count} cases", flush=True)
        for problem in problems:
            print(f"{'':<8}{problem}")
        checks, failures = checks + count, failures + len(problems)
    print(f"{checks - failures} of {checks} cases passed in {time.monotonic() - start:.0f} s")
    return int(failures > 0)
