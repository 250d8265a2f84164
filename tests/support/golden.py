"""Values computed by the original implementations. They are not part of the repository."""

import os
from pathlib import Path

import pytest


def golden(name):
    """A file or folder of the reference values. Skips the test where they are absent."""
    path = Path(os.environ.get("VITFAST_GOLDEN", "../shared/golden"), name)
    if not path.exists():
        pytest.skip(f"no reference values at {path}: set VITFAST_GOLDEN")
    return path
