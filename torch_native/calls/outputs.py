"""Torch's rules for tensors that are written to."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_native.calls.tensors import Layout
from torch_native.errors import Declined
from torch_native.plans.axes import Axis, merge
from torch_native.runtime.executable import Allocation
from torch_native.torch_private import address_of, below_autograd, shares_storage


class Overlapping(Declined):
    """A refusal that rests on addresses, so that it does not hold for the next call with the same layouts."""


def has_shared_elements(layout: Layout) -> bool:
    return 0 not in layout.shape and any(
        n > 1 and not stride for n, stride in zip(layout.shape, layout.strides, strict=True)
    )


def is_dense(layout: Layout) -> bool:
    """Whether its elements fill their span, in any order."""
    return [axis.source for axis in merge(map(Axis, layout.shape, layout.strides))] in ([], [1])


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
    if not shares_storage(out, other) and (out.shape != resized.shape or out.is_meta):
        return False  # it will stay within its own storage, wherever that moves
    start, other_start = address_of(out), address_of(other)
    ends = start + span(resized), other_start + span(other_resized or as_it_is(other))
    return max(start, other_start) < min(ends)


def overlaps_any(outs: Sequence[Tensor], resized: Sequence[Allocation], inputs: Sequence[Tensor]) -> bool:
    return any(overlaps(out, each, other) for out, each in zip(outs, resized, strict=True) for other in inputs)


def resize(out: Tensor, allocation: Allocation) -> None:
    shape, strides, _ = allocation
    if out.numel():
        message = f"An output with one or more elements was resized: it had shape {list(out.shape)}, not {list(shape)}."
        warnings.warn(message, stacklevel=5)
    with below_autograd():  # autograd refuses to resize a tensor that requires grad, even under no_grad
        out.resize_(shape).as_strided_(shape, strides)
