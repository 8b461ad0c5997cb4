"""Parameters: the ints and floats that a program reads at run time, so that a new value compiles nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeGuard

import torch

from torch_native.ir import formats
from torch_native.ir.formats import Number
from torch_native.ir.symbols import float_bits
from torch_native.ir.values import argument


def is_parameter(value: object) -> TypeGuard[int | float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _float_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype in (torch.float64, torch.complex128) else torch.float32


def parameter_words(parameters: Sequence[int | float], dtype: torch.dtype) -> tuple[int, ...]:
    """Those of a program over elements of `dtype`, as 64-bit words."""
    size = _float_type(dtype).itemsize
    return tuple([_unsigned(x) if isinstance(x, int) else float_bits(x, size) for x in parameters])


def _unsigned(number: int) -> int:
    return number if 0 <= number < 2**63 else int(number) % 2**64  # the first leaves a symbol unpinned


def parameter(number: int, kind: type, dtype: torch.dtype) -> Number:
    """What a program reads of one of those words. Its `kind` is int or float."""
    words = [argument("parameters", 2 * number + half) for half in range(2)]
    return formats.decode(words, torch.int64 if kind is int else _float_type(dtype))
