"""What a plan needs to know about a tensor, and the rules for tensors that are written to."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from torch_native.expressions.formats import READABLE, WRITABLE, Format, cast_between
from torch_native.hw_caps import HWCaps
from torch_native.kernels.programs import Cast
from torch_native.runtime import executable
from torch_native.runtime.executable import INTERPRETER, Allocation, Device, caps_of

# shape, strides, (dtype, is negative, is conjugate), device, misalignment from 16 bytes. A plain tuple is built
# and hashed on every call.
Layout = tuple[tuple[int, ...], tuple[int, ...], tuple[torch.dtype, bool, bool], Device, int]

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
planning_for: ContextVar[HWCaps | None] = ContextVar("planning_for", default=None)  # the card that meta tensors are on


class Declined(Exception):
    """Why a call is left to torch, which serves it or raises its own error."""


class DimOutOfRange(Declined):
    pass


def as_index(dim: Any) -> int:
    if isinstance(dim, bool):
        raise Declined("a dim is a bool")
    return operator.index(dim)


def describe(tensor: Tensor, addresses: list[int]) -> Layout:
    """The layout of a tensor. Its address is added to `addresses`."""
    if type(tensor) not in PLAIN_TYPES:
        raise Declined(f"{type(tensor).__name__} is not a plain tensor")
    device = tensor.get_device() if tensor.is_cuda else _other_device(tensor)
    address, dtype = tensor.data_ptr(), tensor.dtype
    if not address and tensor.numel() and not tensor.is_meta:
        raise Declined("the tensor has no memory")
    addresses.append(address)
    return (
        tensor.shape,
        tensor.stride(),
        (dtype, tensor.is_neg(), dtype.is_complex and tensor.is_conj()),
        device,
        address & 15,
    )


def _other_device(tensor: Tensor) -> Device:
    if tensor.is_cpu and executable.interpreting:
        return INTERPRETER
    if tensor.is_meta and planning_for.get():
        return planning_for.get()
    raise Declined(f"the tensor is on the {tensor.device.type} device")


def caps_for(*layouts: Layout) -> HWCaps:
    """The caps of the device that all of these tensors are on, if the kernels can serve them there."""
    device = layouts[0][3]
    for _, _, (dtype, _, _), other, misalignment in layouts:
        if other != device:
            raise Declined("the tensors are on different devices")
        if misalignment % dtype.itemsize:
            raise Declined("a tensor's address is not a multiple of its element size")
    caps = caps_of(device)
    if caps.cc < (9, 0) or torch.version.hip:
        raise Declined(f"the kernels need SM90 or later, which {caps.name} is not")
    return caps


def cast_for(source: Format, target: Format) -> Cast | None:
    if source.dtype not in READABLE or (source != target and target.dtype not in WRITABLE):
        raise Declined(f"there is no kernel that copies {source.dtype} to {target.dtype}")
    return cast_between(source, target)


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Strides with no gaps. `order` lists the dims innermost first, and by default is row-major."""
    strides, stride = [0] * len(shape), 1
    for dim in order or range(len(shape) - 1, -1, -1):
        strides[dim] = stride
        stride *= shape[dim] or 1
    return tuple(strides)


def describe_target(tensor: Tensor) -> Layout:
    """The layout of a tensor that will be written. An empty one has the alignment that resizing will give it."""
    layout = describe(tensor, [])
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise Declined("an inference tensor is changed outside inference mode")
    if tensor.numel():
        return layout
    return (*layout[:4], int(tensor.storage_offset()) * tensor.element_size() & 15)


def describe_outs(outs: Sequence[Tensor]) -> tuple[Layout, ...]:
    layouts = tuple(map(describe_target, outs))
    if any(out.untyped_storage().data_ptr() & 15 and not out.numel() for out in outs) or overlaps(outs[:1], outs[1:]):
        raise Declined("the outputs overlap, or an empty one has an unaligned storage")
    return layouts


def overlaps(outs: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    """Whether writing to an output, which may first be resized, could change one of the others."""
    return any(shares_storage(out, other) and not _apart(out, other) for out in outs for other in others)


def shares_storage(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr() != 0


def _apart(a: Tensor, b: Tensor) -> bool:
    def end(tensor: Tensor) -> int:
        last = sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr() + (last + 1) * tensor.element_size()

    return a.numel() > 0 and (not b.numel() or end(a) <= b.data_ptr() or end(b) <= a.data_ptr())


def allocation_for(
    out: Layout | None, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Allocation:
    """An `out` of the right shape keeps its strides. Any other is resized to these."""
    if out is None:
        return Allocation(shape, strides, dtype)
    if out[0] == shape:
        strides = out[1]
        if any(extent > 1 and not stride for extent, stride in zip(shape, strides, strict=True)):
            raise Declined("`out` has elements that share memory")
    return Allocation(shape, strides, out[2][0])


def resize(out: Tensor, allocation: Allocation) -> None:
    shape, strides, _ = allocation
    if out.numel():
        message = f"An output with one or more elements was resized: it had shape {list(out.shape)}, not {list(shape)}."
        warnings.warn(message, stacklevel=4)
    out.resize_(shape).as_strided_(shape, strides)
