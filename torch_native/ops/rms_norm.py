"""`rms_norm`."""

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
from torch_native.expressions.formats import compute_type
from torch_native.expressions.functions import rsqrt
from torch_native.expressions.rows import row_mean, sum_over_rows
from torch_native.expressions.values import Value
from torch_native.plans.row_programs import Kind
from torch_native.torch_private import is_autocast

_AUTOCASTS = is_autocast("rms_norm")


def _rms_norm(x: Value, eps: Value, weight: Value | float = 1) -> Sequence[Value]:
    rstd = rsqrt(row_mean(x**2) + eps)
    return x * rstd * weight, rstd


def _gradients(x: Value, gradient: Value, rstd: Value, weight: Value | float = 1) -> Sequence[Value]:
    normed, scaled = x * rstd, gradient * weight
    return (scaled - normed * row_mean(scaled * normed)) * rstd, sum_over_rows(gradient * normed)


def _backward_in_torch(gradient: Tensor, x: Tensor, shape: Any, rstd: Tensor, weight: Any, mask: Any) -> Any:
    dims = list(range(-len(shape), 0))
    wide, rstd = x.to(rstd.dtype), rstd.detach().reshape(per_row_shape(x.shape, range(x.dim() - len(shape), x.dim())))
    squares = wide.square().mean(dims, keepdim=True)
    rstd = rstd * torch.rsqrt(1 + (squares - squares.detach()) * rstd.square())  # the same, as a function of x
    normed, scaled = wide * rstd, gradient.to(rstd.dtype) * (1 if weight is None else weight)
    of_x = (scaled - normed * (scaled * normed).mean(dims, keepdim=True)) * rstd
    of_weight = (gradient * normed).sum_to_size(shape).to(weight.dtype).contiguous() if mask[1] else None
    return of_x.to(x.dtype).contiguous() if mask[0] else None, of_weight


def _backward_examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for x in examples.rows(dtype):
        yield (x, x, x.shape[1:], x[:, :1].to(compute_type(dtype)).contiguous(), x[0], [True] * 2), {}


@part(
    _backward_in_torch,
    "(Tensor grad_out, Tensor input, SymInt[] normalized_shape, Tensor rstd, Tensor? weight, bool[2] output_mask)"
    " -> (Tensor, Tensor)",
    aten="_fused_rms_norm_backward",
    examples=_backward_examples,
)
def rms_norm_backward(gradient: Tensor, x: Tensor, shape: Any, rstd: Tensor, weight: Any, mask: Any) -> Call:
    floating_dtype(rstd)
    return row_call(
        _gradients,
        last_dims(x, shape, weight),
        gradient_results(gradient, mask, x, weight),
        x=Operand(Kind.FULL, x),
        gradient=Operand(Kind.FULL, gradient),
        rstd=Operand(Kind.ROW, rstd),
        weight=Operand(Kind.COLUMN, weight),
    )


def _eps(eps: float | None, dtype: torch.dtype) -> float:
    return torch.finfo(compute_type(dtype)).eps if eps is None else eps


def _in_torch(x: Tensor, shape: Any, weight: Any, eps: float | None, dtype: torch.dtype | None = None) -> Any:
    wide = x.to(torch.promote_types(x.dtype, torch.float32)) if x.is_floating_point() else x
    y = functional.rms_norm(wide, shape, None if weight is None else weight.to(wide.dtype), eps)
    rstd = torch.rsqrt(wide.detach().square().mean(list(range(-len(shape), 0)), keepdim=True) + _eps(eps, x.dtype))
    return y.to(dtype or x.dtype).contiguous(), rstd.contiguous()


def _backward(results: Sequence[Tensor], x: Tensor, shape: Any, weight: Any, *unused: Any) -> Backward:
    return Backward(rms_norm_backward.function, (x, shape, results[1], weight), (0, 2))


def _unsaved(x: Tensor, shape: Any, weight: Any, eps: float | None, dtype: torch.dtype | None = None) -> list[Tensor]:
    """Where torch makes the norm of several ops, those work on a float32 copy."""
    is_fused = x.is_cuda and x.is_contiguous() and (weight is None or weight.dtype == x.dtype)
    return cast_to(dtype, x, weight) + ([] if is_fused else cast_to(compute_type(x.dtype), x))


@part(
    _in_torch,
    "(Tensor input, SymInt[] normalized_shape, Tensor? weight, float? eps, ScalarType? dtype=None) -> (Tensor, Tensor)",
    name="rms_norm",
    aten="_fused_rms_norm",
    backward=_backward,
    unsaved=_unsaved,
)
def forward(x: Tensor, shape: Any, weight: Any, eps: float | None, dtype: torch.dtype | None = None) -> Call:
    dims, own = last_dims(x, shape, weight), floating_dtype(x)
    if weight is not None:
        floating_dtype(weight)
    return row_call(
        _rms_norm,
        dims,
        [Result(Kind.FULL, dtype or own, x.shape), Result(Kind.ROW, compute_type(own), per_row_shape(x.shape, dims))],
        x=Operand(Kind.FULL, x),
        weight=Operand(Kind.COLUMN, weight),
        eps=as_real(_eps(eps, own)),
    )


@front(
    functional.rms_norm,
    forward,
    rms_norm_backward,
    examples=lambda dtype: (((x, x.shape[1:], x[0]), {}) for x in examples.rows(dtype)),
)
def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Lowered:
    """`torch.nn.functional.rms_norm`. The weight may have another dtype, and it is still one kernel."""
    return Lowered((input, normalized_shape, weight, eps, autocast_dtype(input) if _AUTOCASTS else None))
