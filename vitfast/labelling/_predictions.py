"""The table that `predict` writes: a row for each input, with GLUE's two columns first."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from vitfast.io import write_csv
from vitfast.labelling._examples import Prediction
from vitfast.labelling._pictures import Pictures
from vitfast.labelling._sentences import Sentences


def write_predictions(
    path: Path, found: Sequence[Prediction], classes: Sequence[str], data: Pictures | Sentences, source: str
) -> None:
    """`source` is the table or the folder that `data` came from."""

    def rows() -> Iterator[list[object]]:
        shares = [f"p({name})" for name in classes] if len(found[0].probabilities) else []
        yield ["index", "prediction", *["file"] * isinstance(data, Pictures), *shares]
        for index, (answer, probabilities) in enumerate(found):
            row: list[object] = [index, classes[int(answer)] if classes[1:] else answer]
            if isinstance(data, Pictures):
                row.append(os.path.relpath(data.files[index], source))
            elif (key := data.rows[index].key) is not None:
                row[0] = key
            yield [*row, *probabilities]

    write_csv(path, rows(), "," if path.suffix.lower() == ".csv" else "\t")
