"""`fill`, `fill_` and `zero_`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import cast

import torch
from torch import Tensor

from torch_native.dispatch.arguments import Args, Kwargs
from torch_native.dispatch.call import Call
from torch_native.dispatch.declaration import Selection
from torch_native.dispatch.overloads import Overload, Takeover, overloads
from torch_native.dispatch.routing import declare
from torch_native.errors import Declined
from torch_native.ir.formats import Format
from torch_native.ops.copies.problem import Box, constant_words, plan_boxes
from torch_native.ops.examples import matrices
from torch_native.ops.layouts import Layout, describe, has_shared_elements, layout_like
from torch_native.ops.outputs import as_it_is, overlaps
from torch_native.planning.cache import planned
from torch_native.runtime.devices import INTERPRETER
from torch_native.runtime.executable import Executable


def _examples(dtype: torch.dtype, value: Args = (1,)) -> Iterator[tuple[Args, Kwargs]]:
    for x in matrices(dtype)[::11]:
        for view in (x, x[:, 1:], x[:, : x.shape[1] // 2]):
            yield (view, *value), {}


def _filled(input: Tensor, value: complex | Tensor = 0) -> Tensor:
    return cast(Tensor, torch.ops.torch_native.fill(input, value))


def _in_place(*names: str) -> list[Overload]:
    return [Overload(name, Takeover.KERNEL_WHEN_READY, functional=_filled) for name in names]


# ATen's dense fill is already at the memory limit, so these are not overridden by default.
@declare(
    torch.fill,
    overloads("fill.Scalar", "fill.Tensor", takeover=Takeover.KERNEL_WHEN_READY),
    _examples,
    selection=Selection.ON_REQUEST,
)
def fill(input: Tensor, value: complex | Tensor) -> Call:
    """`torch.fill`: a new tensor like `input`, full of a number or of a 0-d tensor's value."""
    return _call(describe(input)._replace(format=Format(input.dtype), misalignment=0), value, None)


@declare(Tensor.fill_, _in_place("fill_.Scalar", "fill_.Tensor"), _examples, selection=Selection.ON_REQUEST)
def fill_(input: Tensor, value: complex | Tensor) -> Call:
    """`Tensor.fill_`. A new value compiles nothing, and one on the GPU is read there."""
    return _call(describe(input), value, input)


@declare(Tensor.zero_, _in_place("zero_"), partial(_examples, value=()), selection=Selection.ON_REQUEST)
def zero_(input: Tensor) -> Call:
    """`Tensor.zero_`."""
    return _call(describe(input), 0, input)


def _call(layout: Layout, value: complex | Tensor, target: Tensor | None) -> Call:
    outputs = None if target is None else [target]
    in_place = target is not None
    if isinstance(value, Tensor) and value.dim():
        raise Declined("the value is not 0-d")
    if isinstance(value, Tensor) and not (value.is_cpu and layout.device != INTERPRETER):
        is_overwritten = target is not None and overlaps(target, as_it_is(target), value)
        if is_overwritten and describe(value).format != layout.format:  # the fill would change it
            value = value.to(layout.format.dtype, copy=True)
        return Call(planned(_plan, layout, describe(value), in_place), [value], outputs)

    executable = planned(_plan, layout, None, in_place)
    number = value.item() if isinstance(value, Tensor) else value
    return Call(executable, [], outputs, constant_words(number, layout.format), repeatable=number is value)


def _plan(layout: Layout, value: Layout | None, in_place: bool) -> Executable:
    if in_place and value and has_shared_elements(layout):  # torch takes this for a copy, and refuses it
        raise Declined("the tensor has elements that share memory")
    target = layout if in_place else layout_like(layout)
    distinct = [
        extent if stride else min(extent, 1) for extent, stride in zip(target.shape, target.strides, strict=True)
    ]
    return plan_boxes(target, [value] if value else [], [Box(0 if value else None, distinct, [0] * len(distinct))])
