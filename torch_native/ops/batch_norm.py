"""`batch_norm`. A row is one channel of every sample."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_native.calls import examples
from torch_native.calls.channels import check_channels, parameter_dtype
from torch_native.calls.copying import layout_like
from torch_native.calls.declaration import Args, Backward, Call, Kwargs, Lowered
from torch_native.calls.routing import front, part
from torch_native.calls.row_calls import Channels, Operand, Result, as_real, floating_dtype, row_call
from torch_native.calls.tensors import describe
from torch_native.errors import Declined
from torch_native.expressions.formats import compute_type
from torch_native.expressions.functions import multiply_add, sqrt
from torch_native.expressions.rows import row_length, row_mean, row_mean_and_variance, row_sum, sum_over_rows
from torch_native.expressions.values import Value
from torch_native.plans.configs import SECTOR_BYTES
from torch_native.plans.row_programs import Kind
from torch_native.torch_private import suggest_memory_format

aten = torch.ops.aten
GradientFormat = Callable[[Tensor, Tensor, bool], torch.memory_format]  # from the input, the gradient and `training`
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def _batch_norm(
    x: Value, training: bool, eps: Value, momentum: Value, weight: Any = 1, bias: Any = 0, **running: Value
) -> Any:
    mean, variance = row_mean_and_variance(x) if training else running.values()
    rstd, count = 1 / sqrt(variance + eps), row_length().to(x.dtype)
    pairs = zip(running.values(), (mean, variance * (count / (count - 1))), strict=False)
    updated: list[Any] = [(1 - momentum) * old + momentum * new for old, new in pairs] or [None, None]
    return multiply_add(x - mean, rstd * weight, bias), mean, rstd, None, *updated


def _gradients(x: Value, gradient: Value, mean: Value, rstd: Value, weight: Value | float = 1) -> Sequence[Value]:
    product = gradient * (x - mean)
    slope, scale = row_mean(product) * rstd * rstd, rstd * weight
    of_x = multiply_add(mean - x, slope, gradient - row_mean(gradient)) * scale
    return of_x, row_sum(product) * rstd, row_sum(gradient)


def _frozen_gradients(x: Value, gradient: Value, mean: Value, variance: Value, eps: Value, weight: Any = 1) -> Any:
    rstd = 1 / sqrt(variance + eps)
    return gradient * (rstd * weight), sum_over_rows(gradient * (x - mean) * rstd), sum_over_rows(gradient)


def _rows(x: Tensor, training: bool) -> Channels:
    """A channel's planes are joined rows, unless they run into each other. Very small ones are joined the other way."""
    spatial, plane = tuple(range(3, x.dim() + 1)), prod(x.shape[2:])
    if plane == 1 or x.stride(1) == 1:
        return Channels(x.shape[1], (0, *spatial), None)
    dims, joined = ((0,), spatial) if plane * x.itemsize < SECTOR_BYTES else (spatial, (0,))
    return Channels(x.shape[1], dims, joined if training else None)


def _like(x: Tensor, memory_format: torch.memory_format) -> Result:
    return Result(Kind.FULL, x.dtype, x.shape, layout_like(describe(x), memory_format).strides)


def _has_a_format(x: Tensor) -> bool:
    return x.is_contiguous(memory_format=suggest_memory_format(x))


def _is_channels_last(x: Tensor) -> bool:
    has_format = x.dim() in _CHANNELS_LAST and x.is_contiguous(memory_format=_CHANNELS_LAST[x.dim()])
    return has_format or (x.is_contiguous() and x.stride(1) == 1)


def _kernel_format(x: Tensor) -> torch.memory_format | None:
    """Which of ATen's two special CUDA kernels can read it, if any."""
    if x.is_contiguous():
        return torch.channels_last if x.stride(1) == 1 else torch.contiguous_format
    return torch.channels_last if x.is_contiguous(memory_format=torch.channels_last) else None


def _format_on_the_cpu(*tensors: Tensor) -> torch.memory_format:
    """ATen's there, for the interpreter. The input comes first."""
    x, formats = tensors[0], set(map(suggest_memory_format, tensors))
    if len(formats) > 1 or not all(each.is_contiguous() or _is_channels_last(each) for each in tensors):
        return suggest_memory_format(x)
    return torch.contiguous_format if x.is_contiguous() else _CHANNELS_LAST[x.dim()]


def _output_format(x: Tensor, is_cudnn: bool) -> torch.memory_format:
    if x.is_cpu:
        return _format_on_the_cpu(x)
    return suggest_memory_format(x) if is_cudnn else torch.preserve_format


def _atens_gradient_format(x: Tensor, gradient: Tensor, training: bool) -> torch.memory_format:
    """It depends on which of ATen's kernels runs."""
    if x.is_cpu:
        return _format_on_the_cpu(x, gradient)
    if not training or not _is_channels_last(x):
        return torch.contiguous_format
    kernel = _kernel_format(x)
    if kernel is None or kernel != _kernel_format(gradient):
        return suggest_memory_format(x)
    return torch.preserve_format if kernel == torch.channels_last else kernel


def _backward_examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for x in examples.feature_maps(dtype):
        yield (x, x, *[x.new_empty(x.shape[1], dtype=compute_type(dtype))] * 5, True, 1e-5, [True] * 3), {}


def _backward_call(format_for: GradientFormat, gradient: Tensor, x: Tensor, weight: Any, *rest: Any) -> Call:
    running_mean, running_var, mean, rstd, training, eps, mask = rest
    statistics = {"mean": mean, "rstd": rstd} if training else {"mean": running_mean, "variance": running_var}
    check_channels(x, weight, *statistics.values())
    if any(each is None for each in statistics.values()) or gradient.shape != x.shape or len(mask) != 3:
        raise Declined("a statistic is missing, or the gradient or the mask does not fit the input")
    floating_dtype(gradient, x)
    per_channel = Result(
        Kind.ROW if training else Kind.CHANNEL, parameter_dtype(x, weight) or compute_type(x.dtype), x.shape[1:2]
    )
    of_x = _like(x, format_for(x, gradient, training))
    return row_call(
        _gradients if training else _frozen_gradients,
        _rows(x, training),
        [
            result if is_wanted else None
            for result, is_wanted in zip((of_x, per_channel, per_channel), mask, strict=True)
        ],
        x=Operand(Kind.FULL, x),
        gradient=Operand(Kind.FULL, gradient),
        weight=Operand(Kind.ROW, weight),
        **{name: Operand(Kind.ROW, each) for name, each in statistics.items()},
        **{} if training else {"eps": as_real(eps)},
    )


@part(
    aten.native_batch_norm_backward,
    aten="native_batch_norm_backward",
    examples=_backward_examples,
    prepare_override=partial(_backward_call, _atens_gradient_format),
)
def batch_norm_backward(*arguments: Any) -> Call:
    return _backward_call(lambda *unused: torch.preserve_format, *arguments)


def _call(x: Tensor, weight: Any, bias: Any, *rest: Any, is_cudnn: bool = False) -> Call:
    """cuDNN's op also returns a reserve, which is empty, and so are its statistics outside training."""
    running_mean, running_var, training, momentum, eps = rest
    check_channels(x, weight, bias, running_mean, running_var)
    parameter_dtype(x, weight, bias)
    if (running_mean is None) != (running_var is None) or not (
        parameter_dtype(x, running_mean, running_var) or training
    ):
        raise Declined("a running statistic is missing")
    if is_cudnn and not _has_a_format(x):
        raise Declined("cuDNN takes only the contiguous format and channels_last")
    statistic = Result(Kind.ROW, compute_type(x.dtype), (0,) if is_cudnn and not training else x.shape[1:2])
    updates = [
        Result(Kind.ROW, each.dtype, each.shape, each.stride(), each) if training and each is not None else None
        for each in (running_mean, running_var)
    ]
    y = _like(x, _output_format(x, is_cudnn))
    call = row_call(
        _batch_norm,
        _rows(x, training),
        [y, statistic, statistic, Result(Kind.ROW, torch.uint8, (0,)) if is_cudnn else None, *updates],
        x=Operand(Kind.FULL, x),
        weight=Operand(Kind.ROW, weight),
        bias=Operand(Kind.ROW, bias),
        running_mean=Operand(Kind.ROW, running_mean),
        running_var=Operand(Kind.ROW, running_var),
        training=bool(training),
        momentum=as_real(momentum),
        eps=as_real(eps),
    )
    return call._replace(results=list(range(3 + is_cudnn)))


def _backward(results: Sequence[Tensor], x: Tensor, weight: Any, bias: Any, *rest: Any) -> Backward:
    *running, training, _, eps = rest
    return Backward(batch_norm_backward.function, (x, weight, *running, *results[1:], training, eps), (0, 1, 2))


def _unsaved(x: Tensor, *rest: Any) -> list[Tensor]:
    """Torch hands cuDNN a copy of an input that has neither memory format."""
    return [] if _has_a_format(x) else [x]


@part(
    aten.native_batch_norm,
    name="batch_norm",
    aten="native_batch_norm",
    backward=_backward,
    unsaved=_unsaved,
    updates_inputs=True,
)
def forward(*arguments: Any) -> Call:
    return _call(*arguments)


@part(aten.cudnn_batch_norm, name="batch_norm", aten="cudnn_batch_norm", updates_inputs=True)
def _cudnn_forward(*arguments: Any) -> Call:
    return _call(*arguments, is_cudnn=True)


@part(aten.cudnn_batch_norm_backward, name="batch_norm_backward", aten="cudnn_batch_norm_backward")
def _cudnn_backward(x: Tensor, gradient: Tensor, *rest: Any) -> Call:
    *tensors, eps, _ = rest
    return _backward_call(lambda *unused: suggest_memory_format(x), gradient, x, *tensors, True, eps, [True] * 3)


def _examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for x in examples.feature_maps(dtype):
        vectors = [x.new_empty(x.shape[1], dtype=compute_type(dtype)) for _ in range(4)]
        yield from (((x, *vectors, training), {}) for training in (False, True))


@front(functional.batch_norm, forward, batch_norm_backward, _cudnn_forward, _cudnn_backward, examples=_examples)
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
