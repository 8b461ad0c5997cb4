"""What row programs are written with: reductions along a row and over the rows, and the formulas made of them."""

from __future__ import annotations

import math

import torch

from torch_native.ir.functions import exp, fraction, maximum, precise_log
from torch_native.ir.monoids import FiniteLogSumExp, Max, Min, SignedSum, SymmetricMoments
from torch_native.ir.programs import Port
from torch_native.ir.reduction import Reduction
from torch_native.ir.values import Value, argument, as_value, rewritten, where

_SUM_ERROR = 64  # more than the mean of equal numbers can be off by, in units of the last place


def _fold(reduction: type[Reduction], term: Value) -> Value:
    """A reduction with one field, over the thread's strip."""
    return Value("fold", term.dtype, term, literal=reduction)


def _merged(reduction: type[Reduction], *fields: Value) -> list[Value]:
    """The accumulator of the row, from that of each strip."""
    return [Value("merged", field.dtype, field, *fields, literal=reduction) for field in fields]


def row_reduction(reduction: type[Reduction], x: Value) -> Value:
    """For a reduction with one field and no parameters, whose `combine` is commutative to the bit."""
    (result,) = _merged(reduction, _fold(reduction, x))
    return result


def column() -> Value:
    """An element's index in its row."""
    return argument("column", 0, torch.int64)


def row_length() -> Value:
    return argument("length", 0, torch.int64)


def row_sum(x: Value) -> Value:
    return row_reduction(SignedSum, x) + 0  # which turns -0.0 into 0.0


def row_mean(x: Value) -> Value:
    return row_sum(x) * fraction(1, row_length().to(x.dtype))


def row_max(x: Value) -> Value:
    return row_reduction(Max, x)


def row_min(x: Value) -> Value:
    return row_reduction(Min, x)


def row_moments(x: Value) -> tuple[Value, Value, Value]:
    """The mean as a rough value and its error, and the variance. The error shows where the mean exceeds the spread.

    The rough value is the first element if only rounding or overflow parts the two. A constant row then has no error.
    """
    mean = row_mean(x)
    first = first_element(x)
    rough = where(abs(mean - first) <= abs(mean) * (_SUM_ERROR * torch.finfo(x.dtype).eps), first, mean)
    variance = row_mean((x - rough) ** 2)
    error = row_mean(x - rough) * (rough**2 > variance)  # a product keeps a NaN
    return rough, error, maximum(variance - error**2, 0)


def row_mean_and_variance(x: Value) -> tuple[Value, Value]:
    """They take one exchange, where `row_moments` takes two. So a streamed row is read once for them, not twice.

    A strip whose sampled elements are equal takes its deviations from those. A constant one then has none, even where
    its sum rounds or overflows.
    """
    count = _fold(SignedSum, as_value(1, x.dtype))
    mean = _fold(SignedSum, x) * fraction(1, maximum(count, 1))
    is_sampled = argument("sampled", 0, torch.bool)
    lowest = _fold(Min, where(is_sampled, x, math.inf))
    highest = _fold(Max, where(is_sampled, x, -math.inf))
    centre = where(lowest == highest, lowest, mean)
    about_centre = _fold(SignedSum, (x - centre) ** 2)
    mean = where(about_centre == 0, centre, mean)
    about_mean = maximum(about_centre - count * (centre - mean) ** 2, 0)
    _, mean, squares = _merged(SymmetricMoments, count, mean, about_mean)
    return mean, squares * fraction(1, row_length().to(x.dtype))


def row_exponentials(x: Value) -> list[Value]:
    """The row's peak, and the sum of exp(x - peak). They take one exchange, where a `row_max` and a `row_sum` take two.

    The peak is the maximum, but never -inf: a strip that holds nothing else then sums to 0, not to NaN.
    """
    peak = maximum(_fold(Max, x), torch.finfo(x.dtype).min)
    total = _fold(SignedSum, exp(x - peak, flush=True))
    return _merged(FiniteLogSumExp, peak, total)


def row_softmax(x: Value, is_safe: bool = False) -> Value:
    """A row of only -inf gives NaN, or zeros if it `is_safe`."""
    peak, total = row_exponentials(x)
    scale = where(total == 0, 0, 1 / total) if is_safe else 1 / total
    return exp(x - peak) * scale


def row_log_softmax(x: Value) -> Value:
    peak, total = row_exponentials(x)
    return (x - peak) - precise_log(total)


def is_column(index: Value) -> Value:
    return (index >= 0) & (index < row_length())


def asserted(value: Value, condition: Value, message: str) -> Value:
    """Where the value is used and the condition fails, the device stops with an error."""
    return Value("asserted", value.dtype, value, condition, literal=message)


def pick(x: Value, index: Value) -> Value:
    """The value that `x` has in one column. It is NaN, or 0 for an integer, if the row has no such column."""
    missing = as_value(math.nan if x.dtype.is_floating_point else 0, x.dtype)
    return where(is_column(index), _in_column(x, index), missing)


def first_element(x: Value) -> Value:
    """It is undefined in an empty row."""
    return _in_column(x, as_value(0, torch.int64))


def _in_column(x: Value, index: Value) -> Value:
    def at_index(value: Value) -> Value:
        source = value.literal.name if value.operation == "input" and isinstance(value.literal, Port) else None
        if isinstance(source, int):  # a tensor of any kind: the address of a per-row one ignores the column
            return Value("pick", value.dtype, index.to(torch.int64), literal=value.literal)
        return index.to(torch.int64) if source == "column" else value

    (picked,) = rewritten([x], at_index, is_final=lambda value: value.operation in ("merged", "pick"))
    return picked


def sum_over_rows(x: Value) -> Value:
    """Over the dims that an output is broadcast along. That output may be any function of such sums and constants.

    A scalar one may also read what is the same in every row.
    """
    return Value("total", x.dtype, x)
