"""Views, and the copies that are made of them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import cast

import torch
from torch import Tensor

from torch_native.fusion.lowering.decompositions.rules import Rules

aten = torch.ops.aten

RULES = Rules()


@RULES.of(aten.split_with_sizes.default)
def _split(x: Tensor, lengths: Sequence[int], dim: int = 0) -> list[Tensor]:
    starts = accumulate(lengths, initial=0)
    return [aten.slice(x, dim, start, start + length) for start, length in zip(starts, lengths, strict=False)]


@RULES.of(aten.unbind.int)
def _unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [x.select(dim, index) for index in range(x.shape[dim])]


@RULES.of(aten.roll.default)
def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return cast(Tensor, _roll(x.reshape(-1), shifts, [0])).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        if x.dim() and (moved := _wrapped(shift, x.shape[dim])):
            x = torch.cat([aten.slice(x, dim, x.shape[dim] - moved), aten.slice(x, dim, 0, x.shape[dim] - moved)], dim)
    return x.clone()


def _wrapped(shift: int, extent: int) -> int:
    """It has a remainder in its expression only if it needs one."""
    if shift <= -extent or shift >= extent:
        return shift % extent
    return shift + extent if shift < 0 else shift


@RULES.of(aten.constant_pad_nd.default)
def _pad(x: Tensor, pads: Sequence[int], value: float = 0) -> Tensor:
    for dim, before, after in zip(reversed(range(x.dim())), pads[::2], pads[1::2], strict=False):
        inner = aten.slice(x, dim, -before if before < 0 else 0, after if after < 0 else None)
        first, last = (
            x.new_full([*x.shape[:dim], n, *x.shape[dim + 1 :]], value) if n > 0 else None for n in (before, after)
        )
        x = torch.cat([part for part in (first, inner, last) if part is not None], dim)
    return x


@RULES.of(aten.repeat.default)
def _repeat(x: Tensor, counts: Sequence[int]) -> Tensor:
    shape = [*[1] * (len(counts) - x.dim()), *x.shape]
    pairs = list(zip(counts, shape, strict=True))
    repeated = x.reshape([each for extent in shape for each in (1, extent)]).expand([n for pair in pairs for n in pair])
    return repeated.clone(memory_format=torch.contiguous_format).view(list(map(prod, pairs)))


@RULES.of(aten.arange.start_step)
def _arange(
    start: int, end: int, step: int = 1, *, dtype: torch.dtype | None = None, device: torch.device, **unused: object
) -> object:
    if not all(isinstance(each, int | torch.SymInt) for each in (start, end, step)):
        return NotImplemented
    length = end - start if step == 1 else -((start - end) // step)
    indices = torch.ops.prims.iota(
        length, start=start, step=step, dtype=torch.int64, device=device, requires_grad=False
    )
    return indices.to(dtype or torch.int64)
