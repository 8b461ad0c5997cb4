"""The checks that the norms over channels share."""

from __future__ import annotations

import torch
from torch import Tensor

from torch_native.calls.row_calls import floating_dtype
from torch_native.calls.tensors import describe
from torch_native.errors import Declined, Unfused
from torch_native.expressions.formats import compute_type


def check_channels(x: Tensor, *vectors: Tensor | None) -> None:
    floating_dtype(x)
    if not x.numel():
        raise Unfused("there is nothing to compute")
    if x.dim() < 2 or any(describe(each).shape != x.shape[1:2] for each in vectors if each is not None):
        raise Declined("the input has no channels, or a vector has not one element for each")


def parameter_dtype(x: Tensor, *vectors: Tensor | None) -> torch.dtype | None:
    """That of the vectors which are given: the input's, or float32 beside a 16-bit input."""
    given = [each for each in vectors if each is not None]
    dtype = floating_dtype(*given) if given else None
    if dtype not in (None, x.dtype, compute_type(x.dtype)):
        raise Declined(f"a vector of {dtype} does not go with an input of {x.dtype}")
    return dtype
