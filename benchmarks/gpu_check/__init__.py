"""`make gpu-check`: all that only a GPU can show, in one offline visit. docs/gpu.md is its manual."""

import json
import os
from pathlib import Path
from typing import Any


def read_json(path: Path) -> Any:
    return json.loads(path.read_text()) if path.exists() else {}


def write_json(path: Path, contents: Any) -> None:
    """Whole or not at all: any writer here may be killed, and is read while it runs."""
    unfinished = path.with_name(f"{path.name}.tmp")
    unfinished.write_text(json.dumps(contents, indent=1) + "\n")
    os.replace(unfinished, path)
