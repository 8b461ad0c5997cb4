"""`vector_norm`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from torch_native.calls.declaration import Call
from torch_native.calls.reducing import Dims, Elements, Recipe, as_dtype, reduction_call, reduction_examples
from torch_native.calls.routing import drop_in
from torch_native.errors import Declined
from torch_native.expressions.formats import FLOATS
from torch_native.expressions.functions import Complex, abs_squared, maximum, minimum, sqrt
from torch_native.expressions.reduction import Reduction
from torch_native.expressions.values import Value, where

_INEXACT = FLOATS | {torch.complex64, torch.complex128}
_ORDERS: dict[Any, str] = {0: "0", 1: "1", 2: "2", math.inf: "inf", -math.inf: "-inf"}


@dataclass
class Norm(Reduction):
    order: str  # a string, so that it is compiled in: "0", "1", "2", "inf" or "-inf"

    @property
    def fields(self) -> tuple[torch.dtype, ...]:
        return (self.compute_dtype.to_real(),)

    @property
    def outputs(self) -> tuple[torch.dtype, ...]:
        return (self.dtype.to_real(),)

    def identity(self) -> Any:
        return math.inf if self.order == "-inf" else 0

    def load(self, x: Any) -> Any:
        if self.order == "2" and isinstance(x, Complex):  # an infinite part outweighs a NaN, as in `abs`
            return where((abs(x.real) == math.inf) | (abs(x.imag) == math.inf), math.inf, abs_squared(x))
        return abs_squared(x) if self.order == "2" else abs(x) != 0 if self.order == "0" else abs(x)

    def combine(self, a: Value, b: Value) -> Value:
        return maximum(a, b) if self.order == "inf" else minimum(a, b) if self.order == "-inf" else a + b

    def project(self, total: Value) -> Value:
        return sqrt(total) if self.order == "2" else total


def _norm(elements: Elements, order: str, dtype: torch.dtype | None) -> Recipe:
    source = elements.dtype
    dtype = dtype or source
    is_inexact = {source, dtype} <= _INEXACT and dtype.is_complex == source.is_complex
    if not is_inexact or torch.promote_types(source, dtype) != dtype:
        raise Declined(f"there is no norm of {source} as {dtype}")
    if not elements.count and "inf" in order:
        raise Declined("an empty dim has no extreme")
    # The norm of one element is its magnitude, even where its square would overflow or underflow.
    return Recipe(Norm("inf" if elements.count == 1 and order == "2" else order), dtype)


@drop_in(torch.linalg.vector_norm, examples=reduction_examples, aten="linalg_vector_norm", autocasts=True)
def vector_norm(
    input: Tensor,
    ord: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Call:
    """`torch.linalg.vector_norm`. Orders other than 0, 1, 2 and the two infinities go to torch."""
    if not isinstance(ord, Real) or ord not in _ORDERS:
        raise Declined(f"the kernels have orders {', '.join(_ORDERS.values())}, not {ord}")
    return reduction_call(_norm, input, dim, keepdim, out, _ORDERS[ord], as_dtype(dtype))
