"""`fill`, `fill_` and `zero_`."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from functools import lru_cache, partial
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_native.calls.declaration import Args, Call, Kwargs
from torch_native.calls.examples import matrices
from torch_native.calls.outputs import as_it_is, has_shared_elements, overlaps
from torch_native.calls.override import wants_the_cpu
from torch_native.calls.routing import drop_in
from torch_native.calls.tensors import Layout, card_for, cast_for, describe
from torch_native.drivers.cache import planned
from torch_native.drivers.copy import plan_copy
from torch_native.errors import Declined
from torch_native.expressions.formats import READABLE, WRITABLE, Format
from torch_native.plans.axes import Axis, in_target, merge
from torch_native.plans.configs import VECTOR_BYTES, Source
from torch_native.plans.problems import Copy, CopyProblem
from torch_native.runtime.devices import INTERPRETER
from torch_native.runtime.executable import Allocation, Executable

Scalar = bool | int | float | complex


def _examples(dtype: torch.dtype, value: Args = (1,)) -> Iterator[tuple[Args, Kwargs]]:
    for x in matrices(dtype)[::11]:
        for view in (x, x[:, 1:], x[:, : x.shape[1] // 2]):
            yield (view, *value), {}


def _filled(input: Tensor, value: Any = 0) -> Any:
    return torch.ops.torch_native.fill(input, value)


# ATen's dense fill is already at the memory limit, so these are not overridden by default.
@drop_in(torch.fill, examples=_examples, variants=("Scalar", "Tensor"), exact=True, overrides=False)
def fill(input: Tensor, value: Scalar | Tensor) -> Call:
    """`torch.fill`: a new tensor like `input`, full of a number or of a 0-d tensor's value."""
    return _call(describe(input)._replace(format=Format(input.dtype), misalignment=0), value, None)


@drop_in(
    Tensor.fill_, examples=_examples, variants=("Scalar", "Tensor"), functional=_filled, exact=True, overrides=False
)
def fill_(input: Tensor, value: Scalar | Tensor) -> Call:
    """`Tensor.fill_`. A new value compiles nothing, and one on the GPU is read there."""
    return _call(describe(input), value, input)


@drop_in(
    Tensor.zero_,
    examples=partial(_examples, value=()),
    variants=("default",),
    functional=_filled,
    exact=True,
    overrides=False,
)
def zero_(input: Tensor) -> Call:
    """`Tensor.zero_`."""
    return _call(describe(input), 0, input)


def _call(layout: Layout, value: Scalar | Tensor, target: Tensor | None) -> Call:
    outputs, in_place = None if target is None else [target], target is not None
    if isinstance(value, Tensor) and value.dim():
        raise Declined("the value is not 0-d")
    if isinstance(value, Tensor) and not (value.is_cpu and layout.device != INTERPRETER):
        # Two rare cases get the value into the right format first: a cast to 8-bit floats, which no kernel
        # has, and a cast out of memory that the fill overwrites.
        is_overwritten = target is not None and overlaps(target, as_it_is(target), value)
        if describe(value).format != layout.format and (layout.format.dtype not in WRITABLE or is_overwritten):
            value = value.to(layout.format.dtype, copy=True)
        return Call(planned(_plan, layout, describe(value), in_place), [value], outputs)

    executable, number = planned(_plan, layout, None, in_place), value.item() if isinstance(value, Tensor) else value
    if not isinstance(number, Number | np.generic):
        raise Declined(f"the value is a {type(number).__name__}")
    return Call(executable, [], outputs, _pattern(number, repr(number), layout.format), repeatable=number is value)


@lru_cache(maxsize=256, typed=True)
def _pattern(value: Scalar, spelling: str, target: Format) -> tuple[int, ...]:
    """A vector full of the value, as two words. The spelling keeps 0.0 and -0.0 apart in the cache."""
    token = wants_the_cpu.set(True)
    try:  # torch converts, and checks the range, if there is more than one element
        elements = torch.empty(2 * VECTOR_BYTES // target.dtype.itemsize, dtype=target.dtype, device="cpu").fill_(value)
    except (RuntimeError, TypeError, OverflowError) as error:
        raise Declined(f"the value is not one of {target.dtype}") from error
    finally:
        wants_the_cpu.reset(token)
    elements = -elements if target.negative else elements
    elements = elements.conj_physical() if target.conjugate else elements
    return tuple((ctypes.c_uint64 * 2).from_address(elements.data_ptr()))


def _plan(layout: Layout, value: Layout | None, in_place: bool) -> Executable:
    card, shape, strides, dtype = card_for(layout, value), layout.shape, layout.strides, layout.format.dtype
    if dtype not in READABLE:
        raise Declined(f"there is no kernel that fills {dtype}")
    if in_place and value and has_shared_elements(layout):  # torch takes this for a copy, and refuses it
        raise Declined("the tensor has elements that share memory")
    if not in_place:
        strides = torch.empty_like(torch.empty_strided(shape, strides, device="meta")).stride()
    item = dtype.itemsize
    axes = [Axis(extent, 0, (stride * item,)) for extent, stride in zip(shape, strides, strict=True) if stride]
    if value:
        source, target, operands, cast = Source.SCALAR, 1, [0], cast_for(value.format, layout.format)
    else:
        source, target, operands, cast = Source.CONSTANT, 0, [1, 2], None
    copy = Copy(tuple(operands), cast, merge(axes, by=in_target) or (Axis(1, 0, (item,)),), 0, 0)
    plan = plan_copy(CopyProblem(() if 0 in shape else (copy,), target, item, layout.misalignment, source), card)
    return Executable(plan, layout.device, card.caps, [Allocation(tuple(shape), strides, dtype)])
