"""`softmax` and `log_softmax`."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from torch_native.dispatch.arguments import Args, Kwargs, autocast_dtype
from torch_native.dispatch.call import Call
from torch_native.dispatch.declaration import Backward, Derivative, Lowered, Route
from torch_native.dispatch.overloads import Overload, overloads
from torch_native.dispatch.routing import declare
from torch_native.errors import Declined, Unfused
from torch_native.ir.formats import FLOATS
from torch_native.ir.formulas import row_log_softmax, row_softmax, row_sum
from torch_native.ir.functions import exp
from torch_native.ir.values import Value
from torch_native.ops import examples
from torch_native.ops.arguments import as_dtype
from torch_native.ops.norms.checks import along_dim, floating_dtype
from torch_native.ops.norms.problem import Formula, Operand, Result, row_call


def _softmax_gradient(y: Value, gradient: Value) -> Value:
    return y * (gradient - row_sum(gradient * y))


def _log_softmax_gradient(y: Value, gradient: Value) -> Value:
    return gradient - exp(y) * row_sum(gradient)


def _call(formula: Formula, input: Tensor, dim: int, dtype: torch.dtype | None, **options: bool) -> Call:
    domain = along_dim(input, dim)
    dtype = as_dtype(dtype) or floating_dtype(input)
    if dtype not in FLOATS:
        raise Declined(f"the result cannot be {dtype}")
    result = Result(domain.full, dtype, input.shape)
    return row_call(formula, domain, [result], x=Operand(input, domain.full, dtype), **options)


def _row_examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for x in examples.rows(dtype):
        yield (x, 1), {}


def _backward_examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for y in examples.rows(dtype):
        yield (y, y, 1, dtype), {}


def _examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for x in (*examples.rows(dtype), *examples.batches(dtype)):
        yield (x, 1), {}


def _declare_parts(name: str, formula: Formula, gradient_formula: Formula) -> list[Callable[..., object]]:
    """ATen's two ops for one function. Ours take any pair of dtypes, and ATen's only float16 with float32."""
    forward = Overload(
        f"_{name}", schema="(Tensor self, int dim, bool half_to_float, ScalarType? dtype=None) -> Tensor"
    )
    backward = Overload(
        f"_{name}_backward_data",
        schema="(Tensor grad_output, Tensor output, int dim, ScalarType input_dtype) -> Tensor",
    )

    def backward_in_torch(gradient: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> object:
        return getattr(torch.ops.aten, backward.name)(gradient, y, dim, y.dtype).to(dtype)

    @declare(backward_in_torch, [backward], _backward_examples, name=f"{name}_backward")
    def _backward(gradient: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Call:
        floating_dtype(y, gradient)
        if dtype not in FLOATS or gradient.shape != y.shape:
            raise Declined("the gradient does not fit the output")
        domain = along_dim(y, dim)
        result = Result(domain.full, dtype, y.shape)
        return row_call(
            gradient_formula, domain, [result], y=Operand(y, domain.full), gradient=Operand(gradient, domain.full)
        )

    def forward_in_torch(input: Tensor, dim: int, half_to_float: bool, dtype: torch.dtype | None = None) -> object:
        return getattr(torch.ops.aten, forward.name)(input.to(dtype or input.dtype), dim, half_to_float)

    def backward_of(
        y: Tensor, input: Tensor, dim: int, half_to_float: bool, dtype: torch.dtype | None = None
    ) -> Backward:
        return Backward(_backward, (y, dim, input.dtype))

    @declare(forward_in_torch, [forward], name=name, derivative=Derivative(backward_of))
    def _forward(input: Tensor, dim: int, half_to_float: bool, dtype: torch.dtype | None = None) -> Call:
        if half_to_float and input.dtype != torch.float16:
            raise Declined("only float16 has `half_to_float`")
        return _call(formula, input, dim, torch.float32 if half_to_float else dtype)

    return [_forward, _backward]


@declare(torch.ops.aten._safe_softmax, overloads("_safe_softmax"), _row_examples)
def _safe_softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Call:
    """What attention calls. A row of only -inf gives zeros."""
    return _call(row_softmax, input, dim, dtype, is_safe=True)


def _lowered(input: Tensor, dim: int | None, stacklevel: int | torch.dtype, dtype: torch.dtype | None) -> Lowered:
    if dim is None:
        raise Unfused("its dim is implicit, which torch has deprecated")
    if isinstance(stacklevel, torch.dtype):  # the third argument of torch.softmax
        dtype = stacklevel
    return Lowered((input, dim, False, dtype or autocast_dtype(input)))


_SOFTMAX_PARTS = [*_declare_parts("softmax", row_softmax, _softmax_gradient), _safe_softmax]
_LOG_SOFTMAX_PARTS = _declare_parts("log_softmax", row_log_softmax, _log_softmax_gradient)


@declare(functional.softmax, examples=_examples, parts=_SOFTMAX_PARTS, route=Route.LOWERED)
def softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int | torch.dtype = 3, dtype: torch.dtype | None = None
) -> Lowered:
    """`torch.nn.functional.softmax`. A cast to `dtype` is done in registers."""
    return _lowered(input, dim, _stacklevel, dtype)


@declare(functional.log_softmax, examples=_examples, parts=_LOG_SOFTMAX_PARTS, route=Route.LOWERED)
def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int | torch.dtype = 3, dtype: torch.dtype | None = None
) -> Lowered:
    """`torch.nn.functional.log_softmax`. A cast to `dtype` is done in registers."""
    return _lowered(input, dim, _stacklevel, dtype)
