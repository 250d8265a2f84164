"""Where the engine's threads must wait for each other, and which buffers share memory.

Barriers follow from what instructions read. Memory is then used again only where those barriers already keep
its earlier users apart from the new one, so sharing never costs a wait.
"""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple


class Reach(IntEnum):
    """Whose rows a thread touches. As a wait, for whom: `Wait` in csrc/cpu/engine/program.h."""

    OWN = 0
    CREW = 1
    TEAM = 2


class Access(NamedTuple):
    reach: Reach
    barriers: tuple[int, int, int]  # how many of at least each reach came before it


@dataclass(eq=False)
class Slot:
    """A matrix of the work buffer."""

    space: int
    first_phase: int
    last_phase: int = 0
    words: int = 0
    last_use: int = -1  # the last instruction that reads what it holds
    writes: set[Access] = field(default_factory=set)
    accesses: set[Access] = field(default_factory=set)


@dataclass(eq=False)
class Buffer:
    space: int
    width: int
    words: int  # in a row
    whole: "Buffer | None" = None  # of which it is some columns
    column: int = 0
    placed: Slot | None = None
    last_use: int = -1

    @property
    def slot(self) -> Slot:
        slot = (self.whole or self).placed
        assert slot is not None, "a buffer is read before it is written"
        return slot


@dataclass
class Instruction:
    kind: str
    fields: dict[str, object]
    space: int
    reads: list[tuple[Buffer, Reach]]
    writes: list[Buffer]
    reach: Reach  # of its writes
    may_overwrite: list[Buffer]  # of those that it reads
    wait: Reach = Reach.OWN


class Schedule:
    """Gives each instruction its `wait`, and each buffer its `slot` and `column`."""

    def __init__(self, instructions: list[Instruction]) -> None:
        self.slots: list[Slot] = []
        self._barriers = (0, 0, 0)
        for index, instruction in enumerate(instructions):
            for buffer in (*instruction.writes, *(read for read, _ in instruction.reads)):
                buffer.last_use = (buffer.whole or buffer).last_use = index
        for index, instruction in enumerate(instructions):
            # Threads form new crews for the rows of another space, and attention may write to a cache.
            regroups = not index or instruction.space != instructions[index - 1].space
            self._wait(instruction, Reach.TEAM if regroups or instruction.reach == Reach.TEAM else Reach.OWN)
            spent = [buffer for buffer in instruction.may_overwrite if buffer.last_use == index]
            for buffer in instruction.writes:
                self._place(buffer.whole or buffer, instruction.reach, index, spent)
            for buffer, reach in instruction.reads:
                self._touch(buffer, reach)
            for buffer in instruction.writes:
                self._touch(buffer, instruction.reach).writes.add(Access(instruction.reach, self._barriers))

    def _wait(self, instruction: Instruction, least: Reach) -> None:
        needs = (self._needs(buffer.slot.writes, reach) for buffer, reach in instruction.reads)
        instruction.wait = wait = max([least, *needs])
        _, crew, team = self._barriers
        self._barriers = 0, crew + (wait >= Reach.CREW), team + (wait == Reach.TEAM)

    def _needs(self, earlier: set[Access], reach: Reach) -> Reach:
        """The barrier that must still come between those accesses and one of this reach."""
        pairs = ((max(access.reach, reach), access.barriers) for access in earlier)
        return max((both for both, then in pairs if then[both] == self._barriers[both]), default=Reach.OWN)

    def _place(self, buffer: Buffer, reach: Reach, index: int, spent: list[Buffer]) -> None:
        if buffer.placed is not None:  # an earlier part has placed its whole
            return
        old = next((old for old in spent if not self._needs(old.slot.accesses, reach)), None)
        if old is None:
            slot = self._free_slot(buffer, reach, index)
        else:
            slot, buffer.column = old.slot, old.column
            spent[:] = [other for other in spent if other is not old]
        buffer.placed = slot
        slot.words = max(slot.words, buffer.column + buffer.words)
        slot.last_use = max(slot.last_use, buffer.last_use)

    def _free_slot(self, buffer: Buffer, reach: Reach, index: int) -> Slot:
        """One of about the buffer's width, since narrow rows that lie far apart are slow to read."""
        free = [
            slot
            for slot in self.slots
            if slot.space == buffer.space and slot.last_use < index and not self._needs(slot.accesses, reach)
            if buffer.words < 2 * slot.words and slot.words < 2 * buffer.words
        ]
        if not free:
            self.slots.append(Slot(buffer.space, self._barriers[Reach.TEAM]))
        return min(free, key=lambda slot: abs(slot.words - buffer.words), default=self.slots[-1])

    def _touch(self, buffer: Buffer, reach: Reach) -> Slot:
        slot, phase = buffer.slot, self._barriers[Reach.TEAM]
        if slot.last_phase != phase:  # the whole team has met since
            slot.last_phase, slot.writes, slot.accesses = phase, set(), set()
        slot.accesses.add(Access(reach, self._barriers))
        return slot
