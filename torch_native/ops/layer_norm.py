"""`layer_norm`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_native.calls import examples
from torch_native.calls.declaration import Args, Backward, Call, Kwargs, Lowered
from torch_native.calls.routing import front, part
from torch_native.calls.row_calls import (
    Operand,
    Result,
    as_real,
    autocast_dtype,
    cast_to,
    floating_dtype,
    gradient_results,
    last_dims,
    per_row_shape,
    row_call,
)
from torch_native.errors import Declined
from torch_native.expressions.formats import compute_type
from torch_native.expressions.functions import rsqrt
from torch_native.expressions.rows import row_mean, row_moments, sum_over_rows
from torch_native.expressions.values import Value
from torch_native.plans.row_programs import Kind


def _layer_norm(x: Value, eps: Value, weight: Value | float = 1, bias: Value | float = 0) -> Sequence[Value]:
    rough, error, variance = row_moments(x)
    rstd = rsqrt(variance + eps)
    return (x - rough - error) * rstd * weight + bias, rough + error, rstd


def _gradients(x: Value, gradient: Value, mean: Value, rstd: Value, weight: Value | float = 1) -> Sequence[Value]:
    normed, scaled = (x - mean) * rstd, gradient * weight
    of_x = (scaled - row_mean(scaled) - normed * row_mean(scaled * normed)) * rstd
    return of_x, sum_over_rows(gradient * normed), sum_over_rows(gradient)


def _as(dtype: torch.dtype, *tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.to(dtype) for tensor in tensors]


def _backward_in_torch(gradient: Tensor, x: Tensor, shape: Any, mean: Tensor, rstd: Tensor, *rest: Any) -> Any:
    weight, bias, mask = rest
    gradient, wide, *affine = _as(mean.dtype, gradient, x, weight, bias)
    results = torch.ops.aten.native_layer_norm_backward(gradient, wide, shape, mean, rstd, *affine, mask)
    pairs = zip(results, (x, weight, bias), mask, strict=True)
    return tuple(result.to(like.dtype) if is_wanted else None for result, like, is_wanted in pairs)


def _backward_examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for x in examples.rows(dtype):
        statistic = x[:, :1].to(compute_type(dtype)).contiguous()
        yield (x, x, x.shape[1:], statistic, statistic, x[0], x[0], [True] * 3), {}


@part(
    _backward_in_torch,
    "(Tensor grad_out, Tensor input, SymInt[] normalized_shape, Tensor mean, Tensor rstd, Tensor? weight, Tensor? bias,"
    " bool[3] output_mask) -> (Tensor, Tensor, Tensor)",
    aten="native_layer_norm_backward",
    examples=_backward_examples,
)
def layer_norm_backward(gradient: Tensor, x: Tensor, shape: Any, mean: Tensor, rstd: Tensor, *rest: Any) -> Call:
    weight, bias, mask = rest
    floating_dtype(mean, rstd)
    return row_call(
        _gradients,
        last_dims(x, shape, weight, bias),
        gradient_results(gradient, mask, x, weight, bias),
        x=Operand(Kind.FULL, x),
        gradient=Operand(Kind.FULL, gradient),
        mean=Operand(Kind.ROW, mean),
        rstd=Operand(Kind.ROW, rstd),
        weight=Operand(Kind.COLUMN, weight),
    )


def _in_torch(x: Tensor, shape: Any, weight: Any, bias: Any, eps: float, dtype: torch.dtype | None = None) -> Any:
    x, weight, bias = _as(dtype, x, weight, bias) if dtype else (x, weight, bias)
    y, mean, rstd = torch.ops.aten.native_layer_norm(x, shape, weight, bias, eps)
    return y.to(x.dtype), *_as(compute_type(x.dtype), mean, rstd)


def _backward(results: Sequence[Tensor], x: Tensor, shape: Any, weight: Any, bias: Any, *unused: Any) -> Backward:
    return Backward(layer_norm_backward.function, (x, shape, *results[1:], weight, bias), (0, 2, 3))


@part(
    _in_torch,
    "(Tensor input, SymInt[] normalized_shape, Tensor? weight, Tensor? bias, float eps, ScalarType? dtype=None)"
    " -> (Tensor, Tensor, Tensor)",
    name="layer_norm",
    aten="native_layer_norm",
    backward=_backward,
    unsaved=lambda x, shape, weight, bias, eps, dtype=None: cast_to(dtype, x, weight, bias),
)
def forward(x: Tensor, shape: Any, weight: Any, bias: Any, eps: float, dtype: torch.dtype | None = None) -> Call:
    """With a `dtype`, which is autocast's, the tensors may have any that it holds."""
    dims, own = last_dims(x, shape, weight, bias), floating_dtype(x)
    # Torch takes float32 weights beside a 16-bit input on the CPU, but not on CUDA.
    allowed = (torch.float16, torch.bfloat16, dtype) if dtype else (own, compute_type(own)) if x.is_cpu else (own,)
    if any(each.dtype not in allowed for each in (weight, bias) if each is not None):
        raise Declined("the weight or the bias does not have the dtype of the input")
    statistic = Result(Kind.ROW, compute_type(own), per_row_shape(x.shape, dims))
    return row_call(
        _layer_norm,
        dims,
        [Result(Kind.FULL, dtype or own, x.shape), statistic, statistic],
        x=Operand(Kind.FULL, x),
        weight=Operand(Kind.COLUMN, weight),
        bias=Operand(Kind.COLUMN, bias),
        eps=as_real(eps),
    )


@front(
    functional.layer_norm,
    forward,
    layer_norm_backward,
    examples=lambda dtype: (((x, x.shape[1:], x[0], x[0]), {}) for x in examples.rows(dtype)),
)
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Lowered:
    """`torch.nn.functional.layer_norm`. Under autocast it reads a 16-bit input as it is, with no float32 copy."""
    return Lowered((input, normalized_shape, weight, bias, eps, autocast_dtype(input)))
