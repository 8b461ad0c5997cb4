"""A new row op: each row over its Euclidean length. In the package, this is a module in `ops/norms/` and an export."""

from __future__ import annotations

import torch
from torch import Tensor

from torch_native.dispatch.call import Call
from torch_native.dispatch.declaration import Backward, Derivative
from torch_native.dispatch.overloads import Overload, Takeover
from torch_native.dispatch.routing import declare
from torch_native.ir.formulas import row_sum
from torch_native.ir.functions import rsqrt
from torch_native.ir.values import Value
from torch_native.ops.arguments import as_real
from torch_native.ops.norms.checks import along_dim, floating_dtype
from torch_native.ops.norms.problem import Formula, Operand, Result, row_call


def _formula(x: Value, eps: Value) -> Value:
    return x * rsqrt(row_sum(x**2) + eps)


def _gradient_formula(x: Value, gradient: Value, eps: Value) -> Value:
    scale = rsqrt(row_sum(x**2) + eps)
    return (gradient - x * (row_sum(gradient * x) * scale**2)) * scale


def _call(formula: Formula, eps: float, **tensors: Tensor) -> Call:
    domain = along_dim(tensors["x"], -1)
    result = Result(domain.full, floating_dtype(*tensors.values()), tensors["x"].shape)
    operands = {name: Operand(tensor, domain.full) for name, tensor in tensors.items()}
    return row_call(formula, domain, [result], **operands, eps=as_real(eps))


def _in_torch(input: Tensor, eps: float) -> Tensor:
    return (input * torch.rsqrt(input.square().sum(-1, keepdim=True) + eps)).contiguous()


def _backward_in_torch(gradient: Tensor, x: Tensor, eps: float) -> Tensor:
    scale = torch.rsqrt(x.square().sum(-1, keepdim=True) + eps)
    return ((gradient - x * (gradient * x).sum(-1, keepdim=True) * scale**2) * scale).contiguous()


_BACKWARD = Overload("unit_norm_backward", Takeover.NEVER, schema="(Tensor gradient, Tensor x, float eps) -> Tensor")
_FORWARD = Overload("unit_norm", Takeover.NEVER, schema="(Tensor input, float eps) -> Tensor")


@declare(_backward_in_torch, [_BACKWARD])
def _unit_norm_backward(gradient: Tensor, x: Tensor, eps: float) -> Call:
    return _call(_gradient_formula, eps, x=x, gradient=gradient)


@declare(_in_torch, [_FORWARD], derivative=Derivative(lambda y, x, eps: Backward(_unit_norm_backward, (x, eps))))
def unit_norm(input: Tensor, eps: float) -> Call:
    return _call(_formula, eps, x=input)
