"""Axes: tuples of an extent and some strides, listed innermost first."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

Axis = tuple[int, ...]

# Offsets and positions below this stay in 32 bits, even after they are rounded up to whole tiles.
NARROW_LIMIT = 1 << 30
_BROADCAST = 1 << 63


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def ceil_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length() if value > 1 else 1


def floor_power_of_two(value: int) -> int:
    return 1 << value.bit_length() - 1 if value > 1 else 1


def merge(axes: Iterable[Axis], by: int = 1) -> tuple[Axis, ...]:
    """The same elements in the fewest axes, ordered by item `by` of each. Broadcast axes go outermost."""
    axes = [axis for axis in axes if axis[0] != 1]
    if len(axes) < 2:
        return tuple(axes)
    axes.sort(key=lambda axis: axis[by] or _BROADCAST)
    merged = axes[:1]
    for axis in axes[1:]:
        extent, *strides = merged[-1]
        if axis[1:] == tuple([extent * stride for stride in strides]):
            merged[-1] = (extent * axis[0], *strides)
        else:
            merged.append(axis)
    return tuple(merged)


def divisor(value: int, wide: bool) -> tuple[int, int, int]:
    """The fields of a `Divisor`."""
    shift = (value - 1).bit_length()
    return value, (((1 << shift) - value) << (64 if wide else 32)) // value + 1, shift


def axis_fields(axes: Sequence[Axis], wide: bool) -> Axis:
    """Axes as a kernel reads them."""
    if len(axes) == 1:
        return axes[0][1:]
    return (*axes[0][1:], *divisor(axes[0][0], wide), *axis_fields(axes[1:], wide))


def last_offset(axes: Iterable[Axis], stride: int) -> int:
    """The offset of the last element, by item `stride` of each axis."""
    total = 0
    for axis in axes:
        total += (axis[0] - 1) * axis[stride]
    return total


def volume(axes: Iterable[Axis]) -> int:
    total = 1
    for axis in axes:
        total *= axis[0]
    return total


def stride_bits(axes: Iterable[Axis], stride: int) -> int:
    """The bitwise or of the strides, whose lowest bit is their common alignment."""
    bits = 0
    for axis in axes:
        bits |= axis[stride]
    return bits
