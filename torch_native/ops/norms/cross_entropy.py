"""`cross_entropy`, fused: it writes no log-probabilities, and saves only each row's log-sum-exp.

That is saved in two parts, the peak and the logarithm of the rest. Their sum would lose the second beside large logits.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from enum import IntEnum

import torch
from torch import Tensor
from torch.nn import functional

from torch_native.dispatch.arguments import Args, Kwargs, autocast_dtype
from torch_native.dispatch.call import Call
from torch_native.dispatch.declaration import Backward, Derivative, Lowered, Route
from torch_native.dispatch.overloads import Overload, Takeover, overloads
from torch_native.dispatch.routing import declare
from torch_native.errors import Declined, Unfused
from torch_native.ir.domain import SCALAR, Domain
from torch_native.ir.formats import compute_type
from torch_native.ir.formulas import (
    asserted,
    column,
    is_column,
    pick,
    row_exponentials,
    row_length,
    row_mean,
    sum_over_rows,
)
from torch_native.ir.functions import exp, precise_log
from torch_native.ir.values import Value, as_value, where
from torch_native.ops import examples
from torch_native.ops.arguments import as_index, as_real
from torch_native.ops.layouts import describe
from torch_native.ops.norms.checks import cast_to, floating_dtype
from torch_native.ops.norms.problem import Operand, Result, row_call


class LossReduction(IntEnum):
    """With ATen's numbers."""

    none = 0
    mean = 1
    sum = 2


def _formula(
    x: Value, target: Value, ignored: Value, reduction: str, smoothing: Value | None, weight: Value | None = None
) -> Sequence[Value]:
    target = asserted(target, is_column(target) | (target == ignored), "a target of cross_entropy is out of range")
    weight = as_value(1, x.dtype) if weight is None else weight
    share = pick(weight, target)
    peak, total = row_exponentials(x)
    surprise = precise_log(total) - (x - peak)
    loss = share * pick(surprise, target)
    if smoothing is not None:
        loss = (1 - smoothing) * loss + smoothing * row_mean(weight * surprise)
    loss = where(target == ignored, 0, loss)
    divisor = sum_over_rows(where(target == ignored, 0, share))
    if reduction != "none":
        loss = sum_over_rows(loss) / divisor if reduction == "mean" else sum_over_rows(loss)
    return loss, peak, precise_log(total), divisor


def _gradient_formula(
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
    weight = as_value(1, x.dtype) if weight is None else weight
    scale = where(target == ignored, 0, gradient if divisor is None else gradient / divisor)
    sharp = scale * where(target == ignored, 0, pick(weight, target))
    probability = exp((x - peak) - rest)
    is_target = column() == target
    if smoothing is None:
        return sharp * probability - where(is_target, sharp, 0)
    sharp = sharp * (1 - smoothing)
    soft = scale * smoothing
    return (sharp + soft * mean_weight) * probability - where(is_target, sharp, 0) - soft / row_length() * weight


def _class_dim(x: Tensor) -> int:
    return min(1, x.dim() - 1)


def _row_shape(x: Tensor) -> Sequence[int]:
    return x.shape[: _class_dim(x)] + x.shape[_class_dim(x) + 1 :]


def _domain(x: Tensor, target: Tensor, weight: Tensor | None) -> Domain:
    target_shape = describe(target).shape
    is_batch_of_one = x.dim() == 1 and target_shape == (1,)
    if not x.dim() or (target_shape != _row_shape(x) and not is_batch_of_one):
        raise Declined("the target does not have one class for each row")
    if target.dtype != torch.int64 and (target.dtype != torch.uint8 or x.dim() > 2):
        raise Declined(f"the target is {target.dtype}")
    dim = _class_dim(x)
    if weight is not None and (weight.shape != (x.shape[dim],) or (weight.requires_grad and torch.is_grad_enabled())):
        raise Declined("the weight is not a constant for each class")
    return Domain.of(x.shape, [dim])


def _shared_arguments(
    domain: Domain, x: Tensor, target: Tensor, weight: Tensor | None, ignored: int, smoothing: float
) -> Kwargs:
    """Those that both formulas take."""
    if not as_real(smoothing) <= 1 or not -(2**63) <= as_index(ignored) < 2**63:
        raise Declined("the label smoothing or the ignored index is out of range")
    return {
        "x": Operand(x, domain.full),
        "target": Operand(target, domain.per_row),
        "weight": Operand(weight, domain.per_column),
        "ignored": as_index(ignored),
        "smoothing": as_real(smoothing) if smoothing > 0 else None,
    }


def _backward_in_torch(
    gradient: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    smoothing: float,
    peak: Tensor,
    rest: Tensor,
    divisor: Tensor,
) -> Tensor:
    wide = x.to(divisor.dtype).movedim(_class_dim(x), -1)
    classes = wide.shape[-1]
    target = target.reshape(*wide.shape[:-1], 1)
    weight = wide.new_ones(classes) if weight is None else weight
    is_target = target == torch.arange(classes, device=x.device)
    desired = weight * (is_target * wide.new_full((), 1 - smoothing) + smoothing / classes)
    if reduction == LossReduction.mean:
        gradient = gradient / divisor
    scale = torch.where(target == ignored, 0, gradient.unsqueeze(-1))
    result = scale * (wide.softmax(-1) * desired.sum(-1, keepdim=True) - desired)
    return result.movedim(-1, _class_dim(x)).to(x.dtype).contiguous()


def _backward_examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for x in examples.rows(dtype):
        target = x[:, 0].long()
        statistic = target.to(compute_type(dtype))
        for gradient in (x[0, 0], statistic[0]):  # the second under autocast
            yield (gradient, x, target, None, 1, -100, 0.0, statistic, statistic, statistic[0]), {}


_SHARED = "Tensor input, Tensor target, Tensor? weight, int reduction, SymInt ignore_index, float label_smoothing"
_BACKWARD = Overload(
    "cross_entropy_backward",
    Takeover.NEVER,
    schema=f"(Tensor gradient, {_SHARED}, Tensor peak, Tensor rest, Tensor divisor) -> Tensor",
)


@declare(_backward_in_torch, [_BACKWARD], _backward_examples, name="cross_entropy_backward")
def _backward(
    gradient: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    smoothing: float,
    peak: Tensor,
    rest: Tensor,
    divisor: Tensor,
) -> Call:
    domain = _domain(x, target, weight)
    return row_call(
        _gradient_formula,
        domain,
        [Result(domain.full, floating_dtype(x), x.shape)],
        **_shared_arguments(domain, x, target, weight, ignored, smoothing),
        gradient=Operand(gradient, domain.per_row if reduction == LossReduction.none else SCALAR),
        peak=Operand(peak, domain.per_row),
        rest=Operand(rest, domain.per_row),
        divisor=Operand(divisor if reduction == LossReduction.mean else None, SCALAR),
    )


def _forward_in_torch(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    smoothing: float,
    dtype: torch.dtype | None,
) -> Sequence[Tensor]:
    result_dtype = dtype or x.dtype
    weight = weight.to(dtype) if dtype and weight is not None else weight
    loss = torch.ops.aten.cross_entropy_loss(x.to(result_dtype), target, weight, reduction, ignored, smoothing)
    counts = target != ignored
    shares = counts if weight is None else weight[target.long() * counts] * counts
    peak = x.detach().to(compute_type(x.dtype)).logsumexp(_class_dim(x)).contiguous()
    return loss.to(result_dtype), peak, torch.zeros_like(peak), shares.sum().to(peak.dtype)


def _backward_of(
    results: Sequence[Tensor],
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    smoothing: float,
    dtype: torch.dtype | None,
) -> Backward:
    _, peak, rest, divisor = results
    return Backward(_backward, (x, target, weight, reduction, ignored, smoothing, peak, rest, divisor))


def _unsaved(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    smoothing: float,
    dtype: torch.dtype | None,
) -> list[Tensor | None]:
    """Torch saves the log-probabilities in place of the logits, and a contiguous copy of a target with extra dims."""
    is_copied = x.dim() > 2 and not target.is_contiguous()
    return [x, target if is_copied else None, *cast_to(dtype, weight)]


_FORWARD = Overload(
    "cross_entropy", Takeover.NEVER, schema=f"({_SHARED}, ScalarType? dtype) -> (Tensor, Tensor, Tensor, Tensor)"
)


@declare(_forward_in_torch, [_FORWARD], name="cross_entropy", derivative=Derivative(_backward_of, _unsaved))
def _forward(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    smoothing: float,
    dtype: torch.dtype | None,
) -> Call:
    """The loss, the two parts of each row's log-sum-exp, and what a mean divides by. `dtype` is autocast's."""
    own = floating_dtype(x, None if dtype else weight)
    dtype = dtype or own
    is_weight_too_wide = weight is not None and floating_dtype(weight).itemsize > dtype.itemsize
    if reduction not in range(len(LossReduction)) or is_weight_too_wide:
        raise Declined("the reduction or the weight's dtype is not one of torch's")
    domain = _domain(x, target, weight)
    statistic = Result(domain.per_row, compute_type(own), _row_shape(x))
    divisor = Result(SCALAR, compute_type(own), ())
    loss = (statistic if reduction == LossReduction.none else divisor)._replace(dtype=dtype)
    return row_call(
        _formula,
        domain,
        [loss, statistic, statistic, divisor],
        **_shared_arguments(domain, x, target, weight, ignored, smoothing),
        reduction=LossReduction(reduction).name,
    )


def _lowered(
    input: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, smoothing: float
) -> Lowered:
    if isinstance(target, Tensor) and target.is_floating_point():
        raise Unfused("its targets are probabilities")
    return Lowered((input, target, weight, reduction, ignored, smoothing, autocast_dtype(input)))


@declare(
    torch.ops.aten.cross_entropy_loss,
    overloads("cross_entropy_loss", takeover=Takeover.COMPOSITE),
    name="cross_entropy",
    parts=[_forward],
    route=Route.LOWERED,
)
def _under_enable(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignored: int = -100,
    smoothing: float = 0.0,
) -> Lowered:
    return _lowered(input, target, weight, reduction, ignored, smoothing)


def _examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for x in examples.rows(dtype):
        yield (x, x[:, 0].long()), {}


_NUMBERS = {each.name: each.value for each in LossReduction}


@declare(functional.cross_entropy, examples=_examples, parts=[_forward, _backward, _under_enable], route=Route.LOWERED)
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
    if size_average is not None or reduce is not None:
        raise Unfused("it has `size_average` or `reduce`, which torch has deprecated")
    if not isinstance(reduction, str) or reduction not in _NUMBERS:
        raise Declined(f"{reduction!r} is not a reduction")
    return _lowered(input, target, weight, _NUMBERS[reduction], ignore_index, label_smoothing)
