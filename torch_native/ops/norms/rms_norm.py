"""`rms_norm`."""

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
from torch_native.ir.formats import compute_type
from torch_native.ir.formulas import row_mean, sum_over_rows
from torch_native.ir.functions import rsqrt
from torch_native.ir.values import Value
from torch_native.ops import examples
from torch_native.ops.arguments import as_real
from torch_native.ops.norms.checks import along_last_dims, cast_to, floating_dtype, gradient_results, per_row_result
from torch_native.ops.norms.problem import Operand, Result, row_call
from torch_native.torch_private import is_autocast

_AUTOCASTS = is_autocast("rms_norm")


def _formula(x: Value, eps: Value, weight: Value | float = 1) -> Sequence[Value]:
    rstd = rsqrt(row_mean(x**2) + eps)
    return x * rstd * weight, rstd


def _gradient_formula(x: Value, gradient: Value, rstd: Value, weight: Value | float = 1) -> Sequence[Value]:
    normed = x * rstd
    scaled = gradient * weight
    return (scaled - normed * row_mean(scaled * normed)) * rstd, sum_over_rows(gradient * normed)


def _backward_in_torch(
    gradient: Tensor, x: Tensor, shape: Sequence[int], rstd: Tensor, weight: Tensor | None, mask: Sequence[bool]
) -> Gradients:
    dims = list(range(-len(shape), 0))
    wide = x.to(rstd.dtype)
    squares = wide.square().mean(dims, keepdim=True)
    rstd = rstd.detach().reshape(squares.shape)
    rstd = rstd * torch.rsqrt(1 + (squares - squares.detach()) * rstd.square())  # the same, as a function of x
    normed = wide * rstd
    scaled = gradient.to(rstd.dtype) * (1 if weight is None else weight)
    of_x = (scaled - normed * (scaled * normed).mean(dims, keepdim=True)) * rstd
    of_weight = None
    if mask[1]:
        of_weight = (gradient * normed).sum_to_size(shape).to(cast(Tensor, weight).dtype).contiguous()
    return of_x.to(x.dtype).contiguous() if mask[0] else None, of_weight


def _backward_examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for x in examples.rows(dtype):
        yield (x, x, x.shape[1:], x[:, :1].to(compute_type(dtype)).contiguous(), x[0], [True] * 2), {}


_BACKWARD = Overload(
    "_fused_rms_norm_backward",
    schema="(Tensor grad_out, Tensor input, SymInt[] normalized_shape, Tensor rstd, Tensor? weight,"
    " bool[2] output_mask) -> (Tensor, Tensor)",
)


@declare(_backward_in_torch, [_BACKWARD], _backward_examples, name="rms_norm_backward")
def _backward(
    gradient: Tensor, x: Tensor, shape: Sequence[int], rstd: Tensor, weight: Tensor | None, mask: Sequence[bool]
) -> Call:
    floating_dtype(rstd)
    domain = along_last_dims(x, shape, weight)
    return row_call(
        _gradient_formula,
        domain,
        gradient_results(domain, gradient, mask, x, weight),
        x=Operand(x, domain.full),
        gradient=Operand(gradient, domain.full),
        rstd=Operand(rstd, domain.per_row),
        weight=Operand(weight, domain.per_column),
    )


def _eps(eps: float | None, dtype: torch.dtype) -> float:
    return torch.finfo(compute_type(dtype)).eps if eps is None else eps


def _forward_in_torch(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None, dtype: torch.dtype | None = None
) -> Sequence[Tensor]:
    wide = x.to(torch.promote_types(x.dtype, torch.float32)) if x.is_floating_point() else x
    y = functional.rms_norm(wide, list(shape), None if weight is None else weight.to(wide.dtype), eps)
    squares = wide.detach().square().mean(list(range(-len(shape), 0)), keepdim=True)
    return y.to(dtype or x.dtype).contiguous(), torch.rsqrt(squares + _eps(eps, x.dtype)).contiguous()


def _backward_of(
    results: Sequence[Tensor],
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    eps: float | None,
    dtype: torch.dtype | None = None,
) -> Backward:
    _, rstd = results
    return Backward(_backward, (x, shape, rstd, weight), targets=(0, 2))


def _unsaved(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None, dtype: torch.dtype | None = None
) -> list[Tensor]:
    """Where torch makes the norm of several ops, those work on a float32 copy."""
    is_fused = x.is_cuda and x.is_contiguous() and (weight is None or weight.dtype == x.dtype)
    return cast_to(dtype, x, weight) + ([] if is_fused else cast_to(compute_type(x.dtype), x))


_FORWARD = Overload(
    "_fused_rms_norm",
    schema="(Tensor input, SymInt[] normalized_shape, Tensor? weight, float? eps, ScalarType? dtype=None)"
    " -> (Tensor, Tensor)",
)


@declare(_forward_in_torch, [_FORWARD], name="rms_norm", derivative=Derivative(_backward_of, _unsaved))
def _forward(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None, dtype: torch.dtype | None = None
) -> Call:
    domain = along_last_dims(x, shape, weight)
    own = floating_dtype(x)
    if weight is not None:
        floating_dtype(weight)
    return row_call(
        _formula,
        domain,
        [Result(domain.full, dtype or own, x.shape), per_row_result(x, domain, compute_type(own))],
        x=Operand(x, domain.full),
        weight=Operand(weight, domain.per_column),
        eps=as_real(_eps(eps, own)),
    )


def _examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for x in examples.rows(dtype):
        yield (x, x.shape[1:], x[0]), {}


@declare(functional.rms_norm, examples=_examples, parts=[_forward, _backward], route=Route.LOWERED)
def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Lowered:
    """`torch.nn.functional.rms_norm`. The weight may have another dtype, and it is still one kernel."""
    return Lowered((input, normalized_shape, weight, eps, autocast_dtype(input) if _AUTOCASTS else None))
