"""ATen's ops in terms of those that have a lowering, where torch's own rule has other ops or takes more passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate
from math import prod
from typing import cast

import torch
from torch import Tensor

from torch_native.fusion.lowering.nodes import KNOWN
from torch_native.ir.formats import compute_type
from torch_native.torch_private import OpOverload, core_decompositions

Rule = Callable[..., object]
Update = Callable[[Tensor, Tensor], None]  # takes a running statistic and its new value

aten = torch.ops.aten

_NO_REDUCTION, _MEAN = range(2)
_rules: dict[OpOverload, Rule] = {}
_updating_rules: dict[OpOverload, Rule] = {}  # these take an `Update` first


@cache
def _all_rules() -> dict[OpOverload, Rule]:
    torchs = {op: rule for op, rule in core_decompositions().items() if op.overloadpacket.__name__ not in KNOWN}
    return torchs | _rules


def decompositions(update: Update) -> dict[OpOverload, Rule]:
    return _all_rules() | {op: partial(rule, update) for op, rule in _updating_rules.items()}


def may_lower(op: OpOverload) -> bool:
    is_known = op.namespace == "aten" and op.overloadpacket.__name__ in KNOWN
    return is_known or op in _all_rules() or op in _updating_rules


def _rule_for(*ops: OpOverload, table: dict[OpOverload, Rule] = _rules) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        table.update(dict.fromkeys(ops, rule))
        return rule

    return register


def _wide(x: Tensor) -> Tensor:
    return x.to(compute_type(x.dtype))


def _positions(x: Tensor, dim: int) -> Tensor:
    """Along one dim, ready to be broadcast."""
    return torch.arange(x.shape[dim], device=x.device).view(-1, *[1] * (x.dim() - 1 - dim % x.dim()))


# Views and copies.


@_rule_for(aten.split_with_sizes.default)
def _split(x: Tensor, lengths: Sequence[int], dim: int = 0) -> list[Tensor]:
    starts = accumulate(lengths, initial=0)
    return [aten.slice(x, dim, start, start + length) for start, length in zip(starts, lengths, strict=False)]


@_rule_for(aten.unbind.int)
def _unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [x.select(dim, index) for index in range(x.shape[dim])]


@_rule_for(aten.roll.default)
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


@_rule_for(aten.constant_pad_nd.default)
def _pad(x: Tensor, pads: Sequence[int], value: float = 0) -> Tensor:
    for dim, before, after in zip(reversed(range(x.dim())), pads[::2], pads[1::2], strict=False):
        inner = aten.slice(x, dim, -before if before < 0 else 0, after if after < 0 else None)
        first, last = (x.new_full([*x.shape[:dim], n, *x.shape[dim + 1 :]], value) if n > 0 else None for n in (before, after))
        x = torch.cat([part for part in (first, inner, last) if part is not None], dim)
    return x


@_rule_for(aten.repeat.default)
def _repeat(x: Tensor, counts: Sequence[int]) -> Tensor:
    shape = [*[1] * (len(counts) - x.dim()), *x.shape]
    pairs = list(zip(counts, shape, strict=True))
    repeated = x.reshape([each for extent in shape for each in (1, extent)]).expand([n for pair in pairs for n in pair])
    return repeated.clone(memory_format=torch.contiguous_format).view(list(map(prod, pairs)))


@_rule_for(aten.arange.start_step)
def _arange(
    start: int, end: int, step: int = 1, *, dtype: torch.dtype | None = None, device: torch.device, **unused: object
) -> object:
    if not all(isinstance(each, int | torch.SymInt) for each in (start, end, step)):
        return NotImplemented
    length = end - start if step == 1 else -((start - end) // step)
    indices = torch.ops.prims.iota(length, start=start, step=step, dtype=torch.int64, device=device, requires_grad=False)
    return indices.to(dtype or torch.int64)


# Extremes.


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
    _rule_for(_plain.dim)(partial(_with_index, _extreme))
    _rule_for(_plain.default)(partial(_of_all, _extreme))
    _rule_for(_indexed.default)(partial(_index_of, _extreme))
    _rule_for(_logical.default, _logical.dim, _logical.dims)(partial(_truth, _extreme))


# The loss.


def _class_weights(x: Tensor, target: Tensor, weight: Tensor | None, ignored: int) -> tuple[Tensor, Tensor, Tensor]:
    """Whether each target counts, its class if so, and its weight. They keep the dim of the classes."""
    dim = min(1, x.dim() - 1)
    counts = (target != ignored).view([*x.shape[:dim], 1, *x.shape[dim + 1 :]])
    classes = torch.where(counts, target.view(counts.shape).long(), 0)
    if weight is None:
        return counts, classes, counts.to(compute_type(x.dtype))
    by_class = weight.view(-1, *[1] * (x.dim() - 2)).expand(x.shape)
    return counts, classes, torch.where(counts, _wide(by_class.gather(dim, classes)), 0)


@_rule_for(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def _loss(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> tuple[Tensor, Tensor]:
    counts, classes, weights = _class_weights(x, target, weight, ignored)
    losses = torch.where(counts, -_wide(x.gather(min(1, x.dim() - 1), classes)) * weights, 0)
    if reduction == _NO_REDUCTION and x.dim() > 1:
        return losses.to(x.dtype).view(target.shape), x.new_zeros(())
    total = weights.sum()
    return (losses.sum() / total if reduction == _MEAN else losses.sum()).to(x.dtype), total.to(x.dtype)


@_rule_for(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def _loss_backward(
    gradient: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, total: Tensor
) -> Tensor:
    counts, classes, weights = _class_weights(x, target, weight, ignored)
    if reduction == _MEAN:
        gradient = gradient / total
    elif gradient.dim():
        gradient = gradient.unsqueeze(1)
    at_target = torch.where(counts, -weights * gradient, 0).to(x.dtype)
    return torch.zeros_like(x, memory_format=torch.contiguous_format).scatter(min(1, x.dim() - 1), classes, at_target)


# The norms over channels.


def _by_channel(vector: Tensor | None, shape: Sequence[int]) -> Tensor | None:
    return None if vector is None else _wide(vector).view(shape)


def _normed(x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    y = (_wide(x) - mean) * (rstd if weight is None else rstd * weight)
    return (y if bias is None else y + bias).to(x.dtype)


def _parameter_gradients(
    gradient: Tensor, normed: Tensor, dims: Sequence[int], dtype: torch.dtype, mask: Sequence[bool]
) -> list[Tensor | None]:
    terms = gradient * normed, gradient
    return [each.sum(dims).reshape(-1).to(dtype) if wanted else None for each, wanted in zip(terms, mask, strict=True)]


def _norm_gradient(scaled: Tensor, normed: Tensor, dims: Sequence[int]) -> Tensor:
    """But for the factor `rstd`."""
    return scaled - scaled.mean(dims, True) - normed * (scaled * normed).mean(dims, True)


def _batch_layout(x: Tensor) -> tuple[list[int], list[int]]:
    """The reduced dims, and the shape of a vector."""
    return [0, *range(2, x.dim())], [-1, *[1] * (x.dim() - 2)]


@_rule_for(aten.native_batch_norm.default, aten._native_batch_norm_legit.default, table=_updating_rules)
def _batch_norm(
    update: Update,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    dims, shape = _batch_layout(x)
    if training:
        variance, mean = torch.var_mean(_wide(x), dims, correction=0)
        count = x.numel() // x.shape[1]
        for running, new in ((running_mean, mean), (running_var, variance * count / (count - 1))):
            if running is not None:
                update(running, (momentum * new + (1 - momentum) * _wide(running)).to(running.dtype))
    else:
        mean, variance = (_wide(cast(Tensor, each)).clone() for each in (running_mean, running_var))
    rstd = torch.rsqrt(variance + eps)
    return _normed(x, mean.view(shape), rstd.view(shape), _by_channel(weight, shape), _by_channel(bias, shape)), mean, rstd


@_rule_for(aten.cudnn_batch_norm.default, table=_updating_rules)
def _cudnn_batch_norm(update: Update, x: Tensor, *args: object) -> tuple[Tensor, ...]:
    return *cast("tuple[Tensor, ...]", _batch_norm(update, x, *args)), x.new_zeros(0, dtype=torch.uint8)


@_rule_for(aten._native_batch_norm_legit.no_stats)
def _batch_norm_with_no_statistics(x: Tensor, weight: Tensor | None, bias: Tensor | None, *args: object) -> object:
    return _batch_norm(None, x, weight, bias, None, None, *args)


@_rule_for(aten._native_batch_norm_legit_no_training.default)
def _frozen_batch_norm(*args: object) -> object:
    *tensors, momentum, eps = args
    return _batch_norm(None, *tensors, False, momentum, eps)


@_rule_for(aten.native_batch_norm_backward.default)
def _batch_norm_backward(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    mean: Tensor,
    rstd: Tensor,
    training: bool,
    eps: float,
    mask: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    dims, shape = _batch_layout(x)
    if not training:
        mean = _wide(running_mean)
        rstd = torch.rsqrt(_wide(running_var) + eps)
    gradient = _wide(gradient)
    normed = (_wide(x) - mean.view(shape)) * rstd.view(shape)
    factor = rstd if weight is None else rstd * _wide(weight)
    of_x = (_norm_gradient(gradient, normed, dims) if training else gradient) * factor.view(shape)
    dtype = x.dtype if weight is None else weight.dtype
    return of_x.to(x.dtype), *_parameter_gradients(gradient, normed, dims, dtype, mask[1:])


@_rule_for(aten.cudnn_batch_norm_backward.default)
def _cudnn_batch_norm_backward(x: Tensor, gradient: Tensor, *args: object) -> object:
    *tensors, eps, _reserve = args
    return _batch_norm_backward(gradient, x, *tensors, True, eps, [True] * 3)


def _grouped(x: Tensor, groups: int) -> tuple[Tensor, list[int], list[int]]:
    """It in groups, the reduced dims, and the shape of a vector."""
    grouped = x.unflatten(1, (groups, x.shape[1] // groups))
    return grouped, list(range(2, grouped.dim())), [*grouped.shape[1:3], *[1] * (x.dim() - 2)]


@_rule_for(aten.native_group_norm.default)
def _group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, batch: int, channels: int, plane: int, groups: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Its statistics are wider than ATen's. Only the rule for the backward pass reads them."""
    grouped, dims, shape = _grouped(x, groups)
    variance, mean = torch.var_mean(_wide(grouped), dims, correction=0, keepdim=True)
    rstd = torch.rsqrt(variance + eps)
    y = _normed(grouped, mean, rstd, _by_channel(weight, shape), _by_channel(bias, shape))
    return y.flatten(1, 2), mean.view(batch, groups), rstd.view(batch, groups)


@_rule_for(aten.native_group_norm_backward.default)
def _group_norm_backward(
    gradient: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    batch: int,
    channels: int,
    plane: int,
    groups: int,
    mask: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    grouped, dims, shape = _grouped(_wide(x), groups)
    gradient = _wide(gradient).reshape(grouped.shape)
    mean, rstd = (each.view(batch, groups, *[1] * len(dims)) for each in (mean, rstd))
    normed = (grouped - mean) * rstd
    scaled = gradient if weight is None else gradient * _wide(weight).view(shape)
    of_x = (_norm_gradient(scaled, normed, dims) * rstd).flatten(1, 2).to(x.dtype)
    dtype = x.dtype if weight is None else weight.dtype
    return of_x, *_parameter_gradients(gradient, normed, [0, *dims[1:]], dtype, mask[1:])
