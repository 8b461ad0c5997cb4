"""Dropout's mask, as ATen's CUDA kernel draws it. These formulas take `Value`s, or tensors, of int64.

That kernel has a Philox stream for each thread, and each call of it gives four words. A thread takes `width`
neighbouring elements in each round. With a width of 1, it takes its four words for elements of four rounds.
"""

from __future__ import annotations

import ctypes
from bisect import bisect_left
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from torch_native.ir.functions import quotient
from torch_native.ir.limits import VECTOR_BYTES
from torch_native.ir.row_programs import QUAD
from torch_native.ir.values import Value

Integer = TypeVar("Integer", Value, Tensor)

_ROUNDS = 10
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_LOW_WORD = 0xFFFFFFFF
_SIGN = -(2**31)  # with this flipped, int32s compare as unsigned ones do


class Layout(NamedTuple):
    width: int
    threads: int  # in the largest grid. A smaller one has one round, in which the number makes no difference.


def widths(dtype: torch.dtype) -> list[int]:
    """ATen takes the first that divides the number of elements, and that the address is aligned to."""
    return [width for width in (8, 4, 2, 1) if width * dtype.itemsize <= VECTOR_BYTES]


def increment(elements: int, threads: int) -> int:
    """By which a dropout moves the generator's offset on."""
    return ((elements - 1) // (threads * QUAD) + 1) * QUAD


def scale(probability: float, dtype: torch.dtype) -> float:
    """Of the elements that are kept."""
    return 1 / _keep(probability, dtype)


def bound_for(probability: float, dtype: torch.dtype) -> int:
    """The first word that drops its element: the float32 between 0 and 1 that it stands for is too large to keep."""

    def uniform(word: int) -> float:
        return _float32(_float32(word) * 2**-32 + 2**-33)

    return bisect_left(range(2**32), _keep(probability, dtype), key=uniform)


def _keep(probability: float, dtype: torch.dtype) -> float:
    return 1 - probability if dtype == torch.float64 else _float32(1 - probability)


def _float32(number: float) -> float:
    return ctypes.c_float(number).value


def is_kept(
    seed: Integer, offset: Integer, bound: Integer, layout: Layout, index: Integer, quad: Integer, in_quad: Integer
) -> Integer:
    """`index` counts the elements in memory, or with a width of 1 in row-major order."""
    width, threads = layout
    if width == 1:
        turn, thread = _divided(index, threads)
        call = turn >> 2
        word = turn & 3
    elif width == 2:
        call, thread = _divided(index >> 1, threads)
        word = index & 1
    else:
        turn, thread = _divided(quad if width == QUAD else quad >> 1, threads)
        call = turn if width == QUAD else 2 * turn + (quad & 1)
        word = in_quad

    words = _philox(seed, (offset >> 2) + call, thread)
    bits = [((each ^ _SIGN) < (bound.to(torch.int32) ^ _SIGN)).to(torch.int32) << at for at, each in enumerate(words)]
    return ((bits[0] | bits[1] | bits[2] | bits[3]) >> word.to(torch.int32)) & 1 != 0


def _divided(dividend: Integer, divisor: int) -> tuple[Integer, Integer]:
    if isinstance(dividend, Tensor):
        return dividend // divisor, dividend % divisor
    whole = quotient(dividend.to(torch.int64), divisor)
    return whole, dividend - whole * divisor


def _philox(seed: Integer, call: Integer, thread: Integer) -> list[Integer]:
    """Philox 4x32, of Salmon, Moraes, Dror and Shaw (2011)."""
    counter = _words(call) + _words(thread)
    keys = _words(seed)
    for _ in range(_ROUNDS):
        low_0, high_0 = _product(counter[0], _MULTIPLIERS[0])
        low_1, high_1 = _product(counter[2], _MULTIPLIERS[1])
        counter = [high_1 ^ counter[1] ^ keys[0], low_1, high_0 ^ counter[3] ^ keys[1], low_0]
        keys = [key + ctypes.c_int32(step).value for key, step in zip(keys, _KEY_STEPS, strict=True)]
    return counter


def _product(word: Integer, multiplier: int) -> list[Integer]:
    return _words((word.to(torch.int64) & _LOW_WORD) * multiplier)


def _words(number: Integer) -> list[Integer]:
    return [number.to(torch.int32), (number >> 32).to(torch.int32)]
