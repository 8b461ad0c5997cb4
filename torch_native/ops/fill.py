"""`fill`, `fill_` and `zero_`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_native.calls.copying import Box, constant_words, layout_like, plan_boxes
from torch_native.calls.declaration import Args, Call, Kwargs
from torch_native.calls.examples import matrices
from torch_native.calls.outputs import as_it_is, has_shared_elements, overlaps
from torch_native.calls.routing import drop_in
from torch_native.calls.tensors import Layout, describe
from torch_native.drivers.cache import planned
from torch_native.errors import Declined
from torch_native.expressions.formats import Format
from torch_native.runtime.devices import INTERPRETER
from torch_native.runtime.executable import Executable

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
        is_overwritten = target is not None and overlaps(target, as_it_is(target), value)
        if is_overwritten and describe(value).format != layout.format:  # the fill would change it
            value = value.to(layout.format.dtype, copy=True)
        return Call(planned(_plan, layout, describe(value), in_place), [value], outputs)

    executable, number = planned(_plan, layout, None, in_place), value.item() if isinstance(value, Tensor) else value
    return Call(executable, [], outputs, constant_words(number, layout.format), repeatable=number is value)


def _plan(layout: Layout, value: Layout | None, in_place: bool) -> Executable:
    if in_place and value and has_shared_elements(layout):  # torch takes this for a copy, and refuses it
        raise Declined("the tensor has elements that share memory")
    target = layout if in_place else layout_like(layout)
    distinct = [
        extent if stride else min(extent, 1) for extent, stride in zip(target.shape, target.strides, strict=True)
    ]
    return plan_boxes(target, [value] if value else [], [Box(value and 0, distinct, [0] * len(distinct))])
