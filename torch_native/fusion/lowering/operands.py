"""The elements that a kernel reads or writes, as strided operands of one call."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from torch_native.fusion.lowering.elements import Buffer, Element
from torch_native.fusion.lowering.labels import Label
from torch_native.fusion.lowering.sizes import Sizes, Values, evaluate
from torch_native.ir.formats import Format
from torch_native.ir.limits import VECTOR_BYTES
from torch_native.ir.symbols import gcd

_MOST_PACKED_BYTES = 8


class Tensor(NamedTuple):
    """One of a call's."""

    operand: int
    strides: Sequence[int]
    format: Format
    misalignment: int = 0


class Operand(NamedTuple):
    """Several elements are packed: they lie side by side, as an interleaved pair does, and move as one."""

    elements: tuple[Element, ...]
    tensor: Tensor | None  # None for an index
    offset: int  # this and the strides are in bytes
    strides: Mapping[Label, int]

    @property
    def item(self) -> int:
        return self.tensor.format.dtype.itemsize * len(self.elements) if self.tensor else 1

    @property
    def misalignment(self) -> int:
        return (self.tensor.misalignment + self.offset) % VECTOR_BYTES if self.tensor else 0

    @property
    def has_one_row(self) -> bool:
        return any(isinstance(each.source, Buffer) and each.source.has_one_row for each in self.elements)

    @property
    def innermost(self) -> Label | None:
        return min(self.strides, key=self.stride, default=None)

    def stride(self, label: Label) -> int:
        return self.strides.get(label, 0)


def neighbourhoods(elements: Mapping[Element, Hashable], sizes: Sizes) -> list[list[Element]]:
    """Groups those that differ only in their offsets, and agree in what they are mapped to."""
    groups: dict[Hashable, list[Element]] = {}
    for element, kind in elements.items():
        groups.setdefault((element.source, kind, *[index.terms for index in element.indices]), []).append(element)
    return [
        sorted(own, key=lambda each: [sizes.hint(index.offset) for index in each.indices]) for own in groups.values()
    ]


def operands_for(neighbours: Sequence[Element], tensors: Mapping[object, Tensor], values: Values) -> list[Operand]:
    singles = [_operand(each, tensors.get(each.source), values) for each in neighbours]
    packed = singles[0]._replace(elements=tuple(neighbours))
    return [packed] if len(singles) > 1 and _may_pack(packed, singles) else singles


def _operand(element: Element, tensor: Tensor | None, values: Values) -> Operand:
    steps = [stride * tensor.format.dtype.itemsize for stride in tensor.strides] if tensor else [1]
    offset = 0
    strides: dict[Label, int] = {}
    for index, step in zip(element.indices, steps, strict=True):
        offset += evaluate(index.offset, values) * step
        for label, factor in index.terms:
            strides[label] = strides.get(label, 0) + evaluate(factor, values) * step
    return Operand((element,), tensor, offset, strides)


def _may_pack(packed: Operand, singles: Sequence[Operand]) -> bool:
    size = packed.item
    if not packed.tensor or packed.tensor.format.negative or size > _MOST_PACKED_BYTES or size & (size - 1):
        return False
    if any(each.offset != packed.offset + number * each.item for number, each in enumerate(singles)):
        return False
    return gcd(size, packed.misalignment, *packed.strides.values()) == size
