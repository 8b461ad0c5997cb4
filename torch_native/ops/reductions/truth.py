"""`any`, `all` and `count_nonzero`."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_native.dispatch.call import Call
from torch_native.dispatch.overloads import Overload, overloads
from torch_native.dispatch.routing import declare
from torch_native.errors import Unfused
from torch_native.ir.monoids import Sum
from torch_native.ir.reduction import Reduction
from torch_native.ir.values import Value
from torch_native.ops.arguments import DimArgument, as_dims
from torch_native.ops.reductions.problem import Elements, Recipe, reduction_call, reduction_examples


@dataclass
class Truth(Reduction):
    of_all: bool
    result: torch.dtype

    @property
    def outputs(self) -> tuple[torch.dtype, ...]:
        return (self.result,)

    def identity(self) -> bool:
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


def _call(of_all: bool, input: Tensor, dim: DimArgument, keepdim: bool, out: Tensor | None) -> Call:
    if dim is not None and not as_dims(dim):
        raise Unfused("there is nothing to reduce")  # unlike in a sum
    return reduction_call(_truth, input, dim, keepdim, out, of_all)


def _overloads_of(name: str) -> list[Overload]:
    variants = ("dim", "dims", "out", "dims_out", "all_out")
    return overloads(name, *(f"{name}.{variant}" for variant in variants))


@declare(torch.any, _overloads_of("any"), reduction_examples)
def any(input: Tensor, dim: DimArgument = None, keepdim: bool = False, *, out: Tensor | None = None) -> Call:
    """`torch.any`."""
    return _call(False, input, dim, keepdim, out)


@declare(torch.all, _overloads_of("all"), reduction_examples)
def all(input: Tensor, dim: DimArgument = None, keepdim: bool = False, *, out: Tensor | None = None) -> Call:
    """`torch.all`."""
    return _call(True, input, dim, keepdim, out)


@declare(
    torch.count_nonzero,
    overloads("count_nonzero.dim_IntList"),
    reduction_examples,
    to_schema=lambda input, dim=None: ((input, as_dims(dim)), {}),
)
def count_nonzero(input: Tensor, dim: DimArgument = None) -> Call:
    """`torch.count_nonzero`."""
    return reduction_call(_count, input, dim, False, None)
