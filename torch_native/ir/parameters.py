"""Parameters: the ints and floats that a program reads at run time, so that a new value compiles nothing."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import TypeGuard

import torch

from torch_native.ir import formats
from torch_native.ir.formats import Number
from torch_native.ir.values import argument


def is_parameter(value: object) -> TypeGuard[int | float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _float_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype in (torch.float64, torch.complex128) else torch.float32


def parameter_words(parameters: Sequence[int | float], dtype: torch.dtype) -> tuple[int, ...]:
    """Those of a program over elements of `dtype`, as 64-bit words."""
    real = ctypes.c_double if _float_type(dtype) == torch.float64 else ctypes.c_float
    return tuple([int.from_bytes(ctypes.c_int64(x) if isinstance(x, int) else real(x), "little") for x in parameters])


def parameter(number: int, kind: type, dtype: torch.dtype) -> Number:
    """What a program reads of one of those words. Its `kind` is int or float."""
    words = [argument("parameters", 2 * number + half) for half in range(2)]
    return formats.decode(words, torch.int64 if kind is int else _float_type(dtype))
