"""Calls that a survey replaces by others with the same results, which fuse or which move less memory."""

from __future__ import annotations

import operator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from torch_native.fusion.dynamo_private import bernoulli_at_any_rate
from torch_native.fusion.islands.steps import Step
from torch_native.fusion.padded_linear import has_odd_width, padded_linear
from torch_native.ops.windows.maximum import max_pool2d
from torch_native.torch_private import hint_of

_OUT_OF_PLACE: dict[object, str] = {operator.iadd: "add", "add_": "add", "mul_": "mul", "div_": "div"}


def rewrite(step: Step) -> None:
    if _assigns_a_number(step):
        step.target = _fill_part
    elif step.target == "bernoulli_":
        step.target = bernoulli_at_any_rate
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


def rewrite_surveyed(step: Step, device_type: str) -> None:
    """For a call that runs between the islands."""
    if not step.is_tensor or step.likeness.device.type != device_type:
        return
    if step.target in (functional.max_pool2d, torch.max_pool2d) and step.likeness.requires_grad:
        step.target = max_pool2d  # which saves a byte for each index, where torch saves eight
    elif _is_an_odd_linear(step):
        step.target = padded_linear


def out_of_place(step: Step) -> Step:
    """The usual steps that overwrite their operand, without that. A trace that writes takes twice as long."""
    if not step.overwrites or not step.modes or (step.likeness.requires_grad and not step.modes.has_grad):
        return step
    if step.target in (functional.relu, functional.silu) and step.kwargs.get("inplace"):
        return replace(step, kwargs=step.kwargs | {"inplace": False}, overwrites=None)
    if step.target in _OUT_OF_PLACE and all(each.likeness.dtype == step.likeness.dtype for each in step.operands):
        return replace(step, target=_OUT_OF_PLACE[step.target], overwrites=None)
    return step


def _is_an_odd_linear(step: Step) -> bool:
    if step.target is not functional.linear or step.likeness.dtype not in (torch.float16, torch.bfloat16):
        return False
    weight = step.args[1] if len(step.args) > 1 else step.kwargs["weight"]
    return isinstance(weight, Step) and has_odd_width(list(map(hint_of, weight.likeness.shape)))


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
