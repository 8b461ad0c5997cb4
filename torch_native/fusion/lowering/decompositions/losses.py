"""The negative log-likelihood. Its gradient is a plain scatter, whose sum along a row takes no reduction."""

from __future__ import annotations

import torch
from torch import Tensor

from torch_native.fusion.lowering.decompositions.rules import Rules, wide
from torch_native.ir.formats import compute_type

aten = torch.ops.aten

RULES = Rules()
_NO_REDUCTION, _MEAN = range(2)


def _class_weights(x: Tensor, target: Tensor, weight: Tensor | None, ignored: int) -> tuple[Tensor, Tensor, Tensor]:
    """Whether each target counts, its class if so, and its weight. They keep the dim of the classes."""
    dim = min(1, x.dim() - 1)
    counts = (target != ignored).view([*x.shape[:dim], 1, *x.shape[dim + 1 :]])
    classes = torch.where(counts, target.view(counts.shape).long(), 0)
    if weight is None:
        return counts, classes, counts.to(compute_type(x.dtype))
    by_class = weight.view(-1, *[1] * (x.dim() - 2)).expand(x.shape)
    return counts, classes, torch.where(counts, wide(by_class.gather(dim, classes)), 0)


@RULES.of(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def _loss(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> tuple[Tensor, Tensor]:
    counts, classes, weights = _class_weights(x, target, weight, ignored)
    losses = torch.where(counts, -wide(x.gather(min(1, x.dim() - 1), classes)) * weights, 0)
    if reduction == _NO_REDUCTION and x.dim() > 1:
        return losses.to(x.dtype).view(target.shape), x.new_zeros(())
    total = weights.sum()
    return (losses.sum() / total if reduction == _MEAN else losses.sum()).to(x.dtype), total.to(x.dtype)


@RULES.of(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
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
