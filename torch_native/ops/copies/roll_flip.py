"""`roll` and `flip`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from math import prod

import torch
from torch import Tensor

from torch_native.dispatch.arguments import Args, Kwargs
from torch_native.dispatch.call import Call
from torch_native.dispatch.declaration import Route
from torch_native.dispatch.overloads import Callers, Overload, Takeover
from torch_native.dispatch.routing import declare
from torch_native.errors import Declined
from torch_native.ir.domain import dense_strides
from torch_native.ops.arguments import as_indices, wrap_dim
from torch_native.ops.copies.problem import Interval, box_of, plan_boxes
from torch_native.ops.examples import images
from torch_native.ops.layouts import Layout, describe, layout_like, new_layout
from torch_native.planning.cache import planned
from torch_native.runtime.executable import Executable

_MOST_ROLLED_DIMS = 12  # each doubles the table
_EXAMPLE_DIMS = ([1], [3], [1, 2])


def _roll_examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for x, dims in product(images(dtype), _EXAMPLE_DIMS):
        yield (x, [3] * len(dims), dims), {}


def _flip_examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for x, dims in product(images(dtype), _EXAMPLE_DIMS):
        yield (x, dims), {}


_ROLL = Overload("roll", Takeover.KERNEL_WHEN_READY, Callers.TORCH_TOO)
_FLIP = Overload("flip", Takeover.KERNEL_WHEN_READY, Callers.TORCH_TOO)


@declare(torch.roll, [_ROLL], _roll_examples, route=Route.THROUGH_TORCH)
def roll(input: Tensor, shifts: int | Sequence[int], dims: int | Sequence[int] = ()) -> Call:
    """`torch.roll`, in one pass over any number of dims."""
    return Call(planned(_plan_roll, describe(input), as_indices(shifts), as_indices(dims)), [input])


@declare(torch.flip, [_FLIP], _flip_examples, route=Route.THROUGH_TORCH)
def flip(input: Tensor, dims: Sequence[int]) -> Call:
    """`torch.flip`."""
    if not isinstance(dims, list | tuple):
        raise Declined("the dims are not a list")
    return Call(planned(_plan_flip, describe(input), as_indices(dims)), [input])


def _plan_flip(source: Layout, dims: tuple[int, ...]) -> Executable:
    flipped = {wrap_dim(dim, len(source.shape) or 1) for dim in dims}
    if len(flipped) < len(dims):
        raise Declined("a dim is repeated")
    intervals = [
        Interval(extent, source=extent - 1, target=0, step=-1) if dim in flipped else Interval.whole(extent)
        for dim, extent in enumerate(source.shape)
    ]
    target = layout_like(source)
    return plan_boxes(target, [source], [box_of(intervals, source, target)])


def _plan_roll(source: Layout, shifts: tuple[int, ...], dims: tuple[int, ...]) -> Executable:
    if len(shifts) != (len(dims) or 1) or len(set(dims)) > _MOST_ROLLED_DIMS:
        raise Declined("there is not one shift for each dim, or there are very many")
    shape = source.shape
    boxes: Iterable[Sequence[Interval]]
    size = prod(shape)
    if dims and size:
        boxes = _rolled_along(shape, shifts, dims)
    elif size > 1:
        boxes = _rolled_flat(shape, shifts[0])
    else:
        boxes = [list(map(Interval.whole, shape))]
    target = new_layout(source, shape, dense_strides(shape))
    return plan_boxes(target, [source], (box_of(intervals, source, target) for intervals in boxes))


def _rolled_along(shape: Sequence[int], shifts: Sequence[int], dims: Sequence[int]) -> Iterator[Sequence[Interval]]:
    """Each dim is the part that wraps around, if there is one, and then the rest."""
    totals = [0] * len(shape)
    for dim, shift in zip(dims, shifts, strict=True):
        totals[wrap_dim(dim, len(shape))] += shift
    by_dim = []
    for extent, total in zip(shape, totals, strict=True):
        shift = total % extent
        wrapped = Interval(shift, source=extent - shift, target=0)
        rest = Interval(extent - shift, source=0, target=shift)
        by_dim.append([wrapped, rest] if shift else [rest])
    return product(*by_dim)


def _rolled_flat(shape: Sequence[int], shift: int) -> Iterator[Sequence[Interval]]:
    """The boxes before the element that comes first, and those from it on. Each set moves by one distance.

    The target is contiguous, so that distance can be added along its last dim.
    """
    size = prod(shape)
    first = -shift % size
    corner = [first // stride % extent for extent, stride in zip(shape, dense_strides(shape), strict=True)]

    def box(dim: int, start: int, stop: int, distance: int) -> list[Interval]:
        intervals = [Interval(1, index, index) for index in corner[:dim]]
        intervals.append(Interval(stop - start, start, start))
        intervals += map(Interval.whole, shape[dim + 1 :])
        intervals[-1] = intervals[-1]._replace(target=intervals[-1].target + distance)
        return intervals

    for dim, index in enumerate(corner):
        is_last = dim == len(shape) - 1  # where the first element itself belongs
        yield box(dim, 0, index, distance=size - first)
        yield box(dim, index if is_last else index + 1, shape[dim], distance=-first)
