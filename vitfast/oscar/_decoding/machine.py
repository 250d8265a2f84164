"""From an image's detections to the state machine of constrained beam search."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from vitfast.oscar._tokenizer import BertTokenizer

MAX_CONSTRAINTS, MAX_PIECES = 3, 4
_MAIN_STATES = 2**MAX_CONSTRAINTS

# Open Images classes that captions seldom name, and names that captions spell otherwise, as nocaps has them.
_BODY_PARTS = "arm beard body ear eye face foot hair hand head leg mouth nose"
_TOO_GENERAL = (
    "__background__, auto part, bathroom accessory, bicycle wheel, boy, building, clothing, door handle, "
    "fashion accessory, footwear, girl, hiking equipment, land vehicle, mammal, man, person, personal care, "
    "plant, plumbing fixture, seat belt, skull, sports equipment, tire, tree, vehicle registration plate, "
    "wheel, woman"
)
_SKIPPED = frozenset([*_TOO_GENERAL.split(", "), *(f"human {part}" for part in _BODY_PARTS.split())])
_RENAMED = {
    "band-aid": "bandaid",
    "kitchen & dining room table": "table",
    "luggage and bags": "luggage",
    "power plugs and sockets": "power plugs",
    "salt and pepper shakers": "salt and pepper",
    "wood-burning stove": "wood burning stove",
}


def choose_constraints(detections: Iterable[tuple[str, float]]) -> list[str]:
    """The distinct names among the three most confident (name, confidence) pairs that a caption may need."""
    usable = [
        (name.lower(), score) for name, score in detections if score > 0 and name.lower() not in _SKIPPED
    ]
    best = sorted(usable, key=lambda detection: -detection[1])[:MAX_CONSTRAINTS]
    return list(dict.fromkeys(_RENAMED.get(name, name) for name, _ in best))


class MachineBuilder:
    """States 0 to 7 are the sets of constraints met, as bits. Further states lie inside a phrase.

    Args:
        pieces: a word's WordPiece tokens, where they are not the tokenizer's.
        forms: the tokens that count as a piece, such as its plural.
    """

    def __init__(
        self,
        tokenizer: BertTokenizer,
        vocab_size: int,
        pieces: Mapping[str, list[str]] | None = None,
        forms: Mapping[str, list[str]] | None = None,
    ) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._pieces, self._forms = pieces or {}, forms or {}

    def __call__(self, constraints: Sequence[Sequence[str]]) -> dict[str, Tensor]:
        """`fsm` and `num_constraints` for `generate`, from each image's phrases."""
        images = [[phrase for phrase in map(self._spell, phrases) if phrase] for phrases in constraints]
        if any(len(phrases) > MAX_CONSTRAINTS for phrases in images):
            raise ValueError(f"a caption takes at most {MAX_CONSTRAINTS} constraints")
        inner = max(sum(len(phrase) - 1 for phrase in phrases) for phrases in images)
        states = _MAIN_STATES + inner * _MAIN_STATES // 2
        fsm = torch.zeros(len(images), states, states, self._vocab_size, dtype=torch.uint8)
        for table, phrases in zip(fsm, images, strict=True):
            _connect(table, phrases)
        return {"fsm": fsm, "num_constraints": torch.tensor([len(phrases) for phrases in images])}

    def _spell(self, phrase: str) -> list[list[int]]:
        """For each piece of the phrase, the ids that stand for it."""
        tokenizer = self._tokenizer
        pieces = [
            piece for word in phrase.split() for piece in self._pieces.get(word, tokenizer.tokenize(word))
        ]
        return [tokenizer.convert_tokens_to_ids(self._forms.get(p, [p])) for p in pieces[:MAX_PIECES]]


def _connect(table: Tensor, phrases: list[list[list[int]]]) -> None:
    table[range(_MAIN_STATES), range(_MAIN_STATES)] = 1
    spare = iter(range(_MAIN_STATES, len(table)))
    for bit, phrase in enumerate(phrases):
        for home in (state for state in range(_MAIN_STATES) if not state >> bit & 1):
            path = [home, *(next(spare) for _ in phrase[1:]), home | 1 << bit]
            for source, target, ids in zip(path, path[1:], phrase, strict=False):
                # Any other token leads home. That includes an earlier phrase's first piece, which so keeps
                # two successors, as in the original.
                table[source, home] = 1
                table[source, home, ids] = 0
                table[source, target, ids] = 1
