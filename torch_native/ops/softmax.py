"""`softmax` and `log_softmax`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_native.calls import examples
from torch_native.calls.declaration import Args, Backward, Call, Kwargs, Lowered, Op
from torch_native.calls.reducing import as_dtype
from torch_native.calls.routing import front, part
from torch_native.calls.row_calls import Formula, Operand, Result, autocast_dtype, floating_dtype, one_dim, row_call
from torch_native.errors import Declined
from torch_native.expressions.formats import FLOATS
from torch_native.expressions.functions import exp, precise_log
from torch_native.expressions.rows import row_exponentials, row_sum
from torch_native.expressions.values import Value, where
from torch_native.plans.row_programs import Kind

aten = torch.ops.aten


def _softmax(x: Value) -> Value:
    peak, total = row_exponentials(x)
    return exp(x - peak) * (1 / total)


def _safe_softmax(x: Value) -> Value:
    peak, total = row_exponentials(x)
    return exp(x - peak) * where(total == 0, 0, 1 / total)


def _log_softmax(x: Value) -> Value:
    peak, total = row_exponentials(x)
    return (x - peak) - precise_log(total)


def _softmax_gradient(y: Value, gradient: Value) -> Value:
    return y * (gradient - row_sum(gradient * y))


def _log_softmax_gradient(y: Value, gradient: Value) -> Value:
    return gradient - exp(y) * row_sum(gradient)


def _forward(formula: Formula, input: Tensor, dim: int, dtype: torch.dtype | None) -> Call:
    dims, dtype = one_dim(input, dim), as_dtype(dtype) or floating_dtype(input)
    if dtype not in FLOATS:
        raise Declined(f"the result cannot be {dtype}")
    return row_call(formula, dims, [Result(Kind.FULL, dtype, input.shape)], x=Operand(Kind.FULL, input, dtype))


def _declare(name: str, formula: Formula, gradient_formula: Formula) -> tuple[Op, Op]:
    """ATen's two ops for one function. Ours take any pair of dtypes, and ATen's only float16 with float32."""

    def backward_in_torch(gradient: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Any:
        return getattr(aten, f"_{name}_backward_data")(gradient, y, dim, y.dtype).to(dtype)

    @part(
        backward_in_torch,
        "(Tensor grad_output, Tensor output, int dim, ScalarType input_dtype) -> Tensor",
        name=f"{name}_backward",
        aten=f"_{name}_backward_data",
        examples=lambda dtype: (((y, y, 1, dtype), {}) for y in examples.rows(dtype)),
    )
    def backward(gradient: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Call:
        floating_dtype(y, gradient)
        if dtype not in FLOATS or gradient.shape != y.shape:
            raise Declined("the gradient does not fit the output")
        operands = {"y": Operand(Kind.FULL, y), "gradient": Operand(Kind.FULL, gradient)}
        return row_call(gradient_formula, one_dim(y, dim), [Result(Kind.FULL, dtype, y.shape)], **operands)

    def in_torch(input: Tensor, dim: int, half_to_float: bool, dtype: torch.dtype | None = None) -> Any:
        return getattr(aten, f"_{name}")(input.to(dtype or input.dtype), dim, half_to_float)

    @part(
        in_torch,
        "(Tensor self, int dim, bool half_to_float, ScalarType? dtype=None) -> Tensor",
        name=name,
        aten=f"_{name}",
        backward=lambda y, input, dim, *_: Backward(backward.function, (y, dim, input.dtype)),
    )
    def forward(input: Tensor, dim: int, half_to_float: bool, dtype: torch.dtype | None = None) -> Call:
        if half_to_float and input.dtype != torch.float16:
            raise Declined("only float16 has `half_to_float`")
        return _forward(formula, input, dim, torch.float32 if half_to_float else dtype)

    return forward, backward


def _examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    return (((x, 1), {}) for x in (*examples.rows(dtype), *examples.batches(dtype)))


@part(
    aten._safe_softmax,
    aten="_safe_softmax",
    examples=lambda dtype: (((x, 1), {}) for x in examples.rows(dtype)),
)
def safe_softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Call:
    """What attention calls. A row of only -inf gives zeros."""
    return _forward(_safe_softmax, input, dim, dtype)


def _lowered(name: str, input: Tensor, dim: int | None, stacklevel: Any, dtype: torch.dtype | None) -> Lowered:
    if isinstance(stacklevel, torch.dtype):  # the third argument of torch.softmax
        dtype = stacklevel
    if dim is None and isinstance(input, Tensor):
        warning = f"Implicit dimension choice for {name} has been deprecated. Change the call to include dim=X."
        return _lowered(name, input, int(input.dim() not in (0, 1, 3)), None, dtype)._replace(warning=warning)
    return Lowered((input, dim, False, dtype or autocast_dtype(input)))


@front(functional.softmax, *_declare("softmax", _softmax, _softmax_gradient), safe_softmax, examples=_examples)
def softmax(input: Tensor, dim: int | None = None, _stacklevel: Any = 3, dtype: torch.dtype | None = None) -> Lowered:
    """`torch.nn.functional.softmax`. A cast to `dtype` is done in registers."""
    return _lowered("softmax", input, dim, _stacklevel, dtype)


@front(functional.log_softmax, *_declare("log_softmax", _log_softmax, _log_softmax_gradient), examples=_examples)
def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: Any = 3, dtype: torch.dtype | None = None
) -> Lowered:
    """`torch.nn.functional.log_softmax`. A cast to `dtype` is done in registers."""
    return _lowered("log_softmax", input, dim, _stacklevel, dtype)
