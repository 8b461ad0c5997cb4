"""Elements of one or two bytes, in forms that let one instruction serve several of them."""

from collections.abc import Sequence
from typing import NamedTuple

from cutlass import Float32, Int16, Int32
from cutlass._mlir.dialects import arith

from torch_native.ir.programs import Float8
from torch_native.kernels.primitives import ptx
from torch_native.kernels.primitives.ptx import Register

_SIGNS = -0x7F7F7F80  # the top bit of each byte


class InWord(NamedTuple):
    """A 16-bit element that still shares its word with a neighbour."""

    word: Register
    is_high: bool

    def alone(self) -> Register:
        return (self.word >> 16 if self.is_high else self.word) & 0xFFFF


class Half(NamedTuple):
    """A float32 that is yet to be rounded to 16 bits. One instruction rounds and packs two."""

    value: Register
    type: str  # as PTX spells it

    def beneath(self, high: Register) -> Register:
        return ptx.instruction(f"cvt.rn.{self.type}x2.f32", Int32, high, self.value)

    def alone(self) -> Register:
        """The instruction for a single one runs at a quarter of the rate."""
        return self.beneath(Float32(0))


class Quarter(NamedTuple):
    """A float32 that is yet to be rounded to float8."""

    value: Register
    format: Float8

    def alone(self) -> Register:
        return word_of_quarters([self])


def word_of_quarters(quarters: Sequence[Quarter]) -> Register:
    """Of up to four. The hardware saturates, and drops the sign of a NaN, where torch does neither."""
    format = quarters[0].format
    values = [each.value for each in quarters] + [Float32(0)] * (4 - len(quarters))
    pairs = []
    tops = []
    for low, high in (values[:2], values[2:]):
        pair = ptx.instruction(f"cvt.rn.satfinite.{format.type}x2.f32", Int16, high, low)
        pairs.append(Int32(arith.extui(Int32.mlir_type, pair.ir_value())))
        tops.append(_permuted(ptx.bits_of(low), ptx.bits_of(high), 0x73))
    word = _permuted(pairs[0], pairs[1], 0x5410)
    for number, (value, _) in enumerate(quarters if format.overflow else ()):
        overflows = ptx.instruction("abs.f32", Float32, value) >= Float32(format.overflow)
        word = ptx.select(overflows, word + (1 << 8 * number), word)  # the code after the largest number
    return word | (_permuted(tops[0], tops[1], 0x5410) & _SIGNS)


def _permuted(low: Register, high: Register, selectors: int) -> Register:
    return ptx.instruction("prmt.b32", Int32, low, high, Int32(selectors))
