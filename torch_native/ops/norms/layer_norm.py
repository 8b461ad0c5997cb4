"""`layer_norm`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from torch_native.dispatch.arguments import Args, Kwargs, autocast_dtype
from torch_native.dispatch.call import Call
from torch_native.dispatch.declaration import Backward, Derivative, Lowered, Route
from torch_native.dispatch.nodes import Gradients
from torch_native.dispatch.overloads import Overload
from torch_native.dispatch.routing import declare
from torch_native.errors import Declined
from torch_native.ir.formats import compute_type
from torch_native.ir.formulas import row_mean, row_moments, sum_over_rows
from torch_native.ir.functions import rsqrt
from torch_native.ir.values import Value
from torch_native.ops import examples
from torch_native.ops.arguments import as_real
from torch_native.ops.norms.checks import along_last_dims, cast_to, floating_dtype, gradient_results, per_row_result
from torch_native.ops.norms.problem import Operand, Result, row_call


def _formula(x: Value, eps: Value, weight: Value | float = 1, bias: Value | float = 0) -> Sequence[Value]:
    rough, error, variance = row_moments(x)
    rstd = rsqrt(variance + eps)
    return (x - rough - error) * rstd * weight + bias, rough + error, rstd


def _gradient_formula(
    x: Value, gradient: Value, mean: Value, rstd: Value, weight: Value | float = 1
) -> Sequence[Value]:
    normed = (x - mean) * rstd
    scaled = gradient * weight
    of_x = (scaled - row_mean(scaled) - normed * row_mean(scaled * normed)) * rstd
    return of_x, sum_over_rows(gradient * normed), sum_over_rows(gradient)


def _as(dtype: torch.dtype | None, *tensors: Tensor | None) -> list[Tensor | None]:
    return [tensor.to(dtype) if dtype and tensor is not None else tensor for tensor in tensors]


def _backward_in_torch(
    gradient: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Sequence[bool],
) -> Gradients:
    wide = mean.dtype
    results = torch.ops.aten.native_layer_norm_backward(
        gradient.to(wide), x.to(wide), shape, mean, rstd, *_as(wide, weight, bias), mask
    )
    by_input = zip(results, (x, weight, bias), mask, strict=True)
    return tuple(result.to(cast(Tensor, like).dtype) if is_wanted else None for result, like, is_wanted in by_input)


def _backward_examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for x in examples.rows(dtype):
        statistic = x[:, :1].to(compute_type(dtype)).contiguous()
        yield (x, x, x.shape[1:], statistic, statistic, x[0], x[0], [True] * 3), {}


_BACKWARD = Overload(
    "native_layer_norm_backward",
    schema="(Tensor grad_out, Tensor input, SymInt[] normalized_shape, Tensor mean, Tensor rstd, Tensor? weight,"
    " Tensor? bias, bool[3] output_mask) -> (Tensor, Tensor, Tensor)",
)


@declare(_backward_in_torch, [_BACKWARD], _backward_examples, name="layer_norm_backward")
def _backward(
    gradient: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Sequence[bool],
) -> Call:
    floating_dtype(mean, rstd)
    domain = along_last_dims(x, shape, weight, bias)
    return row_call(
        _gradient_formula,
        domain,
        gradient_results(domain, gradient, mask, x, weight, bias),
        x=Operand(x, domain.full),
        gradient=Operand(gradient, domain.full),
        mean=Operand(mean, domain.per_row),
        rstd=Operand(rstd, domain.per_row),
        weight=Operand(weight, domain.per_column),
    )


def _forward_in_torch(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    dtype: torch.dtype | None = None,
) -> Sequence[Tensor]:
    x = x.to(dtype or x.dtype)
    y, mean, rstd = torch.ops.aten.native_layer_norm(x, shape, *_as(dtype, weight, bias), eps)
    wide = compute_type(x.dtype)
    return y.to(x.dtype), mean.to(wide), rstd.to(wide)


def _backward_of(
    results: Sequence[Tensor],
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    dtype: torch.dtype | None = None,
) -> Backward:
    _, mean, rstd = results
    return Backward(_backward, (x, shape, mean, rstd, weight, bias), targets=(0, 2, 3))


def _unsaved(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    dtype: torch.dtype | None = None,
) -> list[Tensor]:
    return cast_to(dtype, x, weight, bias)


def _weight_dtypes(x: Tensor, of_autocast: torch.dtype | None) -> Sequence[torch.dtype]:
    """Torch takes float32 weights beside a 16-bit input on the CPU, but not on CUDA."""
    if of_autocast:
        return torch.float16, torch.bfloat16, of_autocast
    return (x.dtype, compute_type(x.dtype)) if x.is_cpu else (x.dtype,)


_FORWARD = Overload(
    "native_layer_norm",
    schema="(Tensor input, SymInt[] normalized_shape, Tensor? weight, Tensor? bias, float eps, ScalarType? dtype=None)"
    " -> (Tensor, Tensor, Tensor)",
)


@declare(_forward_in_torch, [_FORWARD], name="layer_norm", derivative=Derivative(_backward_of, _unsaved))
def _forward(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    dtype: torch.dtype | None = None,
) -> Call:
    """With a `dtype`, which is autocast's, the tensors may have any that it holds."""
    domain = along_last_dims(x, shape, weight, bias)
    own = floating_dtype(x)
    allowed = _weight_dtypes(x, dtype)
    if any(each.dtype not in allowed for each in (weight, bias) if each is not None):
        raise Declined("the weight or the bias does not have the dtype of the input")
    statistic = per_row_result(x, domain, compute_type(own))
    return row_call(
        _formula,
        domain,
        [Result(domain.full, dtype or own, x.shape), statistic, statistic],
        x=Operand(x, domain.full),
        weight=Operand(weight, domain.per_column),
        bias=Operand(bias, domain.per_column),
        eps=as_real(eps),
    )


def _examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for x in examples.rows(dtype):
        yield (x, x.shape[1:], x[0], x[0]), {}


@declare(functional.layer_norm, examples=_examples, parts=[_forward, _backward], route=Route.LOWERED)
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Lowered:
    """`torch.nn.functional.layer_norm`. Under autocast it reads a 16-bit input as it is, with no float32 copy."""
    return Lowered((input, normalized_shape, weight, bias, eps, autocast_dtype(input)))
