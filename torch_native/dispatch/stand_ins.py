"""Arguments whose sizes are symbols. Deciding a call on these records how the decision depends on its sizes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import NoReturn, TypeVar, cast

import torch
from torch import Tensor

from torch_native.ir.domain import CHANNELS_LAST
from torch_native.ir.symbols import float_from_bits, pinned
from torch_native.torch_private import opaque_tensor

Argument = TypeVar("Argument")

# All calls of a family agree in these.
_SHARED = frozenset((
    "device", "dim", "dtype", "element_size", "get_device", "has_names", "is_complex", "is_conj", "is_cpu", "is_cuda",
    "is_floating_point", "is_inference", "is_meta", "is_neg", "is_nested", "itemsize", "layout", "ndim",
    "requires_grad",
))  # fmt: skip
_OWN = frozenset(("__class__", "is_contiguous", "numel", "original", "shape", "size", "stride", "strides"))


class Untraceable(Exception):
    """The decision reads something that a symbol cannot stand for. So it holds for this shape alone."""


class StandIn(Tensor):
    """No size can be read past its symbols: any other attribute raises, and so does any use by torch's C code."""

    shape: tuple[int, ...] = ()  # type: ignore[assignment]
    strides: tuple[int, ...]
    original: Tensor

    @classmethod
    def __torch_dispatch__(cls, function: object, *unused: object) -> NoReturn:
        raise Untraceable(function)

    def __getattribute__(self, name: str) -> object:
        if name in _OWN:
            return object.__getattribute__(self, name)
        if name in _SHARED:
            return getattr(object.__getattribute__(self, "original"), name)
        raise Untraceable(name)

    def size(self, dim: int | None = None) -> int | tuple[int, ...]:  # type: ignore[override]
        return self.shape if dim is None else self.shape[dim]

    def stride(self, dim: int | None = None) -> int | tuple[int, ...]:  # type: ignore[override]
        return self.strides if dim is None else self.strides[dim]

    def numel(self) -> int:
        return prod(self.shape)

    def is_contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
        rank = len(self.shape)
        order: Sequence[int] = range(rank - 1, -1, -1)
        if memory_format in (torch.channels_last, torch.channels_last_3d):
            if rank != (4 if memory_format is torch.channels_last else 5):
                return False
            order = CHANNELS_LAST[rank]
        elif 0 in self.shape:
            return True
        expected = 1
        for dim in order:
            if self.shape[dim] != 1 and self.strides[dim] != expected:
                return False
            expected *= self.shape[dim]
        return True


def original_of(tensor: Tensor) -> Tensor:
    """For what all tensors of a family agree in, such as their alignment."""
    return tensor.original if type(tensor) is StandIn else tensor


def with_symbols(argument: Argument, sizes: Iterator[int]) -> Argument:
    """It takes the sizes in the order in which `cpp/keys.h` lists them."""
    if isinstance(argument, Tensor):
        stand_in = opaque_tensor(StandIn)
        stand_in.original = argument
        stand_in.shape = tuple([next(sizes) for _ in argument.shape])
        stand_in.strides = tuple([next(sizes) for _ in argument.shape])
        return cast(Argument, stand_in)
    if type(argument) is int:
        return cast(Argument, next(sizes))
    if type(argument) is float:
        return cast(Argument, float_from_bits(next(sizes)))
    if isinstance(argument, torch.dtype):  # the dispatcher has it as an int
        pinned(next(sizes))
    elif isinstance(argument, list | tuple):
        items = [with_symbols(item, sizes) for item in argument]
        return cast(Argument, items if isinstance(argument, list) else tuple(items))
    elif isinstance(argument, dict):
        return cast(Argument, {name: with_symbols(value, sizes) for name, value in argument.items()})
    return argument
