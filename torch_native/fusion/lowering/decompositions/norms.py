"""The norms. Each is the same two formulas, along other dims."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple, cast

import torch
from torch import Tensor

from torch_native.fusion.lowering.decompositions.rules import Rules, Update, wide

aten = torch.ops.aten

RULES = Rules()
UPDATING_RULES = Rules()  # these take an `Update` first


class _Norm(NamedTuple):
    dims: list[int]  # that it reduces
    weight_shape: list[int]  # as it is broadcast
    has_weight_in_row: bool = False  # each element of a row has its own

    def statistics(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The variance and the mean."""
        return torch.var_mean(wide(x), self.dims, correction=0, keepdim=True)

    def forward(self, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        centred = wide(x) - mean
        factor = rstd
        if weight is not None and self.has_weight_in_row:
            centred = centred * rstd
            factor = self._broadcast(weight)
        elif weight is not None:
            factor = rstd * self._broadcast(weight)
        return (centred * factor if bias is None else torch.addcmul(self._broadcast(bias), centred, factor)).to(x.dtype)

    def backward(
        self, gradient: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of the input, the weight and the bias."""
        gradient = wide(gradient)
        centred = wide(x) - mean
        scaled = gradient if weight is None else gradient * self._broadcast(weight)
        slope = (scaled * centred).mean(self.dims, True) * rstd * rstd
        of_x = torch.addcmul(scaled - scaled.mean(self.dims, True), centred, -slope) * rstd
        return of_x.to(x.dtype), self.summed(gradient * (centred * rstd)), self.summed(gradient)

    def summed(self, terms: Tensor) -> Tensor:
        """To the shape of the weight."""
        return terms.sum_to_size(self.weight_shape)

    def _broadcast(self, vector: Tensor) -> Tensor:
        return wide(vector).view(self.weight_shape)


def _wanted(
    gradients: Sequence[Tensor], mask: Sequence[bool], shape: Sequence[int], dtypes: Sequence[torch.dtype]
) -> tuple[Tensor | None, ...]:
    """With the shape and the dtypes of the weight and the bias."""
    of_x, *others = gradients
    shaped = [each.reshape(shape).to(dtype) for each, dtype in zip(others, dtypes, strict=True)]
    return tuple(each if is_wanted else None for each, is_wanted in zip([of_x, *shaped], mask, strict=True))


def _dtype_of(parameter: Tensor | None, x: Tensor) -> torch.dtype:
    return x.dtype if parameter is None else parameter.dtype


def _over_last_dims(x: Tensor, shape: Sequence[int]) -> _Norm:
    first = x.dim() - len(shape)
    return _Norm(list(range(first, x.dim())), list(x.shape[first:]), has_weight_in_row=True)


@RULES.of(aten.native_layer_norm.default)
def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Here and in group norm the statistics may be wider than ATen's. Only the rule for the gradients reads them."""
    norm = _over_last_dims(x, shape)
    variance, mean = norm.statistics(x)
    rstd = torch.rsqrt(variance + eps)
    return norm.forward(x, mean, rstd, weight, bias).contiguous(), mean, rstd


@RULES.of(aten.native_layer_norm_backward.default)
def _layer_norm_backward(
    gradient: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    of_x, *others = _over_last_dims(x, shape).backward(gradient, x, mean, rstd, weight)
    return _wanted([of_x.contiguous(), *others], mask, shape, [_dtype_of(weight, x), _dtype_of(bias, x)])


def _over_the_batch(x: Tensor) -> _Norm:
    return _Norm([0, *range(2, x.dim())], [x.shape[1], *[1] * (x.dim() - 2)])


@UPDATING_RULES.of(aten.native_batch_norm.default, aten._native_batch_norm_legit.default)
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
    norm = _over_the_batch(x)
    if training:
        variance, mean = (each.flatten() for each in norm.statistics(x))
        count = prod(x.shape[dim] for dim in norm.dims)
        for running, new in ((running_mean, mean), (running_var, variance * count / (count - 1))):
            if running is not None:
                update(running, (momentum * new + (1 - momentum) * wide(running)).to(running.dtype))
    else:
        mean, variance = (wide(cast(Tensor, each)).clone() for each in (running_mean, running_var))
    rstd = torch.rsqrt(variance + eps)
    return norm.forward(x, mean.view(norm.weight_shape), rstd.view(norm.weight_shape), weight, bias), mean, rstd


@UPDATING_RULES.of(aten.cudnn_batch_norm.default)
def _cudnn_batch_norm(update: Update, x: Tensor, *args: object) -> tuple[Tensor, ...]:
    return *cast("tuple[Tensor, ...]", _batch_norm(update, x, *args)), x.new_zeros(0, dtype=torch.uint8)


@RULES.of(aten._native_batch_norm_legit.no_stats)
def _batch_norm_with_no_statistics(x: Tensor, weight: Tensor | None, bias: Tensor | None, *args: object) -> object:
    return _batch_norm(None, x, weight, bias, None, None, *args)


@RULES.of(aten._native_batch_norm_legit_no_training.default)
def _frozen_batch_norm(*args: object) -> object:
    *tensors, momentum, eps = args
    return _batch_norm(None, *tensors, False, momentum, eps)


@RULES.of(aten.native_batch_norm_backward.default)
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
    """A channel has one weight, so its two sums serve all three gradients."""
    norm = _over_the_batch(x)
    if not training:
        mean = wide(running_mean)
        rstd = torch.rsqrt(wide(running_var) + eps)
    factor = (rstd if weight is None else rstd * wide(weight)).view(norm.weight_shape)
    rstd = rstd.view(norm.weight_shape)
    gradient = wide(gradient)
    centred = wide(x) - mean.view(norm.weight_shape)
    of_weight = norm.summed(gradient * centred) * rstd if training else norm.summed(gradient * (centred * rstd))
    of_bias = norm.summed(gradient)
    if training:
        count = prod(x.shape[dim] for dim in norm.dims)
        gradient = torch.addcmul(gradient - of_bias / count, centred, -of_weight * rstd / count)
    return _wanted([(gradient * factor).to(x.dtype), of_weight, of_bias], mask, [-1], [_dtype_of(weight, x)] * 2)


@RULES.of(aten.cudnn_batch_norm_backward.default)
def _cudnn_batch_norm_backward(x: Tensor, gradient: Tensor, *args: object) -> object:
    *tensors, eps, _reserve = args
    return _batch_norm_backward(gradient, x, *tensors, True, eps, [True] * 3)


def _in_groups(x: Tensor, groups: int) -> tuple[Tensor, _Norm]:
    grouped = x.unflatten(1, (groups, x.shape[1] // groups))
    return grouped, _Norm(list(range(2, grouped.dim())), [*grouped.shape[1:3], *[1] * (x.dim() - 2)])


@RULES.of(aten.native_group_norm.default)
def _group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    plane: int,
    groups: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    grouped, norm = _in_groups(x, groups)
    variance, mean = norm.statistics(grouped)
    rstd = torch.rsqrt(variance + eps)
    return norm.forward(grouped, mean, rstd, weight, bias).flatten(1, 2), mean.flatten(1), rstd.flatten(1)


@RULES.of(aten.native_group_norm_backward.default)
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
    grouped, norm = _in_groups(x, groups)
    mean, rstd = (each.view(batch, groups, *[1] * len(norm.dims)) for each in (mean, rstd))
    of_x, *others = norm.backward(gradient.reshape(grouped.shape), grouped, mean, rstd, weight)
    return _wanted([of_x.flatten(1, 2), *others], mask, [-1], [_dtype_of(weight, x)] * 2)
