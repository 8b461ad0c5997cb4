"""`roll` and `flip`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from math import prod

import numpy as np
import torch
from torch import Tensor

from torch_native.calls.copying import Segment, box_of, layout_like, new_layout, plan_boxes
from torch_native.calls.declaration import Args, Call, Kwargs
from torch_native.calls.examples import images
from torch_native.calls.routing import drop_in
from torch_native.calls.tensors import Layout, as_indices, dense_strides, describe, wrap_dim
from torch_native.drivers.cache import planned
from torch_native.errors import Declined
from torch_native.runtime.executable import Executable

_MOST_ROLLED_DIMS = 12  # each doubles the table


def _examples(dtype: torch.dtype, shifts: bool) -> Iterator[tuple[Args, Kwargs]]:
    for x, dims in product(images(dtype), ([1], [3], [1, 2])):
        yield (x, *[[3] * len(dims)] * shifts, dims), {}


@drop_in(torch.roll, examples=partial(_examples, shifts=True), variants=("default",), exact=True, quiet=True)
def roll(input: Tensor, shifts: int | Sequence[int], dims: int | Sequence[int] = ()) -> Call:
    """`torch.roll`, in one pass over any number of dims."""
    return Call(planned(_plan_roll, describe(input), as_indices(shifts), as_indices(dims)), [input])


@drop_in(torch.flip, examples=partial(_examples, shifts=False), variants=("default",), exact=True, quiet=True)
def flip(input: Tensor, dims: Sequence[int]) -> Call:
    """`torch.flip`."""
    if not isinstance(dims, list | tuple):
        raise Declined("the dims are not a list")
    return Call(planned(_plan_flip, describe(input), as_indices(dims)), [input])


def _plan_flip(source: Layout, dims: tuple[int, ...]) -> Executable:
    flipped, target = {wrap_dim(dim, len(source.shape) or 1) for dim in dims}, layout_like(source)
    if len(flipped) < len(dims):
        raise Declined("a dim is repeated")
    segments = [Segment(n, n - 1, 0, -1) if dim in flipped else Segment(n, 0, 0) for dim, n in enumerate(source.shape)]
    return plan_boxes(target, [source], [box_of(segments, source, target)])


def _plan_roll(source: Layout, shifts: tuple[int, ...], dims: tuple[int, ...]) -> Executable:
    shape, target = source.shape, new_layout(source, source.shape, dense_strides(source.shape))
    if len(shifts) != (len(dims) or 1) or len(set(dims)) > _MOST_ROLLED_DIMS:
        raise Declined("there is not one shift for each dim, or there are very many")
    if prod(shape) <= (not dims):
        return plan_boxes(target, [source], [box_of([Segment(extent, 0, 0) for extent in shape], source, target)])
    if not dims:
        return plan_boxes(target, [source], (box_of(each, source, target) for each in _flat_roll(shape, shifts[0])))
    totals = [0] * len(shape)
    for dim, shift in zip(dims, shifts, strict=True):
        totals[wrap_dim(dim, len(shape))] += shift
    halves = [
        [Segment(by % n, -by % n, 0), Segment(n - by % n, 0, by % n)][not by % n :]
        for n, by in zip(shape, totals, strict=True)
    ]
    return plan_boxes(target, [source], (box_of(each, source, target) for each in product(*halves)))


def _flat_roll(shape: Sequence[int], shift: int) -> Iterator[list[Segment]]:
    """The boxes before the element that comes first, and those from it on. Each set moves by one distance."""
    size = prod(shape)
    first = -shift % size
    corner = list(map(int, np.unravel_index(first, shape)))
    for dim, at in enumerate(corner):
        after = at + (dim < len(shape) - 1)
        for start, stop, distance in ((0, at, size - first), (after, shape[dim], -first)):
            ranges = [*((each, 1) for each in corner[:dim]), (start, stop - start), *((0, n) for n in shape[dim + 1 :])]
            *outer, last = (Segment(length, begin, begin) for begin, length in ranges)
            yield [*outer, last._replace(target=last.target + distance)]
