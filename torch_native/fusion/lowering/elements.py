"""The leaves of an island's `Value`s: an element of a buffer, of a statistic, or an index, in terms of labels.

Beside the operations of a kernel, those values have these:

    element    the one that its literal names
    parameter  a number that is passed at run time
    rounded    its operand, rounded to the dtype that is its literal
    in_halves  an operation on numbers of a 16-bit dtype, rounded to that; its literal has the two
    one_hot    its third operand where the first two are equal, and otherwise zero
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch

from torch_native.fusion.lowering.labels import Dim, Label, in_order, leaves_of
from torch_native.fusion.lowering.sizes import expanded
from torch_native.ir.formats import compute_type
from torch_native.ir.row_programs import IndexWord
from torch_native.ir.values import Value, rewritten, walk
from torch_native.torch_private import Extent


class Index(NamedTuple):
    """An offset, and a multiple of each of some labels."""

    offset: Extent = 0
    terms: tuple[tuple[Label, Extent], ...] = ()

    @classmethod
    def of(cls, offset: Extent, factors: Mapping[Label, Extent]) -> Index:
        return cls(expanded(offset), tuple([(label, expanded(factors[label])) for label in in_order(factors)]))

    @classmethod
    def over(cls, dims: Iterable[Dim], start: Extent = 0, step: Extent = 1) -> Index:
        """It counts through the elements of these dims."""
        factors = {}
        for label in reversed(leaves_of(dims)):
            factors[label] = step
            step = step * label.extent
        return cls.of(start, factors)

    @property
    def labels(self) -> list[Label]:
        return [label for label, _ in self.terms]

    def bound(self, bindings: Bindings) -> Index:
        if bindings.keys().isdisjoint(self.labels):
            return self
        offset = self.offset
        factors: dict[Label, Extent] = {}
        for label, factor in self.terms:
            index = bindings.get(label) or Index(0, ((label, 1),))
            offset += factor * index.offset
            for inner, inner_factor in index.terms:
                factors[inner] = factors.get(inner, 0) + factor * inner_factor
        return Index.of(offset, factors)


Bindings = dict[Label, Index]  # what stands in the place of each label


@dataclass(frozen=True, eq=False)
class Buffer:
    """A tensor in memory."""

    dtype: torch.dtype
    shape: tuple[Extent, ...]
    order: tuple[int, ...]  # of its dims in memory, innermost first
    strides: tuple[Extent, ...] | None = None  # to allocate it with, if they are more than that order

    @property
    def has_one_row(self) -> bool:
        """Whether a larger batch would give it a further label. Its rows are to have the same bits either way."""
        return len(self.shape) > 1 and self.shape[0] == 1


@dataclass(frozen=True, eq=False)
class Reduced:
    """A reduction along some labels. Its formula gives the statistics, if those labels are a kernel's row."""

    formula: Callable[..., Sequence[Value]]
    operands: tuple[Value, ...]
    kept: tuple[Label, ...]
    along: frozenset[Label]
    is_backward: bool

    @property
    def labels(self) -> frozenset[Label]:
        return self.along.union(self.kept)

    @property
    def indices(self) -> tuple[Index, ...]:
        """Those at which a kernel has the statistics that it has just computed."""
        return tuple([Index.over([label]) for label in self.kept])


class Statistic(NamedTuple):
    reduced: Reduced
    number: int
    dtype: torch.dtype


class Element(NamedTuple):
    source: Buffer | Statistic | IndexWord  # the last is a word of the only index itself
    indices: tuple[Index, ...]

    @property
    def labels(self) -> frozenset[Label]:
        return frozenset(label for index in self.indices for label in index.labels)

    @property
    def value(self) -> Value:
        dtype = torch.int64 if isinstance(self.source, IndexWord) else compute_type(self.source.dtype)
        return Value("element", dtype, literal=self)

    def bound(self, bindings: Bindings) -> Element:
        return Element(self.source, tuple([index.bound(bindings) for index in self.indices]))


def whole(source: Buffer | Statistic, dims: Iterable[Dim]) -> Element:
    return Element(source, tuple([Index.over([dim]) for dim in dims]))


def elements_in(values: Iterable[Value]) -> list[Element]:
    found = (cast(Element, value.literal) for value in walk(values) if value.operation == "element")
    return list(dict.fromkeys(found))


def bound(values: Sequence[Value], bindings: Bindings) -> list[Value]:
    def rewrite(value: Value) -> Value:
        if value.operation != "element":
            return value
        element = cast(Element, value.literal)
        return value if element.labels.isdisjoint(bindings) else element.bound(bindings).value

    return rewritten(values, rewrite) if bindings else list(values)
