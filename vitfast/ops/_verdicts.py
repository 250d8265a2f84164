"""What the checks of _proof.py found, remembered on disk for one model of card and one set of versions."""

import contextlib
import functools
import hashlib
import json
import os
from importlib import metadata
from pathlib import Path

import torch

_PACKAGE = Path(__file__).parents[1]


class Card:
    """A pass holds for good. A fault is shown by `vitfast info`, but each process tries the kernel again."""

    def __init__(self, name: str) -> None:
        triton = "".join(f", Triton {found.version}" for found in metadata.distributions(name="triton"))
        self.description = f"{name} (torch {torch.__version__}{triton})"
        kernels = sorted([*_PACKAGE.glob("ops/*/*.py"), *_PACKAGE.glob("_C*")])
        build = [(file.stat().st_size, file.stat().st_mtime_ns) for file in kernels]
        digest = hashlib.sha256(f"{self.description}{build}".encode()).hexdigest()[:16]
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self.path = Path(cache, "vitfast", f"checks-{digest}.jsonl")
        self.verdicts: dict[str, tuple[str, str]] = {}  # by variant: its op, and its fault if it has one
        with contextlib.suppress(OSError, ValueError):  # what cannot be read is checked again
            for variant, op, fault in map(json.loads, self.path.read_text().splitlines()):
                self.verdicts[variant] = op, fault
        self.tried = {variant for variant, (_, fault) in self.verdicts.items() if not fault}

    def __str__(self) -> str:
        return self.description

    def has_tried(self, variant: str) -> bool:
        return variant in self.tried

    def fault_of(self, variant: str) -> str:
        return self.verdicts[variant][1]

    def note(self, op: str, variant: str, fault: str) -> None:
        self.verdicts[variant] = op, fault
        self.tried.add(variant)
        with contextlib.suppress(OSError):  # a home that is read-only costs a check in each process
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a") as file:
                file.write(json.dumps([variant, op, fault]) + "\n")

    def summary(self, op: str) -> str:
        faults = [fault for owner, fault in self.verdicts.values() if owner == op]
        failed = [fault for fault in faults if fault]
        passed = f"variants that passed their check here: {len(faults) - len(failed)}"
        return passed + (f"; replaced by the reference: {len(failed)} ({failed[-1]})" if failed else "")


_card = functools.cache(Card)


def on_card(device: torch.device) -> Card:
    return _card(torch.cuda.get_device_name(device) if device.type == "cuda" else "Triton's interpreter")
