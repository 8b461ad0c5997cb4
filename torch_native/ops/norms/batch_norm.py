"""`batch_norm`. Its domain is the input's, of which only the channels are kept in training."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from math import prod

import torch
from torch import Tensor
from torch.nn import functional

from torch_native.dispatch.arguments import Args, Kwargs
from torch_native.dispatch.call import Call, Prepare
from torch_native.dispatch.declaration import Backward, Derivative, Lowered, Route
from torch_native.dispatch.overloads import Overload, overloads
from torch_native.dispatch.routing import declare
from torch_native.errors import Declined
from torch_native.ir.domain import Domain
from torch_native.ir.formats import compute_type
from torch_native.ir.formulas import row_length, row_mean, row_mean_and_variance, row_sum, sum_over_rows
from torch_native.ir.functions import multiply_add, sqrt
from torch_native.ir.limits import SECTOR_BYTES
from torch_native.ir.values import Value
from torch_native.ops import examples
from torch_native.ops.arguments import as_real
from torch_native.ops.layouts import card_for, describe
from torch_native.ops.norms.batch_norm_formats import atens_gradient_format, has_a_format, output_format
from torch_native.ops.norms.checks import check_channels, floating_dtype, full_result, parameter_dtype, wanted
from torch_native.ops.norms.problem import Operand, Result, row_call
from torch_native.torch_private import suggest_memory_format

_PER_CHANNEL = (1,)

# From the input, the gradient and `training`.
GradientFormat = Callable[[Tensor, Tensor, bool], torch.memory_format]


def _formula(
    x: Value,
    training: bool,
    eps: Value,
    momentum: Value,
    weight: Value | float = 1,
    bias: Value | float = 0,
    running_mean: Value | None = None,
    running_var: Value | None = None,
) -> Sequence[Value | None]:
    """The result, its statistics, a place for cuDNN's reserve, and the new running statistics."""
    mean, variance = row_mean_and_variance(x) if training else (running_mean, running_var)
    assert mean is not None and variance is not None
    rstd = 1 / sqrt(variance + eps)
    count = row_length().to(x.dtype)

    def updated(old: Value | None, new: Value) -> Value | None:
        return None if old is None else (1 - momentum) * old + momentum * new

    y = multiply_add(x - mean, rstd * weight, bias)
    unbiased = variance * (count / (count - 1))
    return y, mean, rstd, None, updated(running_mean, mean), updated(running_var, unbiased)


def _gradient_formula(
    x: Value, gradient: Value, mean: Value, rstd: Value, weight: Value | float = 1
) -> Sequence[Value]:
    product = gradient * (x - mean)
    slope = row_mean(product) * rstd * rstd
    of_x = multiply_add(mean - x, slope, gradient - row_mean(gradient)) * (rstd * weight)
    return of_x, row_sum(product) * rstd, row_sum(gradient)


def _frozen_gradient_formula(
    x: Value, gradient: Value, mean: Value, variance: Value, eps: Value, weight: Value | float = 1
) -> Sequence[Value]:
    rstd = 1 / sqrt(variance + eps)
    return gradient * (rstd * weight), sum_over_rows(gradient * (x - mean) * rstd), sum_over_rows(gradient)


def _domain(x: Tensor, training: bool, is_forward: bool) -> Domain:
    """A channel's planes are joined rows, unless they run into each other. Small ones are joined the other way."""
    batch = [0]
    spatial = list(range(2, x.dim()))
    plane = prod(x.shape[2:])
    if plane == 1 or x.stride(1) == 1:
        return Domain.of(x.shape, batch + spatial)
    if plane * x.itemsize < SECTOR_BYTES or (is_forward and _has_short_planes(x, plane, training)):
        return Domain.of(x.shape, batch, joined=spatial if training else ())
    return Domain.of(x.shape, spatial, joined=batch if training else ())


def _has_short_planes(x: Tensor, plane: int, training: bool) -> bool:
    """Whether threads had better lie across a sample, where their vectors can span planes."""
    tuning = card_for(describe(x)).tuning
    if plane * x.itemsize >= tuning.short_plane_bytes or not x.is_contiguous() or x.shape[0] < tuning.short_plane_batch:
        return False
    return not training or (x.itemsize == 2 and plane % 2 == 1 and x.numel() >= tuning.odd_plane_elements)


def _backward_examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for x in examples.feature_maps(dtype):
        vector = x.new_empty(x.shape[1], dtype=compute_type(dtype))
        yield (x, x, *[vector] * 5, True, 1e-5, [True] * 3), {}


def _backward_with(format_for: GradientFormat) -> Prepare:
    def _backward(
        gradient: Tensor,
        x: Tensor,
        weight: Tensor | None,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        mean: Tensor | None,
        rstd: Tensor | None,
        training: bool,
        eps: float,
        mask: Sequence[bool],
    ) -> Call:
        statistics = {"mean": mean, "rstd": rstd} if training else {"mean": running_mean, "variance": running_var}
        check_channels(x, weight, *statistics.values())
        if any(each is None for each in statistics.values()) or gradient.shape != x.shape:
            raise Declined("a statistic is missing, or the gradient does not fit the input")
        floating_dtype(gradient, x)
        domain = _domain(x, training, is_forward=False)
        of_x = full_result(x, domain, x.dtype, format_for(x, gradient, training))
        per_channel = Result(_PER_CHANNEL, parameter_dtype(x, weight) or compute_type(x.dtype), x.shape[1:2])
        others: Kwargs = {name: Operand(each, _PER_CHANNEL) for name, each in statistics.items()}
        if not training:
            others["eps"] = as_real(eps)
        return row_call(
            _gradient_formula if training else _frozen_gradient_formula,
            domain,
            wanted(mask, of_x, per_channel, per_channel),
            x=Operand(x, domain.full),
            gradient=Operand(gradient, domain.full),
            weight=Operand(weight, _PER_CHANNEL),
            **others,
        )

    return _backward


_BACKWARD = Overload("native_batch_norm_backward", prepare_override=_backward_with(atens_gradient_format))
_in_format_of_input = _backward_with(lambda x, gradient, training: torch.preserve_format)
_in_suggested_format = _backward_with(lambda x, gradient, training: suggest_memory_format(x))
_backward = declare(
    torch.ops.aten.native_batch_norm_backward, [_BACKWARD], _backward_examples, name="batch_norm_backward"
)(_in_format_of_input)


@declare(torch.ops.aten.cudnn_batch_norm_backward, overloads("cudnn_batch_norm_backward"), name="batch_norm_backward")
def _cudnn_backward(
    x: Tensor,
    gradient: Tensor,
    weight: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor | None,
    eps: float,
    reserve: Tensor,
) -> Call:
    return _in_suggested_format(gradient, x, weight, running_mean, running_var, mean, rstd, True, eps, [True] * 3)


def _forward_call(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    is_cudnn: bool,
) -> Call:
    """cuDNN's op also returns a reserve, which is empty, and so are its statistics outside training."""
    check_channels(x, weight, bias, running_mean, running_var)
    parameter_dtype(x, weight, bias)
    parameter_dtype(x, running_mean, running_var)
    if (running_mean is None) != (running_var is None) or (running_mean is None and not training):
        raise Declined("a running statistic is missing")
    if is_cudnn and not has_a_format(x):
        raise Declined("cuDNN takes only the contiguous format and channels_last")

    domain = _domain(x, training, is_forward=True)
    memory_format = output_format(x, suggest_memory_format(x) if is_cudnn else torch.preserve_format)
    y = full_result(x, domain, x.dtype, memory_format)
    statistic = Result(_PER_CHANNEL, compute_type(x.dtype), x.shape[1:2])
    if is_cudnn and not training:
        statistic = Result(None, statistic.dtype, (0,))
    reserve = Result(None, torch.uint8, (0,)) if is_cudnn else None

    def update_of(running: Tensor | None) -> Result | None:
        if running is None or not training:
            return None
        return Result(_PER_CHANNEL, running.dtype, running.shape, running.stride(), updates=running)

    call = row_call(
        _formula,
        domain,
        [y, statistic, statistic, reserve, update_of(running_mean), update_of(running_var)],
        x=Operand(x, domain.full),
        weight=Operand(weight, _PER_CHANNEL),
        bias=Operand(bias, _PER_CHANNEL),
        running_mean=Operand(running_mean, _PER_CHANNEL),
        running_var=Operand(running_var, _PER_CHANNEL),
        training=bool(training),
        momentum=as_real(momentum),
        eps=as_real(eps),
    )
    return call._replace(results=[0, 1, 2, 3] if is_cudnn else [0, 1, 2])


def _backward_of(
    results: Sequence[Tensor],
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Backward:
    mean, rstd = results[1:3]
    return Backward(_backward, (x, weight, running_mean, running_var, mean, rstd, training, eps), targets=(0, 1, 2))


def _unsaved(x: Tensor, *unused: object) -> list[Tensor]:
    """Torch hands cuDNN a copy of an input that has neither memory format."""
    return [] if has_a_format(x) else [x]


@declare(
    torch.ops.aten.native_batch_norm,
    overloads("native_batch_norm"),
    name="batch_norm",
    route=Route.TORCH,
    derivative=Derivative(_backward_of, _unsaved),
)
def _forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Call:
    return _forward_call(x, weight, bias, running_mean, running_var, training, momentum, eps, is_cudnn=False)


@declare(
    torch.ops.aten.cudnn_batch_norm,
    overloads("cudnn_batch_norm"),
    name="batch_norm",
    route=Route.TORCH,
    derivative=Derivative(_backward_of),
)
def _cudnn_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Call:
    return _forward_call(x, weight, bias, running_mean, running_var, training, momentum, eps, is_cudnn=True)


def _examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for x, training in product(examples.feature_maps(dtype), (False, True)):
        vectors = [x.new_empty(x.shape[1], dtype=compute_type(dtype)) for _ in range(4)]
        yield (x, *vectors, training), {}


@declare(
    functional.batch_norm,
    examples=_examples,
    parts=[_forward, _backward, _cudnn_forward, _cudnn_backward],
    route=Route.LOWERED,
)
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Lowered:
    """`torch.nn.functional.batch_norm`. The kernel that normalises also updates the running statistics."""
    check_channels(input)
    if as_real(eps) < 0 or (training and (not eps or input.numel() == input.shape[1])):
        raise Declined("eps is not positive, or a channel has one value")
    if any(isinstance(each, Tensor) and each.requires_grad for each in (running_mean, running_var)):
        raise Declined("a running statistic requires grad")
    return Lowered((input, weight, bias, running_mean, running_var, training, momentum, eps))
