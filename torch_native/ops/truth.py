"""`any`, `all` and `count_nonzero`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_native.calls.declaration import Call
from torch_native.calls.reducing import Dims, Elements, Recipe, as_dims, reduction_call, reduction_examples
from torch_native.calls.routing import drop_in
from torch_native.errors import Unfused
from torch_native.expressions.reduction import Reduction
from torch_native.expressions.values import Value
from torch_native.ops.sum_mean import Sum


@dataclass
class Truth(Reduction):
    of_all: bool
    result: torch.dtype

    @property
    def outputs(self) -> tuple[torch.dtype, ...]:
        return (self.result,)

    def identity(self) -> Any:
        return self.of_all

    def combine(self, a: Value, b: Value) -> Value:
        return a & b if self.of_all else a | b


class Count(Sum):
    outputs = (torch.int64,)

    @property
    def fields(self) -> tuple[torch.dtype, ...]:
        return (self.index_dtype,)


def _truth(elements: Elements, of_all: bool) -> Recipe:
    is_byte = (elements.out_dtype or elements.dtype) == torch.uint8
    return Recipe(Truth(of_all, torch.uint8 if is_byte else torch.bool), torch.bool)


def _count(elements: Elements) -> Recipe:
    return Recipe(Count(), torch.bool)


def _call(of_all: bool, input: Tensor, dim: Dims, keepdim: bool, out: Tensor | None) -> Call:
    if dim is not None and not as_dims(dim):
        raise Unfused("there is nothing to reduce")  # unlike in a sum
    return reduction_call(_truth, input, dim, keepdim, out, of_all)


_VARIANTS = ("default", "dim", "dims", "out", "dims_out", "all_out")


@drop_in(torch.any, examples=reduction_examples, variants=_VARIANTS)
def any(input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None) -> Call:
    """`torch.any`."""
    return _call(False, input, dim, keepdim, out)


@drop_in(torch.all, examples=reduction_examples, variants=_VARIANTS)
def all(input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None) -> Call:
    """`torch.all`."""
    return _call(True, input, dim, keepdim, out)


@drop_in(
    torch.count_nonzero,
    examples=reduction_examples,
    variants=("dim_IntList",),
    to_schema=lambda input, dim=None: ((input, as_dims(dim)), {}),
)
def count_nonzero(input: Tensor, dim: Dims = None) -> Call:
    """`torch.count_nonzero`."""
    return reduction_call(_count, input, dim, False, None)
