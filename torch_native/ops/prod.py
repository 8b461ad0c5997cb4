"""`prod`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_native.calls.declaration import Call
from torch_native.calls.reducing import as_dtype, as_one_dim, reduction_call, reduction_examples
from torch_native.calls.routing import drop_in
from torch_native.expressions.functions import Complex
from torch_native.expressions.reduction import Reduction
from torch_native.ops.sum_mean import like_a_sum


class Product(Reduction):
    def identity(self) -> Any:
        return 1

    def combine(self, a: Any, b: Any) -> Any:
        if isinstance(a, Complex):
            return Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)
        return a * b


@drop_in(
    torch.prod,
    examples=reduction_examples,
    variants=("default", "dim_int", "int_out"),
    autocasts=True,
    out_sets_dtype=True,
)
def prod(
    input: Tensor,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Call:
    """`torch.prod`."""
    return reduction_call(like_a_sum, input, as_one_dim(dim), keepdim, out, as_dtype(dtype), Product)
