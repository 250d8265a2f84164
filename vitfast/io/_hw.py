"""scene_graph_benchmark's hw files, which give each picture's size."""

import json
from collections.abc import Sequence

from vitfast.io._limits import Range

_SIDE = Range(1, 10**6)


def picture_size(values: Sequence[str], where: str) -> tuple[int, int]:
    """(width, height), from a row's values: `height width`, or JSON with both, bare or in a list."""
    text = " ".join(values)
    try:
        if text.startswith(("[", "{")):
            record = json.loads(text)
            record = record[0] if isinstance(record, list) else record
            height, width = record["height"], record["width"]
        else:
            height, width = text.split()
        return _SIDE.check("width", int(width)), _SIDE.check("height", int(height))
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{where}: expected a picture's height and width, not {text!r:.80}") from error
