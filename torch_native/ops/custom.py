"""`reduce`: a user's own `Reduction`. It has no counterpart in torch to fall back on, so it raises its own errors."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_native.expressions.reduction import Definition, Reduction, definition_of, parameter_words
from torch_native.ops.reducing import Dims, Recipe, reduction_call
from torch_native.ops.routing import Op
from torch_native.ops.tensors import Declined, DimOutOfRange
from torch_native.runtime.executable import Call
from torch_native.runtime.torch_private import is_transformed


def _custom(source: torch.dtype, count: int, out: None, definition: Definition) -> Recipe:
    return Recipe(definition.instance(), source)


def _prepare(x: Tensor, reduction: Reduction, dim: Dims = None, keepdim: bool = False) -> Call:
    call = reduction_call(_custom, x, dim, keepdim, None, definition_of(reduction))
    return (*call[:4], parameter_words(reduction, x.dtype))


def reduce(x: Tensor, reduction: Reduction, dim: Dims = None, keepdim: bool = False) -> Any:
    """Reduces the dims `dim` of `x`, by default all. Returns a tensor, or two if the reduction has two outputs."""
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(reduce)(x, reduction, dim, keepdim)
    if not isinstance(x, Tensor):
        raise TypeError(f"reduce() takes a tensor, not {type(x).__name__}")
    if (x.requires_grad and torch.is_grad_enabled()) or is_transformed(x):
        raise RuntimeError(
            "reduce() has no derivative or batching rule: detach the input, or wrap the call in an autograd.Function"
        )
    try:
        call = _prepare(x, reduction, dim, keepdim)
    except DimOutOfRange as refusal:
        raise IndexError(str(refusal)) from None
    except Declined as refusal:
        hint = "" if x.is_cuda else "; CPU tensors need `with torch_native.interpret():`"
        raise RuntimeError(f"reduce() cannot run because {refusal}{hint}") from None
    return REDUCE.run(call)


REDUCE = Op("reduce", "", _prepare, reduce)
