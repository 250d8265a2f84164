"""fine-tuning.json: how each head of a model was trained, so that later commands need not be told again."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from vitfast.io import SHARE, TOKENS, WHITE, read_json, write_json

_FILE, _VERSION = "fine-tuning.json", 2  # version 1 is the same, without `white` and `mask_rate`


@dataclass
class HeadRecord:
    """A head that reads pictures has no `max_length`."""

    columns: list[str] = field(default_factory=list)
    max_length: int | None = None
    spellings: dict[str, str] = field(default_factory=dict)  # where the table's differ from the model's
    mask_rate: float | None = None
    white: float | None = None

    def is_valid(self) -> bool:
        numbers = (self.max_length, TOKENS), (self.mask_rate, SHARE), (self.white, WHITE)
        return (
            isinstance(self.columns, list)
            and isinstance(self.spellings, dict)
            and len(self.columns) in (0, 2, 3)
            and all(isinstance(name, str) for name in (*self.columns, *self.spellings.values()))
            and all(number is None or number in allowed for number, allowed in numbers)
        )


Record = dict[str, HeadRecord]  # by head, the latest last


def read_record(model: str) -> Record:
    if not (path := Path(model, _FILE)).exists():
        return {}
    match read_json(path):
        case {"version": 1 | 2, "heads": dict(heads)}:
            with suppress(TypeError):
                record = {head: HeadRecord(**how) for head, how in heads.items()}
                if all(how.is_valid() for how in record.values()):
                    return record
    raise ValueError(f"{path} is damaged, or from a later vitfast: delete it, and give its options by hand")


def write_record(folder: Path, record: Record) -> None:
    heads = {head: {name: x for name, x in asdict(how).items() if x} for head, how in record.items()}
    write_json(folder / _FILE, {"version": _VERSION, "heads": heads})
