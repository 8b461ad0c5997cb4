"""`cross_entropy`, fused: it writes no log-probabilities, and saves only each row's log-sum-exp.

That is saved in two parts, the peak and the logarithm of the rest. Their sum would lose the second beside large logits.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_native.calls import examples
from torch_native.calls.declaration import Args, Backward, Call, Kwargs, Lowered
from torch_native.calls.routing import composite, front, part
from torch_native.calls.row_calls import Operand, Result, as_real, autocast_dtype, cast_to, floating_dtype, row_call
from torch_native.calls.tensors import as_index, describe
from torch_native.errors import Declined, Unfused
from torch_native.expressions.formats import compute_type
from torch_native.expressions.functions import exp, precise_log
from torch_native.expressions.rows import (
    asserted,
    column,
    is_column,
    pick,
    row_exponentials,
    row_length,
    row_mean,
    sum_over_rows,
)
from torch_native.expressions.values import Value, as_value, where
from torch_native.plans.row_programs import Kind

_REDUCTIONS = ("none", "mean", "sum")  # in the order of ATen's numbers


def _weights(x: Value, target: Value, weight: Value | None) -> tuple[Value, Value]:
    """Each class's weight, and the target's."""
    weight = as_value(1, x.dtype) if weight is None else weight
    return weight, pick(weight, target)


def _loss(
    x: Value, target: Value, ignored: Value, reduction: str, smoothing: Value | None, weight: Value | None = None
) -> Sequence[Value]:
    target = asserted(target, is_column(target) | (target == ignored), "a target of cross_entropy is out of range")
    weight, share = _weights(x, target, weight)
    peak, total = row_exponentials(x)
    surprise = precise_log(total) - (x - peak)
    loss = share * pick(surprise, target)
    if smoothing is not None:
        loss = (1 - smoothing) * loss + smoothing * row_mean(weight * surprise)
    loss, divisor = where(target == ignored, 0, loss), sum_over_rows(where(target == ignored, 0, share))
    if reduction != "none":
        loss = sum_over_rows(loss) / divisor if reduction == "mean" else sum_over_rows(loss)
    return loss, peak, precise_log(total), divisor


def _gradient(
    x: Value,
    gradient: Value,
    target: Value,
    peak: Value,
    rest: Value,
    ignored: Value,
    smoothing: Value | None,
    weight: Value | None = None,
    divisor: Value | None = None,
) -> Value:
    mean_weight = 1 if weight is None or smoothing is None else row_mean(weight)
    weight, share = _weights(x, target, weight)
    scale = where(target == ignored, 0, gradient if divisor is None else gradient / divisor)
    sharp = scale * where(target == ignored, 0, share)
    probability, is_target = exp((x - peak) - rest), column() == target
    if smoothing is None:
        return sharp * probability - where(is_target, sharp, 0)
    sharp, soft = sharp * (1 - smoothing), scale * smoothing
    return (sharp + soft * mean_weight) * probability - where(is_target, sharp, 0) - soft / row_length() * weight


def _operands(x: Tensor, target: Tensor, weight: Any, ignored: Any, smoothing: float) -> tuple[tuple[int], Kwargs]:
    """The dim of the classes, and the arguments that both formulas take."""
    dim = min(1, x.dim() - 1)
    if dim < 0 or describe(target).shape not in [x.shape[:dim] + x.shape[dim + 1 :], *[(1,)] * (dim == 0)]:
        raise Declined("the target does not have one class for each row")
    if target.dtype != torch.int64 and (target.dtype != torch.uint8 or x.dim() > 2):
        raise Declined(f"the target is {target.dtype}")
    if weight is not None and (
        weight.shape != x.shape[dim : dim + 1] or (weight.requires_grad and torch.is_grad_enabled())
    ):
        raise Declined("the weight is not a constant for each class")
    if not as_real(smoothing) <= 1 or not -(2**63) <= as_index(ignored) < 2**63:
        raise Declined("the label smoothing or the ignored index is out of range")
    return (dim,), {
        "x": Operand(Kind.FULL, x),
        "target": Operand(Kind.ROW, target),
        "weight": Operand(Kind.COLUMN, weight),
        "ignored": as_index(ignored),
        "smoothing": as_real(smoothing) if smoothing > 0 else None,
    }


def _in_torch(
    x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int, smoothing: float, dtype: Any
) -> Any:
    wide, dim = x.to(dtype or x.dtype), min(1, x.dim() - 1)
    weight = weight.to(dtype) if dtype and weight is not None else weight
    loss = torch.ops.aten.cross_entropy_loss(wide, target, weight, reduction, ignored, smoothing)
    wide, counts = x.detach().to(compute_type(x.dtype)), target != ignored
    shares = counts if weight is None else weight[target.long() * counts] * counts
    peak = wide.logsumexp(dim).contiguous()
    return loss.to(dtype or x.dtype), peak, torch.zeros_like(peak), shares.sum().to(wide.dtype)


def _backward_in_torch(gradient: Tensor, x: Tensor, target: Tensor, weight: Any, *rest: Any) -> Any:
    reduction, ignored, smoothing, _, _, divisor = rest
    dim = min(1, x.dim() - 1)
    wide = x.to(divisor.dtype).movedim(dim, -1)
    target = target.reshape(*wide.shape[:-1], 1)
    weight = wide.new_ones(wide.shape[-1]) if weight is None else weight
    is_target = target == torch.arange(wide.shape[-1], device=x.device)
    wanted = weight * (is_target * wide.new_full((), 1 - smoothing) + smoothing / wide.shape[-1])
    scale = torch.where(target == ignored, 0, (gradient / divisor if reduction == 1 else gradient).unsqueeze(-1))
    result = scale * (wide.softmax(-1) * wanted.sum(-1, keepdim=True) - wanted)
    return result.movedim(-1, dim).to(x.dtype).contiguous()


def _examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    return (((x, x[:, 0].long()), {}) for x in examples.rows(dtype))


def _backward_examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for (x, target), _ in _examples(dtype):
        statistic = target.to(compute_type(dtype))
        for gradient in (x[0, 0], statistic[0]):  # the second under autocast
            yield (gradient, x, target, None, 1, -100, 0.0, statistic, statistic, statistic[0]), {}


_SHARED = "Tensor input, Tensor target, Tensor? weight, int reduction, SymInt ignore_index, float label_smoothing"


@part(
    _backward_in_torch,
    f"(Tensor gradient, {_SHARED}, Tensor peak, Tensor rest, Tensor divisor) -> Tensor",
    examples=_backward_examples,
)
def cross_entropy_backward(gradient: Tensor, x: Tensor, target: Tensor, weight: Any, *rest: Any) -> Call:
    reduction, ignored, smoothing, peak, logarithm, divisor = rest
    dims, operands = _operands(x, target, weight, ignored, smoothing)
    return row_call(
        _gradient,
        dims,
        [Result(Kind.FULL, floating_dtype(x), x.shape)],
        **operands,
        gradient=Operand(Kind.SCALAR if reduction else Kind.ROW, gradient),
        peak=Operand(Kind.ROW, peak),
        rest=Operand(Kind.ROW, logarithm),
        divisor=Operand(Kind.SCALAR, divisor if _REDUCTIONS[reduction] == "mean" else None),
    )


def _unsaved(
    x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int, smoothing: float, dtype: Any
) -> list[Tensor]:
    """Torch saves the log-probabilities in place of the logits, and a contiguous copy of a target with extra dims."""
    is_copied = x.dim() > 2 and not target.is_contiguous()
    return [x, *[target] * is_copied, *cast_to(dtype, weight)]


@part(
    _in_torch,
    f"({_SHARED}, ScalarType? dtype) -> (Tensor, Tensor, Tensor, Tensor)",
    name="cross_entropy",
    backward=lambda results, *args: Backward(cross_entropy_backward.function, (*args[:6], *results[1:])),
    unsaved=_unsaved,
)
def forward(x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int, smoothing: float, dtype: Any) -> Call:
    """The loss, the two parts of each row's log-sum-exp, and what a mean divides by. `dtype` is autocast's."""
    own = floating_dtype(x, None if dtype else weight)
    if reduction not in range(3) or (weight is not None and floating_dtype(weight).itemsize > (dtype or own).itemsize):
        raise Declined("the reduction or the weight's dtype is not one of torch's")
    (dim,), operands = _operands(x, target, weight, ignored, smoothing)
    shape, wide = x.shape[:dim] + x.shape[dim + 1 :], compute_type(own)
    loss = Result(Kind.SCALAR, dtype or own, ()) if reduction else Result(Kind.ROW, dtype or own, shape)
    results = [loss, Result(Kind.ROW, wide, shape), Result(Kind.ROW, wide, shape), Result(Kind.SCALAR, wide, ())]
    return row_call(_loss, (dim,), results, **operands, reduction=_REDUCTIONS[reduction])


def _lowered(
    input: Tensor, target: Tensor, weight: Any = None, reduction: int = 1, ignored: int = -100, smoothing: float = 0.0
) -> Lowered:
    if isinstance(target, Tensor) and target.is_floating_point():
        raise Unfused("its targets are probabilities")
    return Lowered((input, target, weight, reduction, ignored, smoothing, autocast_dtype(input)))


_OVERRIDE = composite("cross_entropy_loss", forward)(_lowered)


@front(functional.cross_entropy, forward, cross_entropy_backward, _OVERRIDE, examples=_examples)
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Lowered:
    """`torch.nn.functional.cross_entropy`."""
    warning = ""
    if size_average is not None or reduce is not None:
        reduction = (
            "none" if reduce is not None and not reduce else "mean" if size_average is None or size_average else "sum"
        )
        warning = f"size_average and reduce args will be deprecated, please use reduction='{reduction}' instead."
    if reduction not in _REDUCTIONS:
        raise Declined(f"{reduction!r} is not a reduction")
    lowered = _lowered(input, target, weight, _REDUCTIONS.index(reduction), ignore_index, label_smoothing)
    return Lowered(lowered.arguments, warning)
