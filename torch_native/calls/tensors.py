"""What a plan needs to know about the arguments of a call."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_native.calls.cards import card_of, planning_for
from torch_native.contexts import current_context
from torch_native.drivers.tuning import Card
from torch_native.errors import Declined
from torch_native.expressions.formats import READABLE, Format, cast_between
from torch_native.plans.configs import VECTOR_BYTES
from torch_native.plans.programs import Cast
from torch_native.runtime import devices
from torch_native.runtime.devices import INTERPRETER, Device
from torch_native.torch_private import has_storage, is_functional, storage_address

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_NUMBERS = frozenset((int, bool, float, type(None)))  # asking whether one is a Tensor takes five times as long
_HAS_NAMED_TENSORS = hasattr(Tensor, "has_names")
_format = cache(Format)


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    format: Format
    device: Device
    misalignment: int  # of its address, from 16 bytes
    context: int  # the CUDA context that a launch would run in, or 0 on another device


class DimOutOfRange(Declined):
    pass


def tensors_of(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """Every tensor among a call's arguments, lists included, in the order in which `replay.cpp` finds them."""
    found = []
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, (list, tuple)):
            found += tensors_of(argument, {})
        elif type(argument) not in _NUMBERS and isinstance(argument, Tensor):
            found.append(argument)
    return found


def as_index(dim: Any) -> int:
    try:
        if not isinstance(dim, bool):
            return operator.index(dim)
    except TypeError:
        pass
    raise Declined(f"a dim is a {type(dim).__name__}")


def as_indices(dims: Any) -> tuple[int, ...]:
    return tuple(map(as_index, dims if isinstance(dims, list | tuple) else [dims]))


def wrap_dim(dim: int, rank: int) -> int:
    if not -rank <= dim < rank:
        raise DimOutOfRange(f"dim {dim} is out of range for a tensor of {rank} dims")
    return dim % rank


def describe(tensor: Tensor) -> Layout:
    if not isinstance(tensor, Tensor):
        raise Declined(f"{type(tensor).__name__} is not a tensor")
    device = tensor.get_device() if tensor.is_cuda else _other_device(tensor)
    if not has_storage(tensor) or tensor.is_nested or is_functional(tensor):
        raise Declined("the tensor is not dense")
    if _HAS_NAMED_TENSORS and tensor.has_names():  # type: ignore[attr-defined, unused-ignore]
        raise Declined("the tensor has named dims")
    storage, dtype = storage_address(tensor), tensor.dtype
    if not storage and tensor.numel() and not tensor.is_meta:
        raise Declined("the tensor has no memory")
    misalignment = (storage + tensor.storage_offset() * dtype.itemsize) % VECTOR_BYTES
    if misalignment % dtype.itemsize:
        raise Declined("a tensor's address is not a multiple of its element size")
    format = _format(dtype, tensor.is_neg(), tensor.is_conj())
    context = current_context(tensor.get_device()) if tensor.is_cuda else 0
    return Layout(tensor.shape, tensor.stride(), format, device, misalignment, context)


def _other_device(tensor: Tensor) -> Device:
    if tensor.is_cpu and devices.interpreting:
        return INTERPRETER
    if tensor.is_meta and (caps := planning_for.get()):
        return caps
    raise Declined(f"the tensor is on the {tensor.device.type} device")


def card_for(first: Layout, *others: Layout | None) -> Card:
    """The card that all of these tensors are on."""
    for other in others:
        if other and other.device != first.device:
            raise Declined("the tensors are on different devices")
    return card_of(first.device, first.context)


def cast_for(source: Format, target: Format) -> Cast | None:
    if source.dtype not in READABLE:
        raise Declined(f"there is no kernel that copies {source.dtype} to {target.dtype}")
    return cast_between(source, target)


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Strides with no gaps. `order` lists the dims innermost first, and by default is row-major."""
    strides, stride = [0] * len(shape), 1
    for dim in order or range(len(shape) - 1, -1, -1):
        strides[dim] = stride
        stride *= shape[dim] or 1
    return tuple(strides)
