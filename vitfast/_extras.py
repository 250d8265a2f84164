"""Dependencies that only some users install."""

import importlib
from types import ModuleType


class MissingExtraError(ImportError):
    """The command line prints it as one line."""


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{error}. Install the {extra} extra, from a clone with: pip install '.[{extra}]', "
            f"or from the repository's URL with: pip install 'vitfast[{extra}] @ git+URL'"
        ) from error
