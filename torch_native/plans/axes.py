"""Axes, and the integer arithmetic of planning. A list of axes has the innermost first."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

_BROADCAST = 1 << 63


class Axis(NamedTuple):
    """An extent, and the stride that each operand has along it."""

    extent: int
    source: int  # bytes
    targets: tuple[int, ...] = ()  # bytes, in each output
    index: int = 0  # type: ignore[assignment]  # of the index that a reduction may take

    @property
    def target(self) -> int:
        return self.targets[0]


Stride = Callable[[Axis], int]


def in_source(axis: Axis) -> int:
    return axis.source


def in_target(axis: Axis) -> int:
    return axis.targets[0]


def in_last_target(axis: Axis) -> int:
    return axis.targets[-1]


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def ceil_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length() if value > 1 else 1


def floor_power_of_two(value: int) -> int:
    return 1 << value.bit_length() - 1 if value > 1 else 1


def merge(axes: Iterable[Axis], by: Stride = in_source) -> tuple[Axis, ...]:
    """The same elements in the fewest axes, in the order of one operand's strides. Broadcast axes go outermost."""
    axes = [axis for axis in axes if axis.extent != 1]
    if len(axes) < 2:
        return tuple(axes)
    axes.sort(key=lambda axis: by(axis) or _BROADCAST)
    merged = axes[:1]
    for axis in axes[1:]:
        extent, source, targets, index = merged[-1]
        continues = axis.source == extent * source and axis.index == extent * index
        if continues and axis.targets == tuple([extent * stride for stride in targets]):
            merged[-1] = Axis(extent * axis.extent, source, targets, index)
        else:
            merged.append(axis)
    return tuple(merged)


def last_offset(axes: Iterable[Axis], stride: Stride) -> int:
    """The offset of the last element."""
    total = 0
    for axis in axes:
        total += (axis.extent - 1) * stride(axis)
    return total


def highest_offset(axes: Iterable[Axis], stride: Stride) -> int:
    """That of the element at the highest address, where strides may be negative."""
    return last_offset([axis for axis in axes if stride(axis) > 0], stride)


def volume(axes: Iterable[Axis]) -> int:
    total = 1
    for axis in axes:
        total *= axis.extent
    return total


def packed_strides(axes: Sequence[Axis], item: int) -> tuple[int, ...]:
    """A stride for each axis that leaves no gaps."""
    return tuple(accumulate((axis.extent for axis in axes[:-1]), mul, initial=item))


def side_by_side(extents: Iterable[int], strides: Iterable[int], item: int) -> tuple[int, int]:
    """How many elements are contiguous from the first axis on, and the bitwise or of the strides beyond those."""
    count, bits = 1, 0
    for extent, stride in zip(extents, strides, strict=True):
        if bits or stride != count * item:
            bits |= stride or _BROADCAST
        else:
            count *= extent
    return count, bits


def stride_bits(axes: Iterable[Axis], stride: Stride) -> int:
    """The bitwise or of the strides, whose lowest bit is their common alignment."""
    bits = 0
    for axis in axes:
        bits |= stride(axis)
    return bits
