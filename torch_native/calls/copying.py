"""What all copies share: boxes of the target and where each comes from in, a problem out."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import prod
from numbers import Number
from operator import mul
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_native.calls.outputs import is_dense
from torch_native.calls.override import wants_the_cpu
from torch_native.calls.tensors import Layout, card_for, cast_for
from torch_native.drivers.copy import plan_copy
from torch_native.errors import Declined
from torch_native.expressions.formats import READABLE, Format
from torch_native.plans.axes import Axis, in_target, merge
from torch_native.plans.configs import VECTOR_BYTES
from torch_native.plans.problems import Copy, CopyProblem
from torch_native.runtime.executable import Allocation, Executable

Shape = tuple[int, ...]
_CHANNELS_LAST = {4: (1, 3, 2, 0), 5: (1, 4, 3, 2, 0)}  # the dims, innermost first


class Box(NamedTuple):
    """A part of the target, and a view of an input that has its shape. Strides and offsets count elements."""

    input: int | None  # its position, or None for the call's constant
    shape: Sequence[int]
    strides: Sequence[int]  # negative along a reversed dim
    offset: int = 0
    target_offset: int = 0


class Segment(NamedTuple):
    """A box's range along one dim."""

    length: int
    source: int  # the input's index at its start
    target: int
    step: int = 1  # of the input's index: also -1 to reverse, or 0 to repeat


def box_of(segments: Sequence[Segment], source: Layout | None, target: Layout) -> Box:
    """From the only input, or from the constant."""
    lengths, sources, targets, steps = zip(*segments, strict=True) if segments else [()] * 4
    strides = source.strides if source else [0] * len(segments)
    offsets = sum(map(mul, sources, strides)), sum(map(mul, targets, target.strides))
    return Box(source and 0, lengths, list(map(mul, steps, strides)), *offsets)


def plan_boxes(target: Layout, inputs: Sequence[Layout], boxes: Iterable[Box]) -> Executable:
    """The boxes cover the target. The call's scalars are the constant, if one of them takes it."""
    card, dtype = card_for(target, *inputs), target.format.dtype
    if dtype not in READABLE:
        raise Declined(f"there is no kernel that writes {dtype}")
    item, boxes = dtype.itemsize, [box for box in boxes if 0 not in box.shape]
    targets, casts = (
        [(stride * item,) for stride in target.strides],
        [cast_for(each.format, target.format) for each in inputs],
    )
    copies = []
    for position, shape, strides, offset, target_offset in boxes:
        source = inputs[position or 0] if inputs else target  # a constant joins the first input's launch
        size, cast = source.format.dtype.itemsize, casts[position or 0] if inputs else None
        axes = merge(map(Axis, shape, [stride * size for stride in strides], targets), by=in_target)
        axes = axes or (Axis(1, 0 if position is None else size, (item,)),)
        copies.append(Copy(position, cast, axes, source.misalignment, offset * size, target_offset * item))

    extents = zip(target.shape, target.strides, *(box.shape for box in boxes), strict=True)
    cut = max((stride for extent, stride, *parts in extents if parts and min(parts) < extent), default=0)
    rows = prod(extent for extent, stride in zip(target.shape, target.strides, strict=True) if stride > cut > 0)
    constant = (len(inputs) + 1, len(inputs) + 2)
    problem = CopyProblem(tuple(copies), len(inputs), item, target.misalignment, rows, constant)
    return Executable(
        plan_copy(problem, card), target.device, card.caps, [Allocation(target.shape, target.strides, dtype)]
    )


def new_layout(like: Layout, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype | None = None) -> Layout:
    """That of a tensor which the call allocates."""
    return Layout(tuple(shape), tuple(strides), Format(dtype or like.format.dtype), like.device, 0, like.context)


def layout_like(like: Layout, memory_format: Any = None, dtype: torch.dtype | None = None) -> Layout:
    """That of `torch.empty_like`."""
    if (memory_format is None or memory_format is torch.preserve_format) and is_dense(like) and 0 not in like.shape:
        return new_layout(like, like.shape, like.strides, dtype)  # the meta kernel would change a dim of size 1's
    try:
        made = torch.empty_like(
            torch.empty_strided(like.shape, like.strides, device="meta"), memory_format=memory_format
        )
    except (RuntimeError, TypeError):
        raise Declined(f"the tensor cannot have the memory format {memory_format}") from None
    return new_layout(like, like.shape, made.stride(), dtype)


def suggested_order(layout: Layout) -> Shape | None:
    """The dims of channels_last, innermost first, if the layout suggests that format.

    This is torch's rule: strides rise in that order, and not only because every dim but the batch has one element.
    """
    shape, strides, least = layout.shape, layout.strides, 0
    if len(shape) not in _CHANNELS_LAST or 0 in shape or not strides[1]:
        return None
    for dim in _CHANNELS_LAST[len(shape)]:
        if strides[dim] < least or (dim == 0 and least == strides[1]):
            return None
        least = strides[dim] * shape[dim]
    return _CHANNELS_LAST[len(shape)]


def constant_words(value: Any, target: Format) -> tuple[int, ...]:
    """A vector full of a number, as two words."""
    if not isinstance(value, Number | np.generic):
        raise Declined(f"the value is a {type(value).__name__}")
    return _constant_words(value, repr(value), target)


@lru_cache(maxsize=256, typed=True)
def _constant_words(value: Any, spelling: str, target: Format) -> tuple[int, ...]:
    """The spelling keeps 0.0 and -0.0 apart in the cache."""
    token = wants_the_cpu.set(True)
    try:  # torch converts, and checks the range, if there is more than one element
        elements = torch.empty(2 * VECTOR_BYTES // target.dtype.itemsize, dtype=target.dtype, device="cpu").fill_(value)
        elements = -elements if target.negative else elements
        elements = elements.conj_physical() if target.conjugate else elements
    except (RuntimeError, TypeError, OverflowError) as error:
        raise Declined(f"the value is not one of {target.dtype}") from error
    finally:
        wants_the_cpu.reset(token)
    return tuple((ctypes.c_uint64 * 2).from_address(elements.data_ptr()))
