"""`amax`, `amin`, `aminmax`, `argmax` and `argmin`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_native.expressions.builtin import ArgExtreme, Max, Min, MinMax
from torch_native.expressions.formats import FLOATS, SIGNED
from torch_native.expressions.reduction import Reduction
from torch_native.ops.reducing import Dims, Recipe, reduction_call
from torch_native.ops.routing import drop_in
from torch_native.ops.tensors import Declined, as_index
from torch_native.runtime.executable import Call

_ORDERED = FLOATS | SIGNED | {torch.uint8, torch.bool}


def _extreme(source: torch.dtype, count: int, out: torch.dtype | None, kind: type[Reduction], *options: bool) -> Recipe:
    if not count:
        raise Declined("an empty dim has no extreme")
    if source not in _ORDERED or (source == torch.bool and kind is ArgExtreme):
        raise Declined(f"{source} has no order here")
    return Recipe(kind(*options), source)


def _one_dim(dim: int | None) -> int | None:
    return None if dim is None else as_index(dim)


def _aminmax_schema(*args: Any, out: Any = None, **kwargs: Any) -> tuple[Any, ...]:
    return args, kwargs if out is None else {**kwargs, "min": out[0], "max": out[1]}


@drop_in(torch.amax)
def amax(input: Tensor, dim: Dims = (), keepdim: bool = False, *, out: Tensor | None = None) -> Call:
    """`torch.amax`."""
    return reduction_call(_extreme, input, dim, keepdim, None if out is None else (out,), Max)


@drop_in(torch.amin)
def amin(input: Tensor, dim: Dims = (), keepdim: bool = False, *, out: Tensor | None = None) -> Call:
    """`torch.amin`."""
    return reduction_call(_extreme, input, dim, keepdim, None if out is None else (out,), Min)


@drop_in(torch.aminmax, pair=torch.return_types.aminmax, to_schema=_aminmax_schema)
def aminmax(
    input: Tensor, *, dim: int | None = None, keepdim: bool = False, out: tuple[Tensor, Tensor] | None = None
) -> Call:
    """`torch.aminmax`, in one pass."""
    if out is not None and (not isinstance(out, tuple | list) or len(out) != 2):
        raise Declined("`out` is not a pair")
    return reduction_call(_extreme, input, _one_dim(dim), keepdim, out, MinMax)


@drop_in(torch.argmax)
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False, *, out: Tensor | None = None) -> Call:
    """`torch.argmax`: the index of the first NaN, or else of the first maximum."""
    return reduction_call(_extreme, input, _one_dim(dim), keepdim, None if out is None else (out,), ArgExtreme, True)


@drop_in(torch.argmin)
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False, *, out: Tensor | None = None) -> Call:
    """`torch.argmin`: the index of the first NaN, or else of the first minimum."""
    return reduction_call(_extreme, input, _one_dim(dim), keepdim, None if out is None else (out,), ArgExtreme, False)
