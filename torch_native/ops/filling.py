"""`fill`, `fill_` and `zero_`."""

from __future__ import annotations

import ctypes
from contextvars import ContextVar
from functools import lru_cache

import torch
from torch import Tensor

from torch_native.drivers.axes import merge
from torch_native.drivers.cache import planned
from torch_native.drivers.copy import plan_copy
from torch_native.drivers.patterns import TARGET, Copy, CopyProblem
from torch_native.expressions.formats import READABLE, WRITABLE, Format
from torch_native.kernels.configs import VECTOR_BYTES, Source
from torch_native.ops.routing import drop_in
from torch_native.ops.tensors import Declined, Layout, caps_for, cast_for, describe, describe_target, shares_storage
from torch_native.runtime.executable import INTERPRETER, Allocation, Call, Executable

Scalar = bool | int | float | complex

converting: ContextVar[bool] = ContextVar("converting", default=False)  # the CPU's own fill is wanted


@drop_in(torch.fill)
def fill(input: Tensor, value: Scalar | Tensor) -> Call:
    """`torch.fill`: a new tensor like `input`, full of a number or of a 0-d tensor's value."""
    layout = describe(input, [])
    executable, inputs, addresses, _, scalars = _call(
        (*layout[:2], (input.dtype, False, False), layout[3], 0), value, None
    )
    return executable, (*inputs, input), addresses, None, scalars  # `input` is listed for autograd's sake


@drop_in(Tensor.fill_)
def fill_(input: Tensor, value: Scalar | Tensor) -> Call:
    """`Tensor.fill_`. A new value compiles nothing, and one on the GPU is read there."""
    return _call(describe_target(input), value, input)


@drop_in(Tensor.zero_)
def zero_(input: Tensor) -> Call:
    """`Tensor.zero_`."""
    return _call(describe_target(input), 0, input)


def _call(layout: Layout, value: Scalar | Tensor, target: Tensor | None) -> Call:
    outputs, dtype = None if target is None else (target,), layout[2][0]
    watched: tuple[Tensor, ...] = ()
    if isinstance(value, Tensor):
        if value.dim():
            raise Declined("the value is not 0-d")
        if value.is_cpu and layout[3] != INTERPRETER:
            watched = (value,)
            value = value.item()
        else:
            # Two rare cases get the value into the right format first: a cast to 8-bit floats, which no kernel
            # has, and a cast out of memory that the fill overwrites.
            differs = (value.dtype, value.is_neg(), value.is_conj()) != layout[2]
            if differs and (dtype not in WRITABLE or (target is not None and shares_storage(value, target))):
                value = value.to(dtype, copy=True)
            addresses: list[int] = []
            return (
                planned(_plan, layout, describe(value, addresses), target is not None),
                (value,),
                addresses,
                outputs,
                None,
            )
    return (
        planned(_plan, layout, None, target is not None),
        watched,
        [],
        outputs,
        _pattern(value, repr(value), *layout[2]),
    )


@lru_cache(maxsize=256, typed=True)
def _pattern(value: Scalar, spelling: str, dtype: torch.dtype, negative: bool, conjugate: bool) -> tuple[int, ...]:
    """A vector full of the value, as two words. The spelling keeps 0.0 and -0.0 apart in the cache."""
    token = converting.set(True)
    try:  # torch converts, and checks the range, if there is more than one element
        elements = torch.empty(2 * VECTOR_BYTES // dtype.itemsize, dtype=dtype, device="cpu").fill_(value)
    finally:
        converting.reset(token)
    elements = -elements if negative else elements
    elements = elements.conj_physical() if conjugate else elements
    return tuple((ctypes.c_uint64 * 2).from_address(elements.data_ptr()))


def _plan(layout: Layout, value: Layout | None, in_place: bool) -> Executable:
    shape, strides, target, device, misalignment = layout
    caps, dtype = caps_for(layout, *([value] if value else [])), target[0]
    if dtype not in READABLE:
        raise Declined(f"there is no kernel that fills {dtype}")
    if not in_place:
        strides = torch.empty_like(torch.empty_strided(shape, strides, device="meta")).stride()
    item = dtype.itemsize
    axes = merge(
        ((extent, 0, stride * item) for extent, stride in zip(shape, strides, strict=True) if stride), by=TARGET
    )
    if value:
        source, target_operand, operands, cast = Source.SCALAR, 1, [0], cast_for(Format(*value[2]), Format(*target))
    else:
        source, target_operand, operands, cast = Source.CONSTANT, 0, [1, 2], None
    copies = () if 0 in shape else (Copy(tuple(operands), cast, axes or ((1, 0, item),), 0, 0),)
    plan = plan_copy(CopyProblem(copies, target_operand, item, misalignment, source), caps)
    return Executable(plan, device, [Allocation(tuple(shape), strides, dtype)])
