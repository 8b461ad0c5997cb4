"""`cat` and `stack`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch import Tensor

from torch_native.drivers.axes import merge
from torch_native.drivers.cache import planned
from torch_native.drivers.copy import plan_copy
from torch_native.drivers.patterns import TARGET, Copy, CopyProblem
from torch_native.expressions.formats import Format
from torch_native.ops.routing import drop_in
from torch_native.ops.tensors import (
    Declined,
    Layout,
    allocation_for,
    as_index,
    caps_for,
    cast_for,
    dense_strides,
    describe,
    describe_outs,
    overlaps,
)
from torch_native.runtime.executable import Call, Executable

Shape = tuple[int, ...]
_CHANNELS_LAST = {4: (1, 3, 2, 0), 5: (1, 4, 3, 2, 0)}  # the dims, innermost first


def _call(planner: Callable[..., Executable], tensors: Sequence[Tensor], dim: int, out: Tensor | None) -> Call:
    if not isinstance(tensors, (list, tuple)) or not tensors:
        raise Declined("there is no list of tensors")
    addresses: list[int] = []
    layouts = [describe(tensor, addresses) for tensor in tensors]
    outs, out_layout = (None, None) if out is None else ((out,), describe_outs((out,))[0])
    if outs and overlaps(outs, tensors):
        raise Declined("`out` may overlap an input")
    return (
        planned(planner, dim if type(dim) is int else as_index(dim), out_layout, *layouts),
        tensors,
        addresses,
        outs,
        None,
    )


@drop_in(torch.cat)
def cat(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Call:
    """`torch.cat`. Inputs are read where they are, whatever their strides and dtypes."""
    return _call(_plan_cat, tensors, dim, out)


@drop_in(torch.stack)
def stack(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Call:
    """`torch.stack`."""
    return _call(_plan_stack, tensors, dim, out)


def _wrap(dim: int, rank: int) -> int:
    if not -rank <= dim < rank:
        raise Declined(f"dim {dim} is out of range")
    return dim % rank


def _suggests_channels_last(shape: Shape, strides: Shape) -> bool:
    """torch's rule: strides rise in that order, and not only because every dim but the batch has one element."""
    if len(shape) not in _CHANNELS_LAST or 0 in shape or not strides[1]:
        return False
    least = 0
    for dim in _CHANNELS_LAST[len(shape)]:
        if strides[dim] < least or (dim == 0 and least == strides[1]):
            return False
        least = strides[dim] * shape[dim]
    return True


def _joined(dim: int, layouts: Sequence[Layout]) -> tuple[int, Shape, Shape]:
    """The wrapped dim, and the shape and strides of a cat. Inputs of shape (0,) are exempt from the checks."""
    shapes = [tuple(layout[0]) for layout in layouts if layout[0] != (0,)]
    if not shapes:
        return 0, (0,), (1,)
    first = shapes[0]
    dim = _wrap(dim, len(first))
    if any(
        len(shape) != len(first) or shape[:dim] != first[:dim] or shape[dim + 1 :] != first[dim + 1 :]
        for shape in shapes
    ):
        raise Declined("the shapes do not match")
    shape = (*first[:dim], sum(shape[dim] for shape in shapes), *first[dim + 1 :])
    channels_last = all(_suggests_channels_last(*layout[:2]) for layout in layouts)
    return dim, shape, dense_strides(shape, _CHANNELS_LAST[len(shape)] if channels_last else None)


def _plan_cat(dim: int, out: Layout | None, *layouts: Layout) -> Executable:
    return _plan(layouts, out, *_joined(dim, layouts))


def _plan_stack(dim: int, out: Layout | None, *layouts: Layout) -> Executable:
    each = layouts[0][0]
    if any(layout[0] != each for layout in layouts):
        raise Declined("the shapes differ")
    dim = _wrap(dim, len(each) + 1)
    parts: list[Layout] = []
    for shape, strides, source, device, misalignment in layouts:
        stride = shape[dim] * strides[dim] if dim < len(shape) else 1
        shape, strides = (*shape[:dim], 1, *shape[dim:]), (*strides[:dim], stride, *strides[dim:])
        parts.append((shape, strides, source, device, misalignment))
    _, shape, strides = _joined(dim, parts)
    if dim < len(each):  # torch joins the inputs as they are and splits that dim, which decides the memory format
        strides = _joined(dim, layouts)[2]
        strides = (
            dense_strides(shape) if out or 0 in shape else (*strides[:dim], strides[dim] * each[dim], *strides[dim:])
        )
    return _plan(parts, out, dim, shape, strides)


def _plan(layouts: Sequence[Layout], out: Layout | None, dim: int, shape: Shape, strides: Shape) -> Executable:
    caps = caps_for(*layouts, *([out] if out else []))
    dtype = reduce(torch.promote_types, dict.fromkeys(layout[2][0] for layout in layouts))
    allocation = allocation_for(out, shape, strides, dtype)
    if out and not torch.can_cast(dtype, allocation.dtype):
        raise Declined(f"{dtype} cannot be cast to the dtype of `out`")
    target, item = Format(*out[2]) if out else Format(dtype), allocation.dtype.itemsize
    target_strides = [stride * item for stride in allocation.strides]

    copies, start = [], 0
    for position, (extents, source_strides, source, _, misalignment) in enumerate(layouts):
        cast, size = cast_for(Format(*source), target), source[0].itemsize
        if 0 not in extents:
            axes = merge(
                zip(extents, [stride * size for stride in source_strides], target_strides, strict=True), by=TARGET
            )
            copies.append(
                Copy((position,), cast, axes or ((1, size, item),), misalignment, start * target_strides[dim])
            )
            start += extents[dim]
    rows = math.prod(
        extent for extent, stride in zip(shape, target_strides, strict=True) if stride > target_strides[dim]
    )
    problem = CopyProblem(tuple(copies), len(layouts), item, out[4] if out else 0, rows=rows)
    return Executable(plan_copy(problem, caps), layouts[0][3], [allocation])
