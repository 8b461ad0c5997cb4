"""Scalar arithmetic as plain data: all that a kernel knows about dtypes, casts and reductions.

Kernels move 32-bit words. An element of 1 or 2 bytes is one zero-extended word, and a larger one is several,
lowest first. A `Function` says what those words mean.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple


class Step(NamedTuple):
    """One operation on the results of earlier steps."""

    operation: str
    type: str  # bool, int32, int64, float32 or float64
    operands: tuple[int, ...]
    literal: Any  # an input's (name, position), a constant's bits, or None


class Function(NamedTuple):
    """Straight-line code from named lists of scalars to one list of scalars."""

    steps: tuple[Step, ...]
    results: tuple[int, ...]

    def reads(self, name: str) -> bool:
        return any(step.operation == "input" and step.literal[0] == name for step in self.steps)


@dataclass(frozen=True, eq=False)
class Program:
    """A reduction of one element type. Equal programs are one object, so they hash at once: see `intern_program`."""

    element_bytes: int
    output_bytes: tuple[int, ...]
    field_words: int  # the size of a packed accumulator
    parameters: int  # run-time scalars, 64 bits each
    indexed: bool  # whether `load` reads the index
    identity: Function  # parameters -> fields
    load: Function  # element, index, parameters -> fields
    combine: Function  # left, right, parameters -> fields
    project: Function  # fields, count, parameters -> the words of every output
    pack: Function  # fields -> words
    unpack: Function  # element -> fields

    @property
    def partial_bytes(self) -> int:
        """The size of an accumulator in scratch memory, padded so that it is one aligned access."""
        return 4 << (self.field_words - 1).bit_length()


@dataclass(frozen=True, eq=False)
class Cast:
    """A conversion of one element. Equal casts are one object."""

    source_bytes: int
    convert: Function  # element -> words


_program = cache(Program)


def intern_program(**parts: Any) -> Program:
    return _program(*(parts[name] for name in Program.__dataclass_fields__))


@cache
def writing_partials(program: Program) -> Program:
    """The first stage of a split reduction: it stores accumulators as they are."""
    return intern_program(**vars(program) | {"project": program.pack, "output_bytes": (program.partial_bytes,)})


@cache
def reading_partials(program: Program) -> Program:
    """A later stage of a split reduction: its elements are accumulators."""
    changes = {"load": program.unpack, "element_bytes": program.partial_bytes, "indexed": False}
    return intern_program(**vars(program) | changes)
