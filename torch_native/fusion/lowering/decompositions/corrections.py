"""Where torch's own rule for an op differs from its kernel, in some version."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_native.fusion.lowering.decompositions.rules import Rules, wide
from torch_native.torch_private import decomposition_of

aten = torch.ops.aten

RULES = Rules()


@RULES.of(aten.native_dropout_backward.default)
def _dropout_backward(gradient: Tensor, mask: Tensor, scale: float) -> Tensor:
    """The kernel does not round the scale to 16 bits."""
    return (wide(gradient) * torch.where(mask, wide(gradient).new_full((), scale), 0)).to(gradient.dtype)


@RULES.of(aten.linalg_vector_norm.default)
def _vector_norm(
    x: Tensor,
    order: float = 2,
    dims: Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> object:
    """The rule of torch 2.11 keeps a dim of size 1 that is counted from the end."""
    from_the_start = dims and [dim % (x.dim() or 1) for dim in dims]
    return decomposition_of(aten.linalg_vector_norm.default)(x, order, from_the_start, keepdim, dtype=dtype)
