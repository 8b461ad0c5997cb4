"""Calls that a survey replaces by others with the same results, which fuse or which move less memory."""

from __future__ import annotations

import operator

import torch
from torch import Tensor

from torch_native.fusion.islands.steps import Step


def rewrite(step: Step) -> None:
    if _assigns_a_number(step):
        step.target = _fill_part
    elif step.target == "new_empty":  # which would have the island that makes its operand run first
        like = step.operands[0].likeness
        step.target = torch.empty
        step.args = step.args[1:]
        given = {name: value for name, value in step.kwargs.items() if value is not None}
        step.kwargs = {"dtype": like.dtype, "device": like.device} | given
    elif _unbinds_a_permuted_product(step):
        x, *dims = *step.args, *step.kwargs.values()
        step.target = _unbind_as_laid_out
        step.args = x, dims[0] if dims else 0, step.operands[0].likeness.order[::-1]
        step.kwargs = {}


def _assigns_a_number(step: Step) -> bool:
    """To a view. Torch would make a tensor of that number first, on the CPU."""
    if step.target is not operator.setitem or isinstance(step.args[2], Step):
        return False
    indices = step.args[1] if isinstance(step.args[1], tuple) else [step.args[1]]
    return all(type(each) in (int, slice, torch.SymInt) or each is None or each is ... for each in indices)


def _fill_part(x: Tensor, index: slice, number: float) -> None:
    x[index].fill_(number)


def _unbinds_a_permuted_product(step: Step) -> bool:
    """As attention does to get q, k and v. Torch would stack their gradients, and then copy them into order."""
    if step.target not in ("unbind", torch.unbind) or not step.args:
        return False
    (x,) = step.operands
    order = list(x.likeness.order)
    return x.is_view and x.allocation.is_torchs and x.likeness.requires_grad and order != sorted(order, reverse=True)


def _unbind_as_laid_out(x: Tensor, dim: int, order: tuple[int, ...]) -> tuple[Tensor, ...]:
    """`order` has the dims in memory, outermost first."""
    unbound = range(x.dim())[dim]
    others = [each for each in order if each != unbound]
    back = [others.index(each) for each in sorted(others)]
    return tuple([part.permute(back) for part in x.permute(order).unbind(order.index(unbound))])
