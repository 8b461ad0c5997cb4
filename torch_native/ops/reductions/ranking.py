"""The keys that `topk` sorts: numbers, of which the better element has the larger.

A key is an element's **order**, and beneath that its **place**. NaN has the highest order, and -0.0 that of 0.0. The
place falls as the index rises, so the first of equal elements wins. Its lowest bit keeps the sign of a zero.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from torch_native.ir.functions import isnan, maximum
from torch_native.ir.monoids import Pair, range_of
from torch_native.ir.reduction import Reduction
from torch_native.ir.values import Value, where

# The bits of a 32-bit word that an element's order does not need. A float16 has become a float32 by then.
_SPARE_BITS = {torch.bfloat16: 16, torch.float16: 13, torch.int16: 16, torch.int8: 24, torch.uint8: 23}


def _integer_like(dtype: torch.dtype) -> torch.dtype:
    return torch.int64 if dtype.itemsize == 8 else torch.int32


def _flip_negatives(bits: Value) -> Value:
    """From the bits of a float to an integer that compares as it does, or back."""
    _, highest = range_of(bits.dtype)
    return bits ^ ((bits >> 8 * bits.dtype.itemsize - 1) & highest)


@dataclass
class Ordered(Reduction):
    largest: bool

    def order_of(self, x: Value) -> Value:
        if x.dtype == torch.float64:
            x = where(isnan(x), math.nan, x)
        if x.dtype.is_floating_point:  # adding turns -0.0 into 0.0, and in float32 every NaN into the highest
            x = _flip_negatives((x + 0).view(_integer_like(x.dtype)))
        return x if self.largest else ~x

    def element_of(self, order: Value) -> Value:
        rising = order if self.largest else ~order
        return _flip_negatives(rising).view(self.compute_dtype) if self.dtype.is_floating_point else rising

    def identity(self) -> list[float]:
        return [range_of(field)[0] for field in self.fields]


class Peak(Ordered):
    """An element of the highest order."""

    @property
    def fields(self) -> tuple[torch.dtype, ...]:
        return (_integer_like(self.compute_dtype),)

    def load(self, x: Value) -> Value:
        return self.order_of(x)

    def combine(self, a: Value, b: Value) -> Value:
        return maximum(a, b)

    def project(self, order: Value) -> Value:
        return self.element_of(order)


class Key(Ordered):
    """The order and the place, in a field each. As a reduction it finds the best element and its index."""

    @property
    def place_bits(self) -> int:
        return 62

    @property
    def fields(self) -> tuple[torch.dtype, ...]:
        return _integer_like(self.compute_dtype), torch.int64

    @property
    def outputs(self) -> tuple[torch.dtype, ...]:
        return self.dtype, torch.int64

    def load(self, x: Value, index: Value) -> Value | Pair:
        if self.place_bits > 31:
            index = index.to(torch.int64)
        place = (1 << self.place_bits) - 2 - 2 * index
        if x.dtype.is_floating_point:
            place = place + (x.view(_integer_like(x.dtype)) < 0)
        return self.join(self.order_of(x), place)

    def combine(self, a: Pair, b: Pair) -> Value | Pair:
        keeps_a = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] > b[1]))
        return where(keeps_a, a[0], b[0]), where(keeps_a, a[1], b[1])

    def project(self, key: Value | Pair) -> Pair:
        order, place = self.split(key)
        element = self.element_of(order)
        if element.dtype.is_floating_point:
            element = where((element == 0) & (place & 1 == 1), -0.0, element)
        return element, (1 << self.place_bits) - 1 - place >> 1

    def join(self, order: Value, place: Value) -> Value | Pair:
        return order, place

    def split(self, key: Value | Pair) -> Pair:
        assert isinstance(key, tuple)
        return key


class JoinedKey(Key):
    """Both in the bits of a positive float64, for elements of up to 32 bits. It compares in one instruction."""

    @property
    def place_bits(self) -> int:
        return 30

    @property
    def fields(self) -> tuple[torch.dtype, ...]:
        return (torch.float64,)

    def combine(self, a: Value, b: Value) -> Value:  # type: ignore[override]
        return where(a > b, a, b)

    def join(self, order: Value, place: Value) -> Value:
        high = (order >> 2) + (1 << 29)
        return Value("join", torch.int64, (order << 30) | place, high).view(torch.float64)

    def split(self, key: Value | Pair) -> Pair:
        assert isinstance(key, Value)
        bits = key.view(torch.int64)
        return (bits >> 30).to(torch.int32) ^ -(1 << 31), bits.to(torch.int32) & (1 << 30) - 1


class WordKey(JoinedKey):
    """Both in 32 bits, for narrow elements. It takes a third of the instructions to sort."""

    @property
    def place_bits(self) -> int:
        return _SPARE_BITS[self.dtype]

    @property
    def fields(self) -> tuple[torch.dtype, ...]:
        return (torch.int32,)

    def join(self, order: Value, place: Value) -> Value:
        is_at_the_top = self.dtype.is_floating_point
        return place | (order & -1 << self.place_bits if is_at_the_top else order << self.place_bits)

    def split(self, key: Value | Pair) -> Pair:
        assert isinstance(key, Value)
        mask = (1 << self.place_bits) - 1
        if not self.dtype.is_floating_point:
            return key >> self.place_bits, key & mask
        return where(key < 0, key | mask, key & ~mask), key & mask  # as `order_of` leaves the low bits


def key_for(dtype: torch.dtype, length: int, largest: bool) -> Key:
    """The smallest that has a place above 0 for each element of a row, and so keeps it above the identity."""
    if dtype in _SPARE_BITS and 2 * length < 1 << _SPARE_BITS[dtype]:
        return WordKey(largest)
    return JoinedKey(largest) if dtype.itemsize <= 4 and length < 2**29 else Key(largest)
