"""What a plan needs to know about a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple, cast

import torch
from torch import Tensor

from torch_native.contexts import current_context
from torch_native.dispatch.cards import card_of, planning_for
from torch_native.dispatch.stand_ins import original_of
from torch_native.errors import Declined
from torch_native.ir.axes import axes_of, merge
from torch_native.ir.domain import CHANNELS_LAST, dense_strides
from torch_native.ir.formats import Format
from torch_native.ir.limits import VECTOR_BYTES
from torch_native.ir.symbols import pinned
from torch_native.planning.tuning import Card
from torch_native.runtime import devices
from torch_native.runtime.devices import INTERPRETER, Device
from torch_native.runtime.executable import Allocation
from torch_native.torch_private import has_storage, is_functional, storage_address, suggest_memory_format

_HAS_NAMED_TENSORS = hasattr(Tensor, "has_names")
CHANNELS_LAST_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}  # by rank
_format = cache(Format)


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    format: Format
    device: Device
    misalignment: int  # of its address, from 16 bytes
    context: int  # the CUDA context that a launch would run in, or 0 on another device


def describe(given: object) -> Layout:
    if not isinstance(given, Tensor):
        raise Declined(f"{type(given).__name__} is not a tensor")
    tensor = original_of(given)
    is_cuda = tensor.is_cuda
    index = tensor.get_device()
    device = index if is_cuda else _other_device(tensor)
    if not has_storage(tensor) or tensor.is_nested or is_functional(tensor):
        raise Declined("the tensor is not dense")
    if _HAS_NAMED_TENSORS and tensor.has_names():  # type: ignore[attr-defined, unused-ignore]
        raise Declined("the tensor has named dims")
    storage = storage_address(tensor)
    if not storage and given.numel() and not tensor.is_meta:
        raise Declined("the tensor has no memory")
    dtype = tensor.dtype
    misalignment = (storage + tensor.storage_offset() * dtype.itemsize) % VECTOR_BYTES
    if misalignment % dtype.itemsize:
        raise Declined("a tensor's address is not a multiple of its element size")
    format = _format(dtype, tensor.is_neg(), tensor.is_conj())
    context = current_context(index) if is_cuda else 0
    return Layout(given.shape, given.stride(), format, device, misalignment, context)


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


def byte_strides(inputs: Sequence[Layout], outputs: Sequence[Allocation]) -> list[list[int]]:
    """Those of each input, and then of each output."""
    tensors = [Allocation(each.shape, each.strides, each.format.dtype) for each in inputs]
    return [[stride * dtype.itemsize for stride in strides] for _, strides, dtype in (*tensors, *outputs)]


def has_shared_elements(layout: Layout) -> bool:
    if 0 in layout.shape or 0 not in layout.strides:
        return False
    return any(extent > 1 and not stride for extent, stride in zip(layout.shape, layout.strides, strict=True))


def is_dense(layout: Layout) -> bool:
    """Whether its elements fill their span, in any order."""
    return [axis.strides for axis in merge(axes_of(layout.shape, layout.strides))] in ([], [(1,)])


def new_layout(like: Layout, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype | None = None) -> Layout:
    """That of a tensor which the call allocates."""
    return Layout(tuple(shape), tuple(strides), _format(dtype or like.format.dtype), like.device, 0, like.context)


def layout_like(
    like: Layout, memory_format: torch.memory_format | None = None, dtype: torch.dtype | None = None
) -> Layout:
    """That of `torch.empty_like`."""
    return new_layout(like, like.shape, _strides_like(like, memory_format), dtype)


def _strides_like(like: Layout, memory_format: torch.memory_format | None) -> Sequence[int]:
    """Torch is asked only in rare cases, since that pins every size."""
    rank = len(like.shape)
    if 0 not in like.shape:
        if memory_format is torch.contiguous_format:
            return dense_strides(like.shape)
        if memory_format and memory_format is CHANNELS_LAST_FORMATS.get(rank):
            return dense_strides(like.shape, CHANNELS_LAST[rank])
        if memory_format in (None, torch.preserve_format) and is_dense(like):
            return like.strides
        if memory_format in (None, torch.preserve_format) and 0 not in like.strides:
            order = sorted(range(rank), key=lambda dim: (like.strides[dim], like.shape[dim], -dim))
            return dense_strides(like.shape, order)
    on_meta = meta_tensor(like.shape, like.strides)
    try:
        return torch.empty_like(on_meta, memory_format=memory_format).stride()
    except (RuntimeError, TypeError):
        raise Declined(f"the tensor cannot have the memory format {memory_format}") from None


def meta_tensor(shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """For asking torch about a layout. It pins every size."""
    return torch.empty_strided(list(map(pinned, shape)), list(map(pinned, strides)), device="meta")


def dim_order_for(*layouts: Layout) -> Sequence[int]:
    """The dims of a result, innermost first: those of channels_last if torch suggests that for every input."""
    rank = len(layouts[0].shape)
    return CHANNELS_LAST[rank] if all(map(_suggests_channels_last, layouts)) else range(rank - 1, -1, -1)


def _suggests_channels_last(layout: Layout) -> bool:
    shape = layout.shape
    strides = layout.strides
    if len(shape) not in CHANNELS_LAST or strides[1] > strides[-1]:  # asking is slow
        return False
    like_a_tensor = SimpleNamespace(layout=torch.strided, ndim=len(shape), shape=shape, stride=lambda: strides)
    return suggest_memory_format(cast(Tensor, like_a_tensor)) is not torch.contiguous_format
