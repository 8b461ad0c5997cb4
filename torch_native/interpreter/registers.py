"""The registers of a batch of threads, and the operands that name them."""

from __future__ import annotations

from string import digits

import numpy as np

from torch_native.interpreter.instructions import TYPES, Array, unsigned
from torch_native.interpreter.memory import Fault
from torch_native.interpreter.parser import Code

POISON = 0x7FA5  # fills each half-word of a register that nothing wrote: a NaN as a float


def names(operand: str) -> list[str]:
    """The parts of a vector operand."""
    return [name.strip() for name in operand.strip("{}").split(",")]


class Registers:
    def __init__(self, code: Code, threads: int, special: dict[str, Array]) -> None:
        self.code = code
        self.threads = threads
        self.values = dict(special)

    def _register(self, name: str) -> Array:
        if name not in self.values:
            kind = self.code.registers.get(name.rstrip(digits))
            if kind is None:
                raise Fault(0, f"the interpreter does not know {name}")
            poison = np.full(self.threads * 4, POISON, np.uint16).view(f"u{np.dtype(TYPES[kind]).itemsize}")
            self.values[name] = np.zeros(self.threads, bool) if kind == "pred" else poison[: self.threads]
        return self.values[name]

    def read(self, operand: str, kind: str) -> Array:
        dtype = np.dtype(TYPES[kind])
        if operand[0] == "!":
            return ~self.read(operand[1:], kind)
        if operand[0] == "{":
            parts = names(operand)
            columns = [self.read(part, f"u{8 * dtype.itemsize // len(parts)}") for part in parts]
            return np.stack(columns, axis=1).view(dtype)[:, 0]
        bits = (
            self._register(operand) if operand[0] == "%" else np.full(self.threads, self._literal(operand), np.uint64)
        )
        return (
            bits.astype(bool, copy=False)
            if kind == "pred"
            else bits.astype(f"u{dtype.itemsize}", copy=False).view(dtype)
        )

    def _literal(self, operand: str) -> int:
        if operand in self.code.symbols:
            return 0
        return int(operand[2:], 16) if operand[:2] in ("0f", "0d") else int(operand.rstrip("U"), 0) % 2**64

    def address(self, operand: str) -> Array:
        base, _, offset = operand.strip("[]").partition("+")
        return self.read(base.strip(), "s64") + int(offset or 0)

    def write(self, operand: str, values: Array, active: Array) -> None:
        """A narrower value is extended as its type says. Arrays are replaced, never changed, so they may be shared."""
        if operand[0] == "{":
            parts = names(operand)
            columns = np.ascontiguousarray(values).view(f"u{values.itemsize // len(parts)}").reshape(-1, len(parts))
            for position, part in enumerate(parts):
                self.write(part, columns[:, position], active)
        elif operand != "_":
            old = self._register(operand)
            new = (unsigned(values) if values.dtype.kind == "f" else values).astype(old.dtype, copy=False)
            self.values[operand] = new if active.all() else np.where(active, new, old)
