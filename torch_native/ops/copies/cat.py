"""`cat` and `stack`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import product

import torch
from torch import Tensor

from torch_native.dispatch.arguments import Args, Kwargs
from torch_native.dispatch.call import Call
from torch_native.dispatch.overloads import Takeover, overloads
from torch_native.dispatch.routing import declare
from torch_native.errors import Declined, Overlapping
from torch_native.ir.domain import dense_strides
from torch_native.ir.symbols import pinned
from torch_native.ops.arguments import as_index, wrap_dim
from torch_native.ops.copies.problem import Box, plan_boxes
from torch_native.ops.examples import batches, matrices, meta
from torch_native.ops.layouts import Layout, describe, dim_order_for, meta_tensor, new_layout
from torch_native.ops.outputs import allocation_for, overlaps_any
from torch_native.planning.cache import planned
from torch_native.runtime.executable import Executable

Shape = tuple[int, ...]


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


@declare(torch.cat, overloads("cat", "cat.out", takeover=Takeover.KERNEL_WHEN_READY), _examples)
def cat(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Call:
    """`torch.cat`. Inputs are read where they are, whatever their strides and dtypes."""
    return _call(_plan_cat, tensors, dim, out)


@declare(torch.stack, overloads("stack", "stack.out", takeover=Takeover.KERNEL_WHEN_READY), _examples)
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


def _joined(dim: int, layouts: Sequence[Layout]) -> tuple[int, Shape, Shape]:
    """The wrapped dim, and the shape and strides of a cat. Inputs of shape (0,) are exempt from the checks."""
    shapes = [tuple(layout.shape) for layout in layouts if layout.shape != (0,)]
    if not shapes:
        return 0, (0,), (1,)
    first = shapes[0]
    dim = wrap_dim(dim, len(first))
    before = first[:dim]
    after = first[dim + 1 :]
    if any(len(shape) != len(first) or shape[:dim] != before or shape[dim + 1 :] != after for shape in shapes):
        raise Declined("the shapes do not match")
    shape = (*before, sum([shape[dim] for shape in shapes]), *after)
    return dim, shape, dense_strides(shape, dim_order_for(*layouts) if len(shapes) == len(layouts) else None)


def _plan_cat(dim: int, out: Layout | None, *layouts: Layout) -> Executable:
    return _plan(layouts, out, *_joined(dim, layouts))


def _plan_stack(dim: int, out: Layout | None, *layouts: Layout) -> Executable:
    each = layouts[0].shape
    if any(layout.shape != each for layout in layouts):
        raise Declined("the shapes differ")
    dim = wrap_dim(dim, len(each) + 1)
    parts: list[Layout] = []
    for layout in layouts:
        new_stride = each[dim] * layout.strides[dim] if dim < len(each) else 1  # that of `unsqueeze`
        strides = (*layout.strides[:dim], new_stride, *layout.strides[dim:])
        parts.append(layout._replace(shape=(*each[:dim], 1, *each[dim:]), strides=strides))
    _, shape, strides = _joined(dim, parts)
    if dim < len(each):  # torch joins the inputs as they are and splits that dim, which decides the memory format
        _, joined_shape, joined_strides = _joined(dim, layouts)
        if out or 0 in shape or joined_strides == dense_strides(joined_shape):
            strides = dense_strides(shape)
        else:
            strides = _split_strides(joined_shape, joined_strides, shape)
    return _plan(parts, out, dim, shape, strides)


def _split_strides(joined_shape: Shape, joined_strides: Shape, shape: Shape) -> Shape:
    return meta_tensor(joined_shape, joined_strides).view(list(map(pinned, shape))).stride()


def _plan(layouts: Sequence[Layout], out: Layout | None, dim: int, shape: Shape, strides: Shape) -> Executable:
    try:
        dtype = reduce(torch.promote_types, dict.fromkeys(layout.format.dtype for layout in layouts))
    except RuntimeError:
        raise Declined("torch does not promote these dtypes") from None
    allocation = allocation_for(out, shape, strides, dtype)
    if out and not torch.can_cast(dtype, allocation.dtype):
        raise Declined(f"{dtype} cannot be cast to the dtype of `out`")
    target = out._replace(shape=shape, strides=allocation.strides) if out else new_layout(layouts[0], *allocation)
    boxes = []
    start = 0
    for position, layout in enumerate(layouts):
        if 0 not in layout.shape:
            boxes.append(Box(position, layout.shape, layout.strides, 0, start * target.strides[dim]))
            start += layout.shape[dim]
    return plan_boxes(target, layouts, boxes)
