"""Torch's rules for the arguments that are no tensors. What breaks one is declined, and gets torch's own error."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from numbers import Real
from typing import cast

import torch

from torch_native.errors import Declined
from torch_native.ir.symbols import pinned, register_of

DimArgument = int | Sequence[int] | None

_PYTHON_TYPES = {float: torch.float64, int: torch.int64, bool: torch.bool, complex: torch.complex128}


class DimOutOfRange(Declined):
    pass


def as_index(dim: object) -> int:
    if dim.__class__ is int:  # or a symbol
        return dim
    try:
        if not isinstance(dim, bool):
            return operator.index(dim)  # type: ignore[arg-type]  # which raises the TypeError
    except TypeError:
        pass
    raise Declined(f"a dim is a {type(dim).__name__}")


def as_indices(dims: object) -> tuple[int, ...]:
    return tuple(map(as_index, dims if isinstance(dims, list | tuple) else [dims]))


def as_dims(dim: DimArgument) -> tuple[int, ...]:
    """No dim at all means all."""
    if type(dim) is int:
        return (dim,)
    return () if dim is None else as_indices(dim)


def as_one_dim(dim: object) -> int | None:
    """For an op that takes no list of dims."""
    return None if dim is None else as_index(dim)


def wrap_dim(dim: int, rank: int) -> int:
    if not -rank <= dim < rank:
        raise DimOutOfRange(f"dim {dim} is out of range for a tensor of {rank} dims")
    return pinned(dim) % rank


def as_real(number: object) -> float:
    if not isinstance(number, Real):
        raise Declined(f"{type(number).__name__} is not a real number")
    is_symbol = isinstance(number, float) and register_of(number)  # which `float` would pin
    return cast(float, number) if is_symbol else float(number)


def as_dtype(dtype: object) -> torch.dtype | None:
    """A `dtype=` argument."""
    if dtype is None or isinstance(dtype, torch.dtype):
        return dtype
    if not isinstance(dtype, type) or dtype not in _PYTHON_TYPES:
        raise Declined(f"{dtype!r} is not a dtype")
    return _PYTHON_TYPES[dtype]


def warning_of_cast(source: torch.dtype, target: torch.dtype) -> str:
    discards = source.is_complex and not target.is_complex and target != torch.bool
    return "Casting complex values to real discards the imaginary part" if discards else ""
