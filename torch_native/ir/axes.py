"""Axes: the dims of a domain as a kernel walks them. A list of axes has the innermost first."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

# The positions of the two operands that most problems start with.
SOURCE = 0
TARGET = 1
INDEX = 1  # along a reduced axis, the index that a reduction may take stands in the target's place

_BROADCAST = 1 << 62


class Axis(NamedTuple):
    extent: int
    strides: tuple[int, ...]  # in bytes, for each operand

    @property
    def source(self) -> int:
        return self.strides[SOURCE]

    @property
    def target(self) -> int:
        return self.strides[TARGET]


def axes_of(extents: Iterable[int], *strides: Iterable[int]) -> Iterable[Axis]:
    """From each operand's strides along all of the extents."""
    return map(Axis, extents, zip(*strides, strict=True))


def merge(axes: Iterable[Axis], by: int = SOURCE) -> tuple[Axis, ...]:
    """The same elements in the fewest axes, in the order of one operand's strides. Broadcast axes go outermost."""
    axes = [axis for axis in axes if axis.extent != 1]
    if len(axes) < 2:
        return tuple(axes)
    axes.sort(key=lambda axis: axis.strides[by] or _BROADCAST)
    merged = axes[:1]
    for axis in axes[1:]:
        extent, strides = merged[-1]
        if axis.strides == tuple([extent * stride for stride in strides]):
            merged[-1] = Axis(extent * axis.extent, strides)
        else:
            merged.append(axis)
    return tuple(merged)


def last_offset(axes: Iterable[Axis], operand: int) -> int:
    """The offset of the last element."""
    total = 0
    for extent, strides in axes:
        total += (extent - 1) * strides[operand]
    return total


def highest_offset(axes: Iterable[Axis], operand: int) -> int:
    """That of the element at the highest address, where strides may be negative."""
    return last_offset([axis for axis in axes if axis.strides[operand] > 0], operand)


def volume(axes: Iterable[Axis]) -> int:
    total = 1
    for axis in axes:
        total *= axis.extent
    return total


def packed_strides(axes: Sequence[Axis], item: int) -> tuple[int, ...]:
    """A stride for each axis that leaves no gaps."""
    return tuple(accumulate([axis.extent for axis in axes[:-1]], mul, initial=item))


def side_by_side(extents: Iterable[int], strides: Iterable[int], item: int) -> tuple[int, int]:
    """How many elements are contiguous from the first axis on, and the bitwise or of the strides beyond those."""
    count = 1
    bits = 0
    for extent, stride in zip(extents, strides, strict=True):
        if bits or stride != count * item:
            bits |= stride or _BROADCAST
        else:
            count *= extent
    return count, bits


def stride_bits(axes: Iterable[Axis], operand: int) -> int:
    """The bitwise or of the strides, whose lowest bit is their common alignment."""
    bits = 0
    for axis in axes:
        bits |= axis.strides[operand]
    return bits
