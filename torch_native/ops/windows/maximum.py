"""Max pooling.

An index is `line * pitch + column`. Torch's have the width of the input as their pitch. Where only our backward pass
reads them, they are **compact**: the pitch is the width of a window, and the lowest byte tells its elements apart.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from torch_native.dispatch.arguments import Args, Kwargs
from torch_native.dispatch.call import Call
from torch_native.dispatch.declaration import Backward, Derivative, Lowered, Route
from torch_native.dispatch.gradients import needs_gradients
from torch_native.dispatch.overloads import Overload, Takeover, overloads
from torch_native.dispatch.routing import declare
from torch_native.errors import Declined
from torch_native.ir.functions import isnan
from torch_native.ir.monoids import Max, Pair, Sum
from torch_native.ir.reduction import Reduction
from torch_native.ir.values import Value, where
from torch_native.ops.arguments import as_indices
from torch_native.ops.layouts import Layout, describe, dim_order_for
from torch_native.ops.outputs import Out, outs_of
from torch_native.ops.windows.pooling import Pooling, pooled_examples, pooling_examples
from torch_native.ops.windows.problem import (
    Coordinates,
    Gather,
    Sizes,
    plan_gather,
    planes_of,
    require_floats,
    window_call,
)
from torch_native.ops.windows.spans import Pool, window_size
from torch_native.planning.cache import planned
from torch_native.runtime.executable import Executable
from torch_native.torch_private import suggest_memory_format

aten = torch.ops.aten
COMPACT = torch.uint8
COMPACT_VALUES = 256


def _index_of(element: Coordinates, spans: Sequence[Pool], dtype: torch.dtype) -> Value:
    line, column = element
    _, width = spans
    return (line * width.size + column) & (COMPACT_VALUES - 1) if dtype == COMPACT else line * width.length + column


@dataclass
class FirstMaximum(Reduction):
    """With the index of the last NaN, or else of the first maximum. Taps come in order."""

    stored_index: torch.dtype

    @property
    def fields(self) -> tuple[torch.dtype, ...]:
        return self.compute_dtype, self.index_dtype

    @property
    def outputs(self) -> tuple[torch.dtype, ...]:
        return self.dtype, self.stored_index

    def identity(self) -> tuple[float, float]:
        return -math.inf, -1

    def load(self, x: Value, *, tap: Coordinates, spans: Sequence[Pool]) -> Pair:  # type: ignore[override]
        return x, _index_of(tap, spans, self.stored_index)

    def combine(self, a: Pair, b: Pair) -> Pair:
        takes_b = (b[0] > a[0]) | isnan(b[0]) | (a[1] < 0)
        return where(takes_b, b[0], a[0]), where(takes_b, b[1], a[1])


@dataclass
class MaximumGradient(Sum):
    stored_index: torch.dtype

    def load(  # type: ignore[override]
        self, gradient: Value, *, output: Coordinates, spans: Sequence[Pool], saved: Value
    ) -> Value:
        return where(saved.to(self.index_dtype) == _index_of(output, spans, self.stored_index), gradient, 0)


def _window_area(pooling: Pooling) -> int:
    by_dim = zip(pooling.kernel, pooling.dilation, strict=True)
    return math.prod([window_size(*each) for each in by_dim])  # Dynamo needs a list


def _require_room(pooling: Pooling, index_dtype: torch.dtype | None) -> None:
    if index_dtype not in (None, torch.int64) and (index_dtype != COMPACT or _window_area(pooling) > COMPACT_VALUES):
        raise Declined(f"the indices cannot be {index_dtype}")


def _plan(
    x: Layout, outs: Sequence[Layout], pooling: Pooling, index_dtype: torch.dtype | None, rank: int
) -> Executable:
    require_floats(x)
    _require_room(pooling, index_dtype)
    reduction = FirstMaximum(index_dtype) if index_dtype else Max()
    return plan_gather(Gather(reduction, pooling.spans(x.shape), dim_order_for(x)), [x], outs, rank)


def _plan_backward(
    gradient: Layout, indices: Layout, like: Layout, shape: Sequence[int], pooling: Pooling
) -> Executable:
    """The result has this shape, and the format of `like`."""
    require_floats(gradient)
    _require_room(pooling, indices.format.dtype)
    if tuple(gradient.shape[:-2]) != tuple(shape[:-2]):
        raise Declined("the gradient does not fit the input")
    gather = Gather(MaximumGradient(indices.format.dtype), pooling.spans(shape), dim_order_for(like), is_backward=True)
    return plan_gather(gather, [gradient, indices])


# ATen's two ops.


def _backward_examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for gradient, x, sizes in pooled_examples(dtype):
        yield (gradient, x, *sizes, 1, False, gradient.long()), {}


@declare(aten.max_pool2d_with_indices_backward, overloads("max_pool2d_with_indices_backward"), _backward_examples)
def _max_pool2d_with_indices_backward(
    gradient: Tensor,
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    indices: Tensor,
) -> Call:
    layout = planes_of(x)
    if (gradient.dtype, gradient.device, indices.dtype) != (x.dtype, x.device, torch.int64):
        raise Declined("the gradient or the indices do not fit the input")
    pooling = Pooling.of(2, kernel_size, stride, padding, dilation, ceil_mode)
    executable = planned(_plan_backward, describe(gradient), describe(indices), layout, tuple(layout.shape), pooling)
    return Call(executable, [gradient, indices])


@declare(
    aten.max_pool2d_with_indices, overloads("max_pool2d_with_indices", "max_pool2d_with_indices.out"), pooling_examples
)
def _max_pool2d_with_indices(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    *,
    out: Out = None,
) -> Call:
    pooling = Pooling.of(2, kernel_size, stride, padding, dilation, ceil_mode)
    outs = outs_of(out)
    executable = planned(_plan, planes_of(input), tuple(map(describe, outs)), pooling, torch.int64, 2)
    return window_call(executable, [input], outs)


# Our own two, which save neither the input nor more than a byte for each index.


def _backward_in_torch(
    gradient: Tensor,
    indices: Tensor,
    shape: Sequence[int],
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> Tensor:
    x = torch.empty(shape, dtype=gradient.dtype, device=gradient.device, memory_format=suggest_memory_format(indices))
    if indices.dtype == COMPACT:
        pitch = window_size(kernel[1], dilation[1])
        top = torch.arange(indices.size(-2), device=indices.device).unsqueeze(1) * stride[0] - padding[0]
        left = torch.arange(indices.size(-1), device=indices.device) * stride[1] - padding[1]
        inside = (indices - (top * pitch + left)) % COMPACT_VALUES
        indices = (top + inside // pitch) * shape[-1] + left + inside % pitch
    found: Tensor = aten.max_pool2d_with_indices_backward(
        gradient, x, kernel, stride, padding, dilation, ceil_mode, indices
    )
    return found


_SIZES = "int[2] kernel_size, int[2] stride, int[2] padding, int[2] dilation, bool ceil_mode"
_BACKWARD = Overload(
    "_max_pool2d_backward",
    Takeover.NEVER,
    schema=f"(Tensor grad_output, Tensor indices, SymInt[] input_size, {_SIZES}) -> Tensor",
)


def _compact_backward_examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for gradient, x, sizes in pooled_examples(dtype):
        yield (gradient, gradient.to(COMPACT), x.shape, *sizes, 1, False), {}


@declare(_backward_in_torch, [_BACKWARD], _compact_backward_examples, name="max_pool2d_backward")
def _backward(
    gradient: Tensor,
    indices: Tensor,
    shape: Sequence[int],
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> Call:
    pooling = Pooling.of(2, kernel, stride, padding, dilation, ceil_mode)
    layout = planes_of(indices)
    executable = planned(_plan_backward, describe(gradient), layout, layout, as_indices(shape), pooling)
    return Call(executable, [gradient, indices])


def _forward_in_torch(
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
    index_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor | None]:
    y, indices = aten.max_pool2d_with_indices(x, kernel, stride, padding, dilation, ceil_mode)
    if index_dtype == COMPACT:
        lines = indices // x.size(-1)
        compact = lines * window_size(kernel[1], dilation[1]) + indices % x.size(-1)
        return y, torch.empty_like(indices, dtype=COMPACT).copy_(compact % COMPACT_VALUES)
    return y, indices if index_dtype else None


def _backward_of(results: Sequence[Tensor], x: Tensor, *options: object) -> Backward:
    _, indices = results
    *sizes, _ = options
    return Backward(_backward, (indices, tuple(x.shape), *sizes))


_FORWARD = Overload(
    "_max_pool2d", Takeover.NEVER, schema=f"(Tensor self, {_SIZES}, ScalarType? index_dtype) -> (Tensor, Tensor)"
)


def _compact_examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for arguments, _ in pooling_examples(dtype):
        yield (*arguments, 1, False, COMPACT), {}


@declare(_forward_in_torch, [_FORWARD], _compact_examples, name="max_pool2d", derivative=Derivative(_backward_of))
def _forward(
    x: Tensor,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    index_dtype: torch.dtype | None,
) -> Call:
    pooling = Pooling.of(2, kernel, stride, padding, dilation, ceil_mode)
    executable = planned(_plan, planes_of(x), (), pooling, index_dtype, 2)
    return Call(executable, [x], results=(0, 1 if index_dtype else None))


def _lowered(input: Tensor, pooling: Pooling, return_indices: bool) -> Lowered:
    sizes = pooling.kernel, pooling.stride, pooling.padding, pooling.dilation, pooling.ceil_mode
    if return_indices:
        return Lowered((input, *sizes, torch.int64), results=(0, 1))
    if not needs_gradients((input,), {}):
        return Lowered((input, *sizes, None))
    return Lowered((input, *sizes, COMPACT if _window_area(pooling) <= COMPACT_VALUES else torch.int64))


@declare(
    aten.max_pool2d,
    overloads("max_pool2d", takeover=Takeover.COMPOSITE),
    name="max_pool2d",
    parts=[_forward],
    route=Route.LOWERED,
)
def _under_enable(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Lowered:
    return _lowered(input, Pooling.of(2, kernel_size, stride, padding, dilation, ceil_mode), return_indices=False)


_OF_ATEN: list[Callable[..., object]] = [_max_pool2d_with_indices, _max_pool2d_with_indices_backward]


@declare(
    functional.max_pool2d,
    examples=pooling_examples,
    parts=[_forward, _backward, _under_enable, *_OF_ATEN],
    route=Route.LOWERED,
)
def max_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Lowered:
    """`torch.nn.functional.max_pool2d`. Its backward pass keeps one byte for each output."""
    return _lowered(input, Pooling.of(2, kernel_size, stride, padding, dilation, ceil_mode), return_indices)


@declare(functional.max_pool1d, parts=_OF_ATEN, route=Route.THROUGH_TORCH)
def max_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Call:
    """`torch.nn.functional.max_pool1d`."""
    pooling = Pooling.of(1, kernel_size, stride, padding, dilation, ceil_mode)
    return Call(planned(_plan, planes_of(input, 1), (), pooling, torch.int64 if return_indices else None, 1), [input])
