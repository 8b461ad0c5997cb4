"""Counts of the calls that reach an override."""

from __future__ import annotations

import ctypes
from collections import Counter
from dataclasses import dataclass, field

from torch_native.locks import fork_safe_lock


@dataclass
class Report:
    """Counts of the ATen calls that reached an override."""

    served: Counter[str] = field(default_factory=Counter)  # by op
    declined: Counter[tuple[str, str]] = field(default_factory=Counter)  # by op and reason

    def __str__(self) -> str:
        lines = [f"{count:>8}  {op} served" for op, count in self.served.most_common()]
        lines += [f"{count:>8}  {op} declined: {reason}" for (op, reason), count in self.declined.most_common()]
        return "\n".join(lines) or "no calls reached an override"


Label = tuple[str, str | None]  # an op, and the reason why it was declined or None

_lock = fork_safe_lock()
_replayed: dict[Label, ctypes.c_int64] = {}  # only C++ writes these, so they only rise
_adjustments: Counter[Label] = Counter()  # calls that Python made, less all that were reported before a reset


def count(label: Label) -> None:
    with _lock:
        _adjustments[label] += 1


def address_for(label: Label) -> int:
    """Where C++ counts."""
    with _lock:
        return ctypes.addressof(_replayed.setdefault(label, ctypes.c_int64()))


def report(reset: bool = False) -> Report:
    """What was served and what was declined under `enable()`, since the start or the last reset."""
    with _lock:
        counts = Counter({label: cell.value for label, cell in _replayed.items()}) + _adjustments
        if reset:
            _adjustments.subtract(counts)
    counts = Counter(dict(sorted(counts.items(), key=str)))  # in an order that no other call has a say in
    served = Counter({op: count for (op, reason), count in counts.items() if reason is None})
    return Report(
        served, Counter({(op, reason): count for (op, reason), count in counts.items() if reason is not None})
    )
