"""`prod`."""

from __future__ import annotations

import torch
from torch import Tensor

from torch_native.dispatch.call import Call
from torch_native.dispatch.declaration import DefaultDtype
from torch_native.dispatch.overloads import overloads
from torch_native.dispatch.routing import declare
from torch_native.ir.functions import Complex, Element
from torch_native.ir.reduction import Reduction
from torch_native.ops.arguments import as_dtype, as_one_dim
from torch_native.ops.reductions.problem import reduction_call, reduction_examples
from torch_native.ops.reductions.sum_mean import like_a_sum


class Product(Reduction):
    def identity(self) -> float:
        return 1

    def combine(self, a: Element, b: Element) -> Element:
        if isinstance(a, Complex):
            return Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)
        return a * b


@declare(
    torch.prod,
    overloads("prod", "prod.dim_int", "prod.int_out"),
    reduction_examples,
    default_dtype=DefaultDtype.OUT_OR_AUTOCAST,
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
