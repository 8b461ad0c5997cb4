"""`group_norm`. A row is one channel of one sample, and those of a group are joined."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_native.calls import examples
from torch_native.calls.channels import check_channels, parameter_dtype
from torch_native.calls.copying import layout_like
from torch_native.calls.declaration import Args, Backward, Call, Kwargs, Level, Lowered
from torch_native.calls.routing import composite, front, part
from torch_native.calls.row_calls import (
    Channels,
    Operand,
    Result,
    as_real,
    autocast_dtype,
    cast_to,
    floating_dtype,
    row_call,
)
from torch_native.calls.tensors import as_index, describe
from torch_native.errors import Declined, Unfused
from torch_native.expressions.formats import compute_type
from torch_native.expressions.functions import multiply_add, sqrt
from torch_native.expressions.rows import row_mean, row_mean_and_variance, sum_over_rows
from torch_native.expressions.values import Value
from torch_native.plans.row_programs import Kind
from torch_native.torch_private import suggest_memory_format

_SIZES = "SymInt N, SymInt C, SymInt HxW, int group"
_CUDA_KEEPS_FORMAT = torch.__version__ >= "2.15.0a0"


def _group_norm(x: Value, eps: Value, weight: Value | float = 1, bias: Value | float = 0) -> Sequence[Value]:
    mean, variance = row_mean_and_variance(x)
    rstd = 1 / sqrt(variance + eps)
    return multiply_add(x - mean, rstd * weight, bias), mean, rstd


def _gradients(x: Value, gradient: Value, mean: Value, rstd: Value, weight: Value | float = 1) -> Sequence[Value]:
    centred, scaled = x - mean, gradient * (weight * rstd)
    of_x = multiply_add(centred, -row_mean(scaled * centred) * rstd * rstd, scaled - row_mean(scaled))
    return of_x, sum_over_rows(gradient * (centred * rstd)), sum_over_rows(gradient)


def _rows(x: Tensor, sizes: Sequence[Any], *vectors: Tensor | None) -> Channels:
    *shape, groups = map(as_index, sizes)
    check_channels(x, *vectors)
    if shape != [*x.shape[:2], prod(x.shape[2:])] or groups < 1 or x.shape[1] % groups:
        raise Declined("the sizes or the groups do not fit the input")
    return Channels(groups, tuple(range(3, x.dim() + 1)), (2,))


def _torch_keeps_format(x: Tensor) -> bool:
    """Otherwise it makes a contiguous copy of the input, and its results are contiguous."""
    return x.is_cpu or _CUDA_KEEPS_FORMAT


def _memory_format(x: Tensor) -> torch.memory_format:
    """That of the results. A contiguous tensor with dims of size 1 can suggest channels_last too."""
    is_torchs_copy = x.is_contiguous() and not _torch_keeps_format(x)
    return torch.contiguous_format if is_torchs_copy else suggest_memory_format(x)


def _like(x: Tensor, dtype: torch.dtype) -> Result:
    return Result(Kind.FULL, dtype, x.shape, layout_like(describe(x), _memory_format(x)).strides)


def _in_format_of(x: Tensor, y: Tensor) -> Tensor:
    """`y`, with the strides that `_like` gives."""
    return y.reshape(x.shape).contiguous(memory_format=_memory_format(x))


def _backward_in_torch(gradient: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Any, *rest: Any) -> Any:
    """The statistics are tied to the input again, so that this has a derivative of its own."""
    batch, _, plane, groups, mask = rest
    wide, shape = compute_type(x.dtype), (batch, groups, x.shape[1] // groups, plane)
    grouped, gradient = x.to(wide).reshape(shape), gradient.to(wide).reshape(shape)
    variance, own_mean = torch.var_mean(grouped, (2, 3), correction=0, keepdim=True)
    mean, rstd = (each.to(wide).reshape(batch, groups, 1, 1) for each in (mean, rstd))
    rstd = rstd * torch.rsqrt(1 + (variance - variance.detach()) * rstd**2)
    normed = (grouped - mean - (own_mean - own_mean.detach())) * rstd
    scaled = gradient if weight is None else gradient * weight.reshape(groups, -1, 1)
    of_x = (scaled - scaled.mean((2, 3), True) - normed * (scaled * normed).mean((2, 3), True)) * rstd
    sums = (
        each.sum((0, 3)).reshape(-1).to((x if weight is None else weight).dtype)
        for each in (gradient * normed, gradient)
    )
    results = _in_format_of(x, of_x.to(x.dtype)), *sums
    return tuple(result if is_wanted else None for result, is_wanted in zip(results, mask, strict=True))


def _examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for x in examples.feature_maps(dtype):
        yield (x, 32, *[x.new_empty(x.shape[1])] * 2), {}


def _backward_examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for (x, groups, weight, _), _ in _examples(dtype):
        statistic = x.new_empty(len(x), groups)
        yield (x, x, statistic, statistic, weight, *x.shape[:2], prod(x.shape[2:]), groups, [True] * 3), {}


@part(
    _backward_in_torch,
    f"(Tensor grad_out, Tensor input, Tensor mean, Tensor rstd, Tensor? weight, {_SIZES}, bool[3] output_mask)"
    " -> (Tensor, Tensor, Tensor)",
    aten="native_group_norm_backward",
    examples=_backward_examples,
)
def group_norm_backward(gradient: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Any, *rest: Any) -> Call:
    *sizes, mask = rest
    rows = _rows(x, sizes, weight)
    floating_dtype(gradient)
    floating_dtype(mean, rstd)
    if gradient.shape != x.shape or len(mask) != 3 or {mean.shape, rstd.shape} != {(len(x), rows.groups)}:
        raise Declined("the gradient, the statistics or the mask do not fit the input")
    per_channel = Result(Kind.CHANNEL, floating_dtype(x if weight is None else weight), x.shape[1:2])
    results = zip((_like(x, x.dtype), per_channel, per_channel), mask, strict=True)
    return row_call(
        _gradients,
        rows,
        [result if is_wanted else None for result, is_wanted in results],
        x=Operand(Kind.FULL, x),
        gradient=Operand(Kind.FULL, gradient),
        mean=Operand(Kind.ROW, mean),
        rstd=Operand(Kind.ROW, rstd),
        weight=Operand(Kind.ROW, weight),
    )


def _in_torch(x: Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    *sizes, eps, dtype = (*rest, None)[:6]
    wide = compute_type(x.dtype) if dtype and x.is_floating_point() else x.dtype
    weight, bias = (each.to(wide) if dtype and each is not None else each for each in (weight, bias))
    y, mean, rstd = torch.ops.aten.native_group_norm(x.to(wide).contiguous(), weight, bias, *sizes, eps)
    return _in_format_of(x, y.to(dtype or x.dtype)), mean, rstd


def _backward(results: Sequence[Tensor], x: Tensor, weight: Any, bias: Any, *rest: Any) -> Backward:
    return Backward(group_norm_backward.function, (x, *results[1:], weight, *rest[:4]), (0, 1, 2))


def _unsaved(x: Tensor, weight: Any, bias: Any, *rest: Any) -> list[Tensor]:
    dtype = (*rest, None)[5]
    in_torch = suggest_memory_format(x) if _torch_keeps_format(x) else torch.contiguous_format
    return cast_to(dtype, x, weight) + ([] if x.is_contiguous(memory_format=in_torch) else [x])


@part(
    _in_torch,
    f"(Tensor input, Tensor? weight, Tensor? bias, {_SIZES}, float eps, ScalarType? dtype=None)"
    " -> (Tensor, Tensor, Tensor)",
    name="group_norm",
    aten="native_group_norm",
    backward=_backward,
    unsaved=_unsaved,
)
def forward(x: Tensor, weight: Any, bias: Any, *rest: Any) -> Call:
    """With a `dtype` for the result, the statistics keep their precision. Without, they have ATen's dtype."""
    *sizes, eps, dtype = (*rest, None)[:6]
    rows = _rows(x, sizes, weight, bias)
    of_aten = parameter_dtype(x, weight, bias) or x.dtype
    statistic = Result(Kind.ROW, compute_type(x.dtype) if dtype else of_aten, (len(x), rows.groups))
    return row_call(
        _group_norm,
        rows,
        [_like(x, dtype or x.dtype), statistic, statistic],
        x=Operand(Kind.FULL, x),
        weight=Operand(Kind.ROW, weight),
        bias=Operand(Kind.ROW, bias),
        eps=as_real(eps),
    )


def _lowered(input: Tensor, groups: int, weight: Any, bias: Any, eps: float) -> Lowered:
    if not isinstance(input, Tensor) or input.dim() < 2:
        raise Declined("the input has no channels")
    batch, channels, *plane = input.shape
    return Lowered(
        (input, weight, bias, batch, channels, prod(plane), groups, eps, autocast_dtype(input) or input.dtype)
    )


@composite("group_norm", forward, Level.AUTOCAST)
def _under_autocast(
    input: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *unused: Any
) -> Lowered:
    """Torch would cast a 16-bit input, and then make that contiguous. One copy in 16 bits gives the same strides."""
    if _torch_keeps_format(input) or input.is_contiguous() or input.dtype not in (torch.float16, torch.bfloat16):
        raise Unfused("torch makes one copy at most")
    return _lowered(input, groups, weight, bias, eps)._replace(copies_input=True)


@front(functional.group_norm, forward, group_norm_backward, _under_autocast, examples=_examples)
def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Lowered:
    """`torch.nn.functional.group_norm`. It keeps channels_last, and takes float32 weights beside a 16-bit input."""
    lowered = _lowered(input, num_groups, weight, bias, eps)
    if input.numel() == num_groups:
        raise Declined("each group has one value")
    return lowered
