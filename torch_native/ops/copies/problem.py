"""What all copies share: boxes of the target and where each comes from in, a problem out."""

from __future__ import annotations

import ctypes
import numbers
from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np
import torch

from torch_native.dispatch.override import wants_the_cpu
from torch_native.errors import Declined
from torch_native.ir.axes import TARGET, Axis, merge
from torch_native.ir.formats import READABLE, Format, cast_between
from torch_native.ir.limits import VECTOR_BYTES
from torch_native.ir.problems import Copy, CopyProblem
from torch_native.ir.programs import Cast
from torch_native.ir.symbols import pinned
from torch_native.ops.layouts import Layout, card_for
from torch_native.planning.copy.driver import plan_copy
from torch_native.runtime.executable import Allocation, Executable


class Box(NamedTuple):
    """A part of the target, and a view of an input that has its shape. Strides and offsets count elements."""

    input: int | None  # its position, or None for the call's constant
    shape: Sequence[int]
    strides: Sequence[int]  # negative along a reversed dim
    offset: int = 0
    target_offset: int = 0


class Interval(NamedTuple):
    """What a box covers of one dim."""

    length: int
    source: int  # the input's index at its start
    target: int
    step: int = 1  # of the input's index: also -1 to reverse, or 0 to repeat

    @classmethod
    def whole(cls, extent: int) -> Interval:
        return cls(extent, 0, 0)


def box_of(intervals: Sequence[Interval], source: Layout | None, target: Layout) -> Box:
    """From the only input, or from the constant. There is an interval for each dim."""
    shape = []
    strides = []
    offset = target_offset = 0
    for dim, interval in enumerate(intervals):
        stride = source.strides[dim] if source else 0
        shape.append(interval.length)
        strides.append(interval.step * stride)
        offset += interval.source * stride
        target_offset += interval.target * target.strides[dim]
    return Box(0 if source else None, shape, strides, offset, target_offset)


def plan_boxes(target: Layout, inputs: Sequence[Layout], boxes: Iterable[Box]) -> Executable:
    """The boxes cover the target. The call's scalars are the constant, if one of them takes it."""
    card = card_for(target, *inputs)
    dtype = target.format.dtype
    if dtype not in READABLE:
        raise Declined(f"there is no kernel that writes {dtype}")
    sources = inputs or [target]  # a constant joins the first input's launch
    casts = [_cast_between(source.format, target.format) for source in sources]
    boxes = [box for box in boxes if 0 not in box.shape]
    problem = CopyProblem(
        copies=tuple([_copy_of(box, sources[box.input or 0], casts[box.input or 0], target) for box in boxes]),
        target=len(inputs),
        item=dtype.itemsize,
        misalignment=target.misalignment,
        rows=_turns(target, boxes),
        constant=(len(inputs) + 1, len(inputs) + 2),
    )
    return Executable(
        plan_copy(problem, card), target.device, card.caps, [Allocation(target.shape, target.strides, dtype)]
    )


def _cast_between(source: Format, target: Format) -> Cast | None:
    if source.dtype not in READABLE:
        raise Declined(f"there is no kernel that copies {source.dtype} to {target.dtype}")
    return cast_between(source, target)


def _copy_of(box: Box, source: Layout, cast: Cast | None, target: Layout) -> Copy:
    source_item = source.format.dtype.itemsize
    item = target.format.dtype.itemsize
    by_dim = zip(box.shape, box.strides, target.strides, strict=True)
    axes = merge([Axis(extent, (stride * source_item, step * item)) for extent, stride, step in by_dim], by=TARGET)
    if not axes:
        axes = (Axis(1, (0 if box.input is None else source_item, item)),)
    return Copy(box.input, cast, axes, source.misalignment, box.offset * source_item, box.target_offset * item)


def _turns(target: Layout, boxes: Sequence[Box]) -> int:
    """How often the boxes take turns in the target's memory: once for each index outside the outermost dim they cut."""
    cut_stride = 0
    for dim, extents in enumerate(zip(*[box.shape for box in boxes], strict=True)):
        if min(extents) < target.shape[dim]:
            cut_stride = max(cut_stride, target.strides[dim])
    if not cut_stride:
        return 1
    return prod([extent for extent, stride in zip(target.shape, target.strides, strict=True) if stride > cut_stride])


def constant_words(value: object, target: Format) -> tuple[int, ...]:
    """A vector full of a number, as two words."""
    if not isinstance(value, numbers.Number | np.generic):
        raise Declined(f"the value is a {type(value).__name__}")
    return _constant_words(pinned(value), repr(value), target)


@lru_cache(maxsize=256, typed=True)
def _constant_words(value: complex, spelling: str, target: Format) -> tuple[int, ...]:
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
