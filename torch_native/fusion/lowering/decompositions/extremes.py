"""The ops that are made of `amax` and `amin`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor

from torch_native.fusion.lowering.decompositions.rules import Rule, Rules

aten = torch.ops.aten

RULES = Rules()


def _positions(x: Tensor, dim: int) -> Tensor:
    """Along one dim, ready to be broadcast."""
    return torch.arange(x.shape[dim], device=x.device).view(-1, *[1] * (x.dim() - 1 - dim % x.dim()))


def _with_index(extreme: Rule, x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The index is that of the first NaN, or else of the first tie."""
    if not x.dim():
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    values = cast(Tensor, extreme(x, dim, True))
    dtype = torch.int32 if x.shape[dim] < 2**31 else torch.int64
    candidates = torch.where((x == values) | (x != x), _positions(x, dim).to(dtype), torch.iinfo(dtype).max)
    indices = candidates.amin(dim, keepdim).long()
    return values.view(indices.shape), indices


def _index_of(extreme: Rule, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    if dim is None:
        return _index_of(extreme, x.reshape(-1), 0).view([1] * x.dim() if keepdim else [])
    return _with_index(extreme, x, dim, keepdim)[1]


def _of_all(extreme: Rule, x: Tensor) -> object:
    return extreme(x, list(range(x.dim())))


def _truth(extreme: Rule, x: Tensor, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
    found = x != 0 if dim == [] else cast(Tensor, extreme(x != 0, [] if dim is None else dim, keepdim))
    return found.to(torch.uint8) if x.dtype == torch.uint8 else found


for _extreme, _plain, _indexed, _logical in (
    (torch.amax, aten.max, aten.argmax, aten.any),
    (torch.amin, aten.min, aten.argmin, aten.all),
):
    RULES.of(_plain.dim)(partial(_with_index, _extreme))
    RULES.of(_plain.default)(partial(_of_all, _extreme))
    RULES.of(_indexed.default)(partial(_index_of, _extreme))
    RULES.of(_logical.default, _logical.dim, _logical.dims)(partial(_truth, _extreme))
