"""Average pooling, with fixed and with adaptive windows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from torch_native.dispatch.arguments import Args, Kwargs
from torch_native.dispatch.call import Call
from torch_native.dispatch.declaration import DECLARED, Backward, Derivative, Route
from torch_native.dispatch.overloads import overloads
from torch_native.dispatch.routing import declare
from torch_native.errors import Declined, Unfused
from torch_native.ir.domain import dense_strides
from torch_native.ir.monoids import Sum
from torch_native.ir.values import Value
from torch_native.ops.arguments import as_index
from torch_native.ops.examples import feature_maps
from torch_native.ops.layouts import Layout, describe, dim_order_for
from torch_native.ops.outputs import outs_of
from torch_native.ops.reductions.sum_mean import mean
from torch_native.ops.windows.pooling import Pooling, pooled_examples, pooling_examples
from torch_native.ops.windows.problem import (
    Coordinates,
    Gather,
    Sizes,
    plan_gather,
    planes_of,
    require_floats,
    sizes_of,
    window_call,
)
from torch_native.ops.windows.spans import Adaptive, Pool
from torch_native.planning.cache import planned
from torch_native.runtime.executable import Executable

aten = torch.ops.aten
Counted = Sequence[Pool | Adaptive]


@dataclass
class _Shares(Sum):
    divisor: int | None  # in place of a window's count

    def share(self, pooled: Coordinates, spans: Counted) -> Value:
        """What each element counts for, in the window of this output of the forward pass."""
        height, width = (each.counted(at) for each, at in zip(spans, pooled, strict=True))
        count = height * width if self.divisor is None else self.divisor
        assert isinstance(count, Value)
        return 1 / count.to(self.compute_dtype)


class Average(_Shares):
    def project(self, total: Value, *, output: Coordinates, spans: Counted) -> Value:  # type: ignore[override]
        return total * self.share(output, spans)


class AverageGradient(_Shares):
    def load(self, gradient: Value, *, tap: Coordinates, spans: Counted) -> Value:  # type: ignore[override]
        return gradient * self.share(tap, spans)


def _spans(x: Layout, windows: Pooling | tuple[int, ...]) -> Counted:
    """`windows` are fixed, or else the size of an adaptive output."""
    require_floats(x)
    if isinstance(windows, Pooling):
        return windows.spans(x.shape)
    if min(windows) < 1:
        raise Unfused("there is nothing to pool")
    return list(map(Adaptive, x.shape[-2:], windows))


def _fixed_divisor(windows: Pooling | tuple[int, ...], given: int | None) -> int | None:
    """Where all windows count the same, a thread divides once."""
    if given is not None or not isinstance(windows, Pooling) or windows.ceil_mode:
        return given
    height, width = windows.kernel
    return height * width if windows.counts_padding or not any(windows.padding) else None


def _plan(
    x: Layout, outs: Sequence[Layout], windows: Pooling | tuple[int, ...], divisor: int | None, rank: int
) -> Executable:
    return plan_gather(
        Gather(Average(_fixed_divisor(windows, divisor)), _spans(x, windows), dim_order_for(x)), [x], outs, rank
    )


def _plan_backward(
    gradient: Layout, x: Layout, windows: Pooling | tuple[int, ...], divisor: int | None, rank: int = 2
) -> Executable:
    if (gradient.format.dtype, gradient.device, gradient.shape[:-2]) != (x.format.dtype, x.device, x.shape[:-2]):
        raise Declined("the gradient does not fit the input")
    reduction = AverageGradient(_fixed_divisor(windows, divisor))
    gather = Gather(reduction, _spans(x, windows), dim_order_for(x), is_backward=True)
    return plan_gather(gather, [gradient], rank=rank)


def _divisor(given: object) -> int | None:
    divisor = None if given is None else as_index(given)
    if divisor == 0:
        raise Declined("the divisor is 0")
    return divisor


def _backward_examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for gradient, x, (kernel, stride, padding) in pooled_examples(dtype):
        yield (gradient, x, kernel, stride, padding, False, True, None), {}


@declare(aten.avg_pool2d_backward, overloads("avg_pool2d_backward"), _backward_examples)
def _avg_pool2d_backward(
    gradient: Tensor,
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Call:
    pooling = Pooling.of(2, kernel_size, stride, padding, 1, ceil_mode, count_include_pad)
    executable = planned(_plan_backward, describe(gradient), planes_of(x), pooling, _divisor(divisor_override))
    return Call(executable, [gradient])


def _to_schema(
    input: Tensor, kernel_size: Sizes, stride: Sizes | None = None, *others: object, **options: object
) -> tuple[Args, Kwargs]:
    return (input, kernel_size, kernel_size if stride is None else stride, *others), options


def _backward_of(y: Tensor, *args: object) -> Backward:
    arguments, _ = _to_schema(*args)  # type: ignore[arg-type]
    return Backward(_avg_pool2d_backward, arguments)


@declare(
    functional.avg_pool2d,
    overloads("avg_pool2d", "avg_pool2d.out"),
    pooling_examples,
    parts=[_avg_pool2d_backward],
    to_schema=_to_schema,
    derivative=Derivative(_backward_of),
)
def avg_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    out: Tensor | None = None,
) -> Call:
    """`torch.nn.functional.avg_pool2d`."""
    pooling = Pooling.of(2, kernel_size, stride, padding, 1, ceil_mode, count_include_pad)
    outs = outs_of(out)
    executable = planned(_plan, planes_of(input), tuple(map(describe, outs)), pooling, _divisor(divisor_override), 2)
    return window_call(executable, [input], outs)


def _lines_backward_in_torch(
    gradient: Tensor, x: Tensor, kernel: Sizes, stride: Sizes | None, padding: Sizes, *flags: bool
) -> Tensor:
    pooling = Pooling.of(1, kernel, stride, padding, 1, *flags)
    sizes = pooling.kernel, pooling.stride, pooling.padding
    planes: Tensor = aten.avg_pool2d_backward(gradient.unsqueeze(-2), x.unsqueeze(-2), *sizes, *flags, None)
    return planes.squeeze(-2)


@declare(_lines_backward_in_torch, route=Route.THROUGH_TORCH)
def _avg_pool1d_backward(
    gradient: Tensor, x: Tensor, kernel: Sizes, stride: Sizes | None, padding: Sizes, *flags: bool
) -> Call:
    """In torch 2.11, ATen's gradient is wrong for a padded pool whose channels are innermost."""
    pooling = Pooling.of(1, kernel, stride, padding, 1, *flags)
    return Call(planned(_plan_backward, planes_of(gradient, 1), planes_of(x, 1), pooling, None, 1), [gradient])


def _lines_backward_of(y: Tensor, *args: object) -> Backward:
    return Backward(_avg_pool1d_backward, args)


@declare(
    functional.avg_pool1d,
    parts=[avg_pool2d, _avg_pool2d_backward],
    route=Route.THROUGH_TORCH,
    derivative=Derivative(_lines_backward_of),
)
def avg_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Call:
    """`torch.nn.functional.avg_pool1d`."""
    pooling = Pooling.of(1, kernel_size, stride, padding, 1, ceil_mode, count_include_pad)
    return Call(planned(_plan, planes_of(input, 1), (), pooling, None, 1), [input])


@declare(aten._adaptive_avg_pool2d_backward, overloads("_adaptive_avg_pool2d_backward"))
def _adaptive_avg_pool2d_backward(gradient: Tensor, x: Tensor) -> Call:
    layout = planes_of(gradient)
    return Call(planned(_plan_backward, layout, planes_of(x), tuple(layout.shape[-2:]), None), [gradient])


@declare(aten._adaptive_avg_pool2d, overloads("_adaptive_avg_pool2d"))
def _adaptive_avg_pool2d(input: Tensor, output_size: Sequence[int]) -> Call:
    if len(output_size) != 2:
        raise Declined("the size is not two numbers")
    return Call(planned(_plan, planes_of(input), (), sizes_of(output_size, 2), None, 2), [input])


def _adaptive_call(input: Tensor, size: tuple[int, ...], rank: int) -> Call:
    """As in torch, the average of a whole plane is a mean."""
    x = planes_of(input, rank)
    if size != (1, 1) or 0 in x.shape:
        return Call(planned(_plan, x, (), size, None, rank), [input])
    call = DECLARED[mean].prepare(input, tuple(range(-rank, 0)), True)
    (result,) = call.executable.allocations
    strides = dense_strides((*x.shape[:-2], 1, 1), dim_order_for(x))
    restrided = result._replace(strides=(*strides[:-2], *strides[-rank:]))
    return call._replace(executable=replace(call.executable, allocations=[restrided]))


def _adaptive_examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for x in feature_maps(dtype):
        yield (x, 7), {}


_ADAPTIVE_PARTS: list[Callable[..., object]] = [_adaptive_avg_pool2d, _adaptive_avg_pool2d_backward]


@declare(functional.adaptive_avg_pool2d, examples=_adaptive_examples, parts=_ADAPTIVE_PARTS, route=Route.THROUGH_TORCH)
def adaptive_avg_pool2d(input: Tensor, output_size: int | Sequence[int | None]) -> Call:
    """`torch.nn.functional.adaptive_avg_pool2d`."""
    if isinstance(output_size, list | tuple):
        if len(output_size) != 2:
            raise Declined("the size is not two numbers")
        lengths = planes_of(input).shape[-2:]
        output_size = [length if size is None else size for size, length in zip(output_size, lengths, strict=True)]
    return _adaptive_call(input, sizes_of(output_size, 2), 2)


@declare(functional.adaptive_avg_pool1d, parts=_ADAPTIVE_PARTS, route=Route.THROUGH_TORCH)
def adaptive_avg_pool1d(input: Tensor, output_size: Sizes) -> Call:
    """`torch.nn.functional.adaptive_avg_pool1d`."""
    return _adaptive_call(input, (1, *sizes_of(output_size, 1)), 1)
