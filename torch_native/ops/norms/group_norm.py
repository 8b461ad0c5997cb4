"""`group_norm`. Its domain is (batch, groups, channels of a group, ...), and the channels of a group are joined."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod

import torch
from torch import Tensor
from torch.nn import functional

from torch_native.dispatch.arguments import Args, Kwargs, autocast_dtype
from torch_native.dispatch.call import Call
from torch_native.dispatch.declaration import Backward, Derivative, Lowered, Route
from torch_native.dispatch.nodes import Gradients
from torch_native.dispatch.overloads import Overload, Takeover, overloads
from torch_native.dispatch.routing import declare
from torch_native.errors import Declined, Unfused
from torch_native.ir.domain import Domain
from torch_native.ir.formats import compute_type
from torch_native.ir.formulas import row_mean, row_mean_and_variance, sum_over_rows
from torch_native.ir.functions import multiply_add, sqrt
from torch_native.ir.values import Value
from torch_native.ops import examples
from torch_native.ops.arguments import as_index, as_indices, as_real
from torch_native.ops.norms.checks import cast_to, check_channels, floating_dtype, full_result, parameter_dtype, wanted
from torch_native.ops.norms.problem import Operand, Result, row_call
from torch_native.torch_private import suggest_memory_format

_PER_GROUP = (0, 1)
_PER_CHANNEL = (1, 2)
_SIZES = "SymInt N, SymInt C, SymInt HxW, int group"
_CUDA_KEEPS_FORMAT = torch.__version__ >= "2.15.0a0"


def _formula(x: Value, eps: Value, weight: Value | float = 1, bias: Value | float = 0) -> Sequence[Value]:
    mean, variance = row_mean_and_variance(x)
    rstd = 1 / sqrt(variance + eps)
    return multiply_add(x - mean, rstd * weight, bias), mean, rstd


def _gradient_formula(
    x: Value, gradient: Value, mean: Value, rstd: Value, weight: Value | float = 1
) -> Sequence[Value]:
    centred = x - mean
    scaled = gradient * (weight * rstd)
    of_x = multiply_add(centred, -row_mean(scaled * centred) * rstd * rstd, scaled - row_mean(scaled))
    return of_x, sum_over_rows(gradient * (centred * rstd)), sum_over_rows(gradient)


def _domain(x: Tensor, batch: int, channels: int, plane: int, groups: int) -> Domain:
    groups = as_index(groups)
    fits = as_indices([batch, channels, plane]) == (*x.shape[:2], prod(x.shape[2:]))
    if not fits or groups < 1 or x.shape[1] % groups:
        raise Declined("the sizes or the groups do not fit the input")
    shape = (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])
    return Domain.of(shape, reduced=range(3, len(shape)), joined=[2])


def _torch_keeps_format(x: Tensor) -> bool:
    """Otherwise it makes a contiguous copy of the input, and its results are contiguous."""
    return x.is_cpu or _CUDA_KEEPS_FORMAT


def _memory_format(x: Tensor) -> torch.memory_format:
    """That of the results. A contiguous tensor with dims of size 1 can suggest channels_last too."""
    is_torchs_copy = x.is_contiguous() and not _torch_keeps_format(x)
    return torch.contiguous_format if is_torchs_copy else suggest_memory_format(x)


def _in_format_of(x: Tensor, y: Tensor) -> Tensor:
    """`y`, with the strides of our own results."""
    return y.reshape(x.shape).contiguous(memory_format=_memory_format(x))


def _backward_in_torch(
    gradient: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    batch: int,
    channels: int,
    plane: int,
    groups: int,
    mask: Sequence[bool],
) -> Gradients:
    """The statistics are tied to the input again, so that this has a derivative of its own."""
    wide = compute_type(x.dtype)
    shape = (batch, groups, x.shape[1] // groups, plane)
    grouped = x.to(wide).reshape(shape)
    gradient = gradient.to(wide).reshape(shape)
    mean = mean.to(wide).reshape(batch, groups, 1, 1)
    rstd = rstd.to(wide).reshape(batch, groups, 1, 1)

    own_variance, own_mean = torch.var_mean(grouped, (2, 3), correction=0, keepdim=True)
    rstd = rstd * torch.rsqrt(1 + (own_variance - own_variance.detach()) * rstd**2)
    normed = (grouped - mean - (own_mean - own_mean.detach())) * rstd
    scaled = gradient if weight is None else gradient * weight.reshape(groups, -1, 1)
    of_x = (scaled - scaled.mean((2, 3), True) - normed * (scaled * normed).mean((2, 3), True)) * rstd

    weight_dtype = x.dtype if weight is None else weight.dtype
    of_weight = (gradient * normed).sum((0, 3)).reshape(-1).to(weight_dtype)
    of_bias = gradient.sum((0, 3)).reshape(-1).to(weight_dtype)
    results = _in_format_of(x, of_x.to(x.dtype)), of_weight, of_bias
    return tuple(result if is_wanted else None for result, is_wanted in zip(results, mask, strict=True))


def _backward_examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for x in examples.feature_maps(dtype):
        statistic = x.new_empty(len(x), 32)
        weight = x.new_empty(x.shape[1])
        yield (x, x, statistic, statistic, weight, *x.shape[:2], prod(x.shape[2:]), 32, [True] * 3), {}


_BACKWARD = Overload(
    "native_group_norm_backward",
    schema=f"(Tensor grad_out, Tensor input, Tensor mean, Tensor rstd, Tensor? weight, {_SIZES}, bool[3] output_mask)"
    " -> (Tensor, Tensor, Tensor)",
)


@declare(_backward_in_torch, [_BACKWARD], _backward_examples, name="group_norm_backward")
def _backward(
    gradient: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    batch: int,
    channels: int,
    plane: int,
    groups: int,
    mask: Sequence[bool],
) -> Call:
    check_channels(x, weight)
    domain = _domain(x, batch, channels, plane, groups)
    floating_dtype(gradient)
    floating_dtype(mean, rstd)
    if gradient.shape != x.shape or not mean.shape == rstd.shape == domain.shape[:2]:
        raise Declined("the gradient or the statistics do not fit the input")
    per_channel = Result(_PER_CHANNEL, floating_dtype(x if weight is None else weight), x.shape[1:2])
    return row_call(
        _gradient_formula,
        domain,
        wanted(mask, full_result(x, domain, x.dtype, _memory_format(x)), per_channel, per_channel),
        x=Operand(x, domain.full),
        gradient=Operand(gradient, domain.full),
        mean=Operand(mean, _PER_GROUP),
        rstd=Operand(rstd, _PER_GROUP),
        weight=Operand(weight, _PER_CHANNEL),
    )


def _forward_in_torch(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    plane: int,
    groups: int,
    eps: float,
    dtype: torch.dtype | None = None,
) -> Sequence[Tensor]:
    wide = compute_type(x.dtype) if dtype and x.is_floating_point() else x.dtype
    affine = [each.to(wide) if dtype and each is not None else each for each in (weight, bias)]
    y, mean, rstd = torch.ops.aten.native_group_norm(
        x.to(wide).contiguous(), *affine, batch, channels, plane, groups, eps
    )
    return _in_format_of(x, y.to(dtype or x.dtype)), mean, rstd


def _backward_of(
    results: Sequence[Tensor],
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    plane: int,
    groups: int,
    eps: float,
    dtype: torch.dtype | None = None,
) -> Backward:
    _, mean, rstd = results
    return Backward(_backward, (x, mean, rstd, weight, batch, channels, plane, groups), targets=(0, 1, 2))


def _unsaved(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    plane: int,
    groups: int,
    eps: float,
    dtype: torch.dtype | None = None,
) -> list[Tensor]:
    in_torch = suggest_memory_format(x) if _torch_keeps_format(x) else torch.contiguous_format
    return cast_to(dtype, x, weight) + ([] if x.is_contiguous(memory_format=in_torch) else [x])


_FORWARD = Overload(
    "native_group_norm",
    schema=f"(Tensor input, Tensor? weight, Tensor? bias, {_SIZES}, float eps, ScalarType? dtype=None)"
    " -> (Tensor, Tensor, Tensor)",
)


@declare(_forward_in_torch, [_FORWARD], name="group_norm", derivative=Derivative(_backward_of, _unsaved))
def _forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    plane: int,
    groups: int,
    eps: float,
    dtype: torch.dtype | None = None,
) -> Call:
    """With a `dtype` for the result, the statistics keep their precision. Without, they have ATen's dtype."""
    check_channels(x, weight, bias)
    domain = _domain(x, batch, channels, plane, groups)
    of_aten = parameter_dtype(x, weight, bias) or x.dtype
    statistic = Result(_PER_GROUP, compute_type(x.dtype) if dtype else of_aten, domain.shape[:2])
    return row_call(
        _formula,
        domain,
        [full_result(x, domain, dtype or x.dtype, _memory_format(x)), statistic, statistic],
        x=Operand(x, domain.full),
        weight=Operand(weight, _PER_CHANNEL),
        bias=Operand(bias, _PER_CHANNEL),
        eps=as_real(eps),
    )


def _lowered(input: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Lowered:
    if not isinstance(input, Tensor) or input.dim() < 2:
        raise Declined("the input has no channels")
    batch, channels, *plane = input.shape
    dtype = autocast_dtype(input) or input.dtype
    return Lowered((input, weight, bias, batch, channels, prod(plane), groups, eps, dtype))


@declare(
    torch.ops.aten.group_norm,
    overloads("group_norm", takeover=Takeover.AUTOCAST),
    name="group_norm",
    parts=[_forward],
    route=Route.LOWERED,
)
def _under_autocast(
    input: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Lowered:
    """Torch would cast a 16-bit input, and then make that contiguous. One copy in 16 bits gives the same strides."""
    if _torch_keeps_format(input) or input.is_contiguous() or input.dtype not in (torch.float16, torch.bfloat16):
        raise Unfused("torch makes one copy at most")
    return _lowered(input, groups, weight, bias, eps)


def _examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for x in examples.feature_maps(dtype):
        vector = x.new_empty(x.shape[1])
        yield (x, 32, vector, vector), {}


@declare(functional.group_norm, examples=_examples, parts=[_forward, _backward, _under_autocast], route=Route.LOWERED)
def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Lowered:
    """`torch.nn.functional.group_norm`. It keeps channels_last, and takes float32 weights beside a 16-bit input."""
    lowered = _lowered(input, num_groups, weight, bias, eps)
    if input.numel() == num_groups:
        raise Declined("each group has one value")
    return lowered
