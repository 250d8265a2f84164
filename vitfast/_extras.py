"""Dependencies that only some users install."""

import importlib
from typing import Any


class MissingExtraError(ImportError):
    """The command line prints it as one line."""


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(f"{error}. Install it with: pip install 'vitfast[{extra}]'") from error
