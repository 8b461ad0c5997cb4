"""A rule gives the record of any call of a family whose sizes pass its guards. `cpp/rules.h` applies it."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

from torch_native.collector import without_collecting
from torch_native.dispatch.arguments import Args, Kwargs
from torch_native.dispatch.records import Record
from torch_native.dispatch.stand_ins import with_symbols
from torch_native.ir import symbols
from torch_native.ir.symbols import CONSTANT, Trace, register_of
from torch_native.planning.host_tuning import HOST

_STEP = struct.Struct("<HHHxxq")
_PATCH = struct.Struct("<IHH")  # a byte offset into the record's words, the bytes there, and the register that has them
_SIZES = {code: struct.calcsize(f"<{code}") for code in "xiIqQ"}


class Rule(NamedTuple):
    steps: bytes
    patches: bytes


def is_worth_a_rule(size_count: int, decided: int, traced: int, derived: int) -> bool:
    """By how many calls of the family Python has `decided` and `traced`, and how many its rules have served."""
    if size_count > HOST.few_sizes and not decided:
        return False
    return traced < min(HOST.free_rules + derived, HOST.most_rules)


def rule_for(
    record: Record, decide: Callable[[Args, Kwargs], Record | None], args: Args, kwargs: Kwargs, sizes: list[int]
) -> Rule | None:
    """Decides a call again, on symbols for its sizes. None unless that gives the same record."""
    with without_collecting(), symbols.tracing(sizes) as trace:
        try:
            traced = decide(*with_symbols((args, kwargs), iter(cast("list[int]", trace.sizes))))
            if not traced or traced.decision != record.decision:
                return None
            return _rule(trace, traced, record)
        except Exception:  # code that cannot take a symbol may fail in any way, and has just worked on plain numbers
            return None


def _rule(trace: Trace, traced: Record, record: Record) -> Rule | None:
    registers = list(map(register_of, traced.integers))
    for register, own, wanted in zip(registers, traced.integers, record.integers, strict=True):
        if not register and own != wanted:
            return None
    steps, renumbered = _schedule(trace, registers)

    patches = []
    offset = 0
    remaining = iter(registers)
    for code in traced.codes:
        if code != "x" and (register := next(remaining)):
            patches.append(_PATCH.pack(offset, _SIZES[code], renumbered[register]))
        offset += _SIZES[code]
    return Rule(steps, b"".join(patches))


def _schedule(trace: Trace, results: Sequence[int]) -> tuple[bytes, dict[int, int]]:
    """Drops the steps that nothing needs, and puts the others off until a guard does. Returns the new registers too.

    So a rule fails early, and two rules are the same up to the first guard that tells them apart.
    """
    first = 1 + len(trace.sizes)
    steps = dict(enumerate(trace.steps, start=first))
    due: dict[int, float] = dict.fromkeys(results, math.inf)  # the first guard that needs each register
    for register, step in reversed(steps.items()):
        if step.operation.is_guard:
            due[register] = register
        if register in due:
            for operand in (step.left, step.right):
                due[operand] = min(due[register], due.get(operand, math.inf))

    renumbered = {register: register for register in range(CONSTANT, first)}
    packed = []
    for register in sorted(filter(due.__contains__, steps), key=due.__getitem__):
        operation, left, right, constant = steps[register]
        renumbered[register] = len(renumbered)
        packed.append(_STEP.pack(operation, renumbered[left], renumbered[right], constant))
    return b"".join(packed), renumbered
