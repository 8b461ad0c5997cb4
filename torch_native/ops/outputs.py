"""Torch's rules for tensors that are written to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from torch_native.dispatch.stand_ins import StandIn
from torch_native.errors import Declined, Overlapping
from torch_native.ops.layouts import Layout, has_shared_elements
from torch_native.runtime.executable import Allocation
from torch_native.torch_private import address_of, shares_storage

Out = Tensor | Sequence[Tensor] | None


def outs_of(out: Out) -> Sequence[Tensor]:
    if out is None:
        return ()
    has_several = isinstance(out, list | tuple) and len(out) > 1
    return cast("Sequence[Tensor]", out if has_several else [out])  # `describe` declines anything else


def allocation_for(
    out: Layout | None, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Allocation:
    """An `out` of the right shape keeps its strides. Any other is resized to these."""
    if out is None:
        return Allocation(shape, strides, dtype)
    if out.shape == shape and has_shared_elements(out):
        raise Declined("`out` has elements that share memory")
    return Allocation(shape, out.strides if out.shape == shape else strides, out.format.dtype)


def as_it_is(tensor: Tensor) -> Allocation:
    return Allocation(tensor.shape, tensor.stride(), tensor.dtype)


def span(allocation: Allocation) -> int:
    """The bytes from the first element to the end of the last."""
    shape, strides, dtype = allocation
    last = sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
    return 0 if 0 in shape else (last + 1) * dtype.itemsize


def overlaps(out: Tensor, resized: Allocation, other: Tensor, other_resized: Allocation | None = None) -> bool:
    """Whether writing to `out`, once it is resized, could change the other."""
    if type(out) is StandIn:
        return False  # a rule knows no addresses: C++ leaves any call that overlaps to Python
    if not shares_storage(out, other) and (out.shape != resized.shape or out.is_meta):
        return False  # it will stay within its own storage, wherever that moves
    start = address_of(out)
    other_start = address_of(other)
    end = start + span(resized)
    other_end = other_start + span(other_resized or as_it_is(other))
    return max(start, other_start) < min(end, other_end)


def require_apart(outs: Sequence[Tensor], resized: Sequence[Allocation]) -> None:
    if len(outs) > 1 and overlaps(outs[0], resized[0], outs[1], resized[1]):
        raise Overlapping("the outputs overlap")


def overlaps_any(outs: Sequence[Tensor], resized: Sequence[Allocation], inputs: Sequence[Tensor]) -> bool:
    return any(overlaps(out, each, other) for out, each in zip(outs, resized, strict=True) for other in inputs)
