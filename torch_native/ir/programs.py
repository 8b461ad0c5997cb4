"""Scalar arithmetic as plain data: all that a kernel knows about dtypes, casts and reductions.

Kernels move 32-bit words. An element of 1 or 2 bytes is one zero-extended word, and a larger one is several,
lowest first. A `Function` says what those words mean.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import TYPE_CHECKING, NamedTuple, TypeVar, cast

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Interned = TypeVar("Interned", bound="DataclassInstance")


class Port(NamedTuple):
    """One scalar of a function's inputs."""

    name: str | int  # of its list, which in a row program may be a tensor's number
    position: int


class Step(NamedTuple):
    """One operation on the results of earlier steps."""

    operation: str
    type: str  # bool, int32, int64, float32 or float64
    operands: tuple[int, ...]
    literal: object  # what else the operation takes, such as an input's port or a constant's bits

    @property
    def port(self) -> Port:
        assert isinstance(self.literal, Port)
        return self.literal

    @property
    def is_half(self) -> bool:
        """Whether it gives the word of a 16-bit float."""
        return self.operation in ("to_float16", "to_bfloat16", "paired")


class Float8(NamedTuple):
    """The literal of "to_float8"."""

    type: str  # as PTX spells it
    overflow: float | None  # the least magnitude that does not become a finite number


class Paired(NamedTuple):
    """The literal of "paired": an operation on 16-bit floats, as words. One instruction does it for two elements."""

    operation: str
    type: str  # as PTX spells it


class Function(NamedTuple):
    """Straight-line code from named lists of scalars to one list of scalars."""

    steps: tuple[Step, ...]
    results: tuple[int, ...]

    def reads(self, name: str) -> bool:
        return any(step.operation == "input" and step.port.name == name for step in self.steps)


@dataclass(frozen=True, eq=False)
class Program:
    """A reduction of one element type. Equal programs are one object, so they hash at once: see `interned`."""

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


_interned: dict[Hashable, object] = {}


def interned(program: Interned) -> Interned:
    """The one object that stands for every program with these fields."""
    key = tuple(getattr(program, each.name) for each in fields(program))
    return cast(Interned, _interned.setdefault(key, program))


@cache
def writing_partials(program: Program) -> Program:
    """The first stage of a split reduction: it stores accumulators as they are."""
    return interned(replace(program, project=program.pack, output_bytes=(program.partial_bytes,)))


@cache
def reading_partials(program: Program) -> Program:
    """A later stage of a split reduction: its elements are accumulators."""
    return interned(replace(program, load=program.unpack, element_bytes=program.partial_bytes, indexed=False))
