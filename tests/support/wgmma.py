"""Looks in sm_90 machine code for two faults that ptxas has had with its asynchronous matrix product.

A product is in flight from its HGMMA until a wait covers its group. Until then nothing may write its
registers. And the uniform registers that describe its operands must have been written on every path to it.
"""

import re
from typing import NamedTuple

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ )?([^;]*);")
_PRODUCT = re.compile(
    r"HGMMA\.64x(?P<columns>\d+)x\S+ R(?P<sum>\d+), (R(?P<left>\d+), )?gdesc\[UR(?P<desc>\d+)"
)
_WAIT = re.compile(r"WARPGROUP\.DEPBAR\.LE gsb0, (0x\w+)")
_FIRST_REGISTER = re.compile(r"(?:U?P\w, )?(U?R)(\d+)\b")
_ONLY_READS = re.compile(r"ST|LDGSTS|RED\b|ATOM|BAR|BRA|WARPSYNC|R2P|PLOP|U?[IFHD]SETP")
_OLDEST_GROUP = 8  # no wait lets more groups than this stay in flight


class Held(NamedTuple):
    register: str
    is_operand: bool
    commits: int  # since its product was issued


def faults(listing):
    code = {int(at, 16): (bool(guard), text.strip()) for at, guard, text in _INSTRUCTION.findall(listing)}
    before, pending, found = {0: (frozenset(), frozenset())}, [0], set()
    while pending:
        address = pending.pop()
        held, written, fault = _step(code[address][1], *before[address])
        if fault:
            found.add(f"{address:#x}: {fault}")
        for following in _successors(address, *code[address]) & code.keys():
            old_held, old_written = before.get(following, (held, written))
            if before.get(following) != (merged := (old_held | held, old_written & written)):
                before[following] = merged
                pending.append(following)
    return sorted(found)


def _step(text, held, written):
    if wait := _WAIT.match(text):
        return frozenset(each for each in held if each.commits <= int(wait[1], 16)), written, None
    if not (product := _PRODUCT.match(text)):
        targets = _targets(text)
        fault = "writes a register in flight" if any(each.register in targets for each in held) else None
        return held, written | {name for name in targets if name.startswith("U")}, fault

    sums = _span("R", product["sum"], int(product["columns"]) // 2)
    left = _span("R", product["left"], 4) if product["left"] else set()
    descriptors = _span("UR", int(product["desc"]) + 2, 2) if left else _span("UR", product["desc"], 4)
    fault = None if descriptors <= written else "reads a descriptor that was never written"
    if any(each.is_operand and each.register in sums for each in held):
        fault = "writes a register in flight"
    held |= {Held(name, name in left, 0) for name in sums | left}
    if "gsb0" in text:
        held = frozenset(each._replace(commits=min(each.commits + 1, _OLDEST_GROUP)) for each in held)
    return held, written, fault


def _targets(text):
    opcode, _, operands = text.partition(" ")
    if _ONLY_READS.match(opcode) or not (first := _FIRST_REGISTER.match(operands)):
        return set()
    widths = {r"\.128|^LDSM.*\.4": 4, r"\.64|WIDE|^LDSM.*\.2|^CS2R$": 2, "": 1}
    return _span(*first.groups(), next(width for form, width in widths.items() if re.search(form, opcode)))


def _span(bank, first, count):
    return {f"{bank}{int(first) + offset}" for offset in range(count)}


def _successors(address, is_guarded, text):
    jumps = {int(target, 16) for target in re.findall(r"^(?:BRA|CALL).*(0x[0-9a-f]+)", text)}
    return jumps | ({address + 16} if is_guarded or not re.match(r"EXIT|RET|BRA 0x", text) else set())
