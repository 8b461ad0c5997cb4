"""From flat positions to coordinates and offsets. Axes come from the parameter block, innermost first."""

from collections.abc import Iterable, Sequence

from cutlass import Int32, Int64

from torch_native.ir.schema import Fields, Reciprocal
from torch_native.kernels.primitives import ptx
from torch_native.kernels.primitives.ptx import Register


def divide(value: Register, divisor: Reciprocal) -> tuple[Register, Register]:
    """The quotient and the remainder."""
    high = ptx.instruction(f"mul.hi.u{type(value).width}", type(value), value, divisor.multiplier)
    quotient = ptx.instruction(f"shr.u{type(value).width}", type(value), high + value, Int32(divisor.shift))
    return quotient, value - quotient * divisor.value


def split_bits(value: Register, low_bits: Register) -> tuple[Register, Register]:
    """`divide`, by a power of two."""
    high = value >> low_bits
    return high, value - (high << low_bits)


def stepped(address: Register, steps: Register | int, stride: Register) -> Register:
    """In one instruction. The compiler would take three, or keep each multiple of the stride in a register."""
    if isinstance(stride, Int64):
        return address + steps * stride
    return ptx.instruction("mad.wide.u32", Int64, stride, Int32(steps), address)


def coordinates_of(position: Register, axes: Sequence[Fields]) -> list[Register]:
    found = []
    for axis in axes[:-1]:
        position, coordinate = divide(position, axis.extent)
        found.append(coordinate)
    return [*found, position]


def offset_of(coordinates: Sequence[Register], strides: Iterable[Register]) -> Register:
    return sum(coordinate * stride for coordinate, stride in zip(coordinates, strides, strict=True))
