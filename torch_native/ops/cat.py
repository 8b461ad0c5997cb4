"""`cat` and `stack`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import product

import torch
from torch import Tensor

from torch_native.calls.declaration import Args, Call, Kwargs
from torch_native.calls.examples import batches, matrices, meta
from torch_native.calls.outputs import Overlapping, allocation_for, overlaps_any
from torch_native.calls.routing import drop_in
from torch_native.calls.tensors import Layout, as_index, card_for, cast_for, dense_strides, describe
from torch_native.drivers.cache import planned
from torch_native.drivers.copy import plan_copy
from torch_native.errors import Declined
from torch_native.expressions.formats import Format
from torch_native.plans.axes import Axis, in_target, merge
from torch_native.plans.problems import Copy, CopyProblem
from torch_native.runtime.executable import Executable

Shape = tuple[int, ...]
_CHANNELS_LAST = {4: (1, 3, 2, 0), 5: (1, 4, 3, 2, 0)}  # the dims, innermost first


def _examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for x, count, dim in product(matrices(dtype)[::11] + batches(dtype), (2, 3), (0, -1)):
        yield ([x] * count, dim), {}
    for x in batches(dtype):  # a KV cache that grows, and the halves of attention heads
        yield ([x, x[:, :1]], 1), {}
        yield ([x.transpose(0, 1)] * 2, -1), {}
    for count, dim, length in product((8, 100, 300), (0, -1), (1, 16, 1001, 4096)):
        uneven = meta([(64, length), (128, length) if dim == 0 else (64, 2 * length)], dtype)
        yield (uneven[:1] * count, dim), {}
        yield (uneven * (count // 2), dim), {}


@drop_in(torch.cat, examples=_examples, exact=True)
def cat(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Call:
    """`torch.cat`. Inputs are read where they are, whatever their strides and dtypes."""
    return _call(_plan_cat, tensors, dim, out)


@drop_in(torch.stack, examples=_examples, exact=True)
def stack(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Call:
    """`torch.stack`."""
    return _call(_plan_stack, tensors, dim, out)


def _call(planner: Callable[..., Executable], tensors: Sequence[Tensor], dim: int, out: Tensor | None) -> Call:
    if not isinstance(tensors, (list, tuple)) or not tensors:
        raise Declined("there is no list of tensors")
    executable = planned(planner, as_index(dim), None if out is None else describe(out), *map(describe, tensors))
    if out is not None and overlaps_any([out], executable.allocations, tensors):
        raise Overlapping("`out` may overlap an input")
    return Call(executable, tensors, None if out is None else [out])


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
    shapes = [tuple(layout.shape) for layout in layouts if layout.shape != (0,)]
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
    channels_last = all(_suggests_channels_last(layout.shape, layout.strides) for layout in layouts)
    return dim, shape, dense_strides(shape, _CHANNELS_LAST[len(shape)] if channels_last else None)


def _plan_cat(dim: int, out: Layout | None, *layouts: Layout) -> Executable:
    return _plan(layouts, out, *_joined(dim, layouts))


def _plan_stack(dim: int, out: Layout | None, *layouts: Layout) -> Executable:
    each = layouts[0].shape
    if any(layout.shape != each for layout in layouts):
        raise Declined("the shapes differ")
    dim = _wrap(dim, len(each) + 1)
    parts: list[Layout] = []
    for layout in layouts:
        strides = layout.strides
        strides = (*strides[:dim], each[dim] * strides[dim] if dim < len(each) else 1, *strides[dim:])
        parts.append(layout._replace(shape=(*each[:dim], 1, *each[dim:]), strides=strides))
    _, shape, strides = _joined(dim, parts)
    if dim < len(each):  # torch joins the inputs as they are and splits that dim, which decides the memory format
        strides = _joined(dim, layouts)[2]
        strides = (
            dense_strides(shape) if out or 0 in shape else (*strides[:dim], strides[dim] * each[dim], *strides[dim:])
        )
    return _plan(parts, out, dim, shape, strides)


def _plan(layouts: Sequence[Layout], out: Layout | None, dim: int, shape: Shape, strides: Shape) -> Executable:
    card = card_for(*layouts, out)
    try:
        dtype = reduce(torch.promote_types, dict.fromkeys(layout.format.dtype for layout in layouts))
    except RuntimeError:
        raise Declined("torch does not promote these dtypes") from None
    allocation = allocation_for(out, shape, strides, dtype)
    if out and not torch.can_cast(dtype, allocation.dtype):
        raise Declined(f"{dtype} cannot be cast to the dtype of `out`")
    target, item = out.format if out else Format(dtype), allocation.dtype.itemsize
    targets = [(stride * item,) for stride in allocation.strides]
    step = allocation.strides[dim] * item

    copies, start = [], 0
    for position, layout in enumerate(layouts):
        cast, size = cast_for(layout.format, target), layout.format.dtype.itemsize
        if 0 not in layout.shape:
            axes = merge(map(Axis, layout.shape, [stride * size for stride in layout.strides], targets), by=in_target)
            copies.append(Copy((position,), cast, axes or (Axis(1, size, (item,)),), layout.misalignment, start * step))
            start += layout.shape[dim]
    rows = math.prod(extent for extent, (stride,) in zip(shape, targets, strict=True) if stride > step)
    problem = CopyProblem(tuple(copies), len(layouts), item, out.misalignment if out else 0, rows=rows)
    return Executable(plan_copy(problem, card), layouts[0].device, card.caps, [allocation])
