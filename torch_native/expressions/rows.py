"""What row programs are written with: reductions along a row and over the rows, and how they become a `RowProgram`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from torch_native.errors import Declined
from torch_native.expressions import formats
from torch_native.expressions.formats import Format
from torch_native.expressions.functions import decay, exp, fraction, maximum, minimum
from torch_native.expressions.reduction import MAX_FIELD_BYTES, packing
from torch_native.expressions.values import Value, argument, as_value, record, where
from torch_native.plans.programs import Function, Program, Step, intern_program
from torch_native.plans.row_programs import Accumulation, Input, Kind, RowProgram, Stage, Store, intern_row_program

Fields = Sequence[Value]

_SUM_ERROR = 64  # more than the mean of equal numbers can be off by, in units of the last place


class _Monoid(NamedTuple):
    """Combining is commutative to the bit, and the identity changes no bit. So every lane gets the same result."""

    identity: Callable[[torch.dtype], Sequence[float]]
    combine: Callable[[Fields, Fields], Fields]


def _rescaled(a: Fields, b: Fields) -> Fields:
    """Two sums of exponentials, each relative to its own peak, as one that is relative to the higher peak."""
    higher, lower = where(a[0] > b[0], a[1], b[1]), where(a[0] > b[0], b[1], a[1])
    return maximum(a[0], b[0]), higher + lower * decay(a[0] - b[0])


def _pooled(a: Fields, b: Fields) -> Fields:
    """Two counts, means and sums of squared deviations as one of each: Chan's formula.

    It starts from the larger count, or else the lower mean. So the order of `a` and `b` changes no bit, and the
    rounding of the weight favours neither direction.
    """
    a_leads = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
    count, start = a[0] + b[0], where(a_leads, a[1], b[1])
    gap = where(a_leads, b[1], a[1]) - start
    step = gap * fraction(minimum(a[0], b[0]), maximum(count, 1))
    return count, start + step, a[2] + b[2] + step * maximum(a[0], b[0]) * gap


def _extreme(dtype: torch.dtype, sign: int) -> list[float]:
    return [
        sign * math.inf if dtype.is_floating_point else torch.iinfo(dtype).max if sign > 0 else torch.iinfo(dtype).min
    ]


_MONOIDS = {
    "sum": _Monoid(lambda dtype: [-0.0 if dtype.is_floating_point else 0], lambda a, b: [a[0] + b[0]]),
    "max": _Monoid(lambda dtype: _extreme(dtype, -1), lambda a, b: [maximum(a[0], b[0])]),
    "min": _Monoid(lambda dtype: _extreme(dtype, 1), lambda a, b: [minimum(a[0], b[0])]),
    "exponentials": _Monoid(lambda dtype: [torch.finfo(dtype).min, 0.0], _rescaled),
    "moments": _Monoid(lambda dtype: [0.0] * 3, _pooled),
}


def _fold(monoid: str, term: Value) -> Value:
    return Value("fold", term.dtype, term, literal=monoid)


def _merged(monoid: str, *fields: Value) -> list[Value]:
    return [Value("merged", field.dtype, field, *fields, literal=monoid) for field in fields]


def column() -> Value:
    """An element's index in its row."""
    return argument("column", 0, torch.int64)


def row_length() -> Value:
    return argument("length", 0, torch.int64)


def row_sum(x: Value) -> Value:
    return _merged("sum", _fold("sum", x))[0] + 0  # which turns -0.0 into 0.0


def row_mean(x: Value) -> Value:
    return row_sum(x) * fraction(1, row_length().to(x.dtype))


def row_moments(x: Value) -> tuple[Value, Value, Value]:
    """The mean as a rough value and its error, and the variance. The error shows where the mean exceeds the spread.

    The rough value is the first element if only rounding or overflow parts the two. A constant row then has no error.
    """
    mean, first = row_mean(x), first_element(x)
    rough = where(abs(mean - first) <= abs(mean) * (_SUM_ERROR * torch.finfo(x.dtype).eps), first, mean)
    error, variance = row_mean(x - rough), row_mean((x - rough) ** 2)
    error = error * (rough**2 > variance)  # which keeps a NaN
    return rough, error, maximum(variance - error**2, 0)


def row_mean_and_variance(x: Value) -> tuple[Value, Value]:
    """They take one exchange, where `row_moments` takes two. So a streamed row is read once for them, not twice.

    A segment whose sampled elements are equal takes its deviations from those. A constant one then has none, even where
    its sum rounds or overflows.
    """
    count = _fold("sum", as_value(1, x.dtype))
    mean = _fold("sum", x) * fraction(1, maximum(count, 1))
    is_sampled = argument("sampled", 0, torch.bool)
    lowest, highest = _fold("min", where(is_sampled, x, math.inf)), _fold("max", where(is_sampled, x, -math.inf))
    centre = where(lowest == highest, lowest, mean)
    squares = _fold("sum", (x - centre) ** 2)
    mean = where(squares == 0, centre, mean)
    _, mean, squares = _merged("moments", count, mean, maximum(squares - count * (centre - mean) ** 2, 0))
    return mean, squares * fraction(1, row_length().to(x.dtype))


def row_max(x: Value) -> Value:
    return _merged("max", _fold("max", x))[0]


def row_min(x: Value) -> Value:
    return _merged("min", _fold("min", x))[0]


def row_exponentials(x: Value) -> list[Value]:
    """The row's peak, and the sum of exp(x - peak). They take one exchange, where a `row_max` and a `row_sum` take two.

    The peak is the maximum, but never -inf: a segment that holds nothing else then sums to 0, not to NaN.
    """
    peak = maximum(_fold("max", x), torch.finfo(x.dtype).min)
    return _merged("exponentials", peak, _fold("sum", exp(x - peak, flush=True)))


def is_column(index: Value) -> Value:
    return (index >= 0) & (index < row_length())


def asserted(value: Value, condition: Value, message: str) -> Value:
    """A value that the whole row shares. Where it is used and the condition fails, the device stops with an error."""
    return Value("asserted", value.dtype, value, condition, literal=message)


def pick(x: Value, index: Value) -> Value:
    """The value that `x` has in one column. It is NaN, or 0 for an integer, if the row has no such column."""
    missing = as_value(math.nan if x.dtype.is_floating_point else 0, x.dtype)
    return where(is_column(index), _in_column(x, index), missing)


def _in_column(x: Value, index: Value) -> Value:
    picked: dict[int, Value] = {}

    def at_index(value: Value) -> Value:
        if id(value) not in picked:
            source = value.literal[0] if value.operation == "input" else None
            if isinstance(source, int):  # of any kind: the address of a per-row input ignores the column
                picked[id(value)] = Value("pick", value.dtype, index.to(torch.int64), literal=value.literal)
            elif source == "column":
                picked[id(value)] = index.to(torch.int64)
            elif value.operation in ("merged", "pick", "asserted"):
                picked[id(value)] = value
            else:
                operands = map(at_index, value.operands)
                picked[id(value)] = Value(value.operation, value.dtype, *operands, literal=value.literal)
        return picked[id(value)]

    return at_index(x)


def first_element(x: Value) -> Value:
    """It is undefined in an empty row."""
    return _in_column(x, as_value(0, torch.int64))


def sum_over_rows(x: Value) -> Value:
    """For an output that is per column, per channel or scalar. It may be any function of such sums and constants.

    A scalar one may also read what is the same in every row.
    """
    return Value("total", x.dtype, x)


class Output(NamedTuple):
    kind: Kind
    dtype: torch.dtype
    value: Value | None  # None if it has no elements


def trace(inputs: Sequence[Input], parameters: int, outputs: Sequence[Output]) -> RowProgram:
    stores = list(_stores(outputs))
    function = record(value for _, values in stores for value in values)
    results = iter(function.results)
    return intern_row_program(
        steps=function.steps,
        inputs=tuple(inputs),
        parameters=parameters,
        stages=_stages(function.steps),
        stores=tuple(store._replace(values=tuple(next(results) for _ in values)) for store, values in stores),
        known=0,
    )


def _stores(outputs: Sequence[Output]) -> Iterator[tuple[Store, Fields]]:
    words = {
        at: formats.write(value, Format(dtype)) for at, (_, dtype, value) in enumerate(outputs) if value is not None
    }
    for number, (kind, dtype, _) in enumerate(outputs):
        if kind in (Kind.FULL, Kind.ROW) and number in words:
            yield Store(kind, dtype.itemsize, (), (number,)), words[number]
    for kind, partial_kind in ((Kind.COLUMN, Kind.COLUMN), (Kind.CHANNEL, Kind.CHANNEL), (Kind.SCALAR, Kind.ROW)):
        summed = [number for number, output in enumerate(outputs) if output.kind is kind]
        for first in range(0, len(summed), 2):  # the launch that merges them has two outputs at most
            pair = tuple(summed[first : first + 2])
            totals = _Totals()
            project = record((word for number in pair for word in words[number]), totals.as_field)
            sizes = tuple(outputs[number].dtype.itemsize for number in pair)
            terms = totals.terms or [("sum", as_value(0, torch.int32))]  # the output may be a constant
            merge = _program([(monoid, term.dtype) for monoid, term in terms], project, sizes)
            if merge.partial_bytes > MAX_FIELD_BYTES:
                raise Declined("its results are made of too many sums over rows")
            yield Store(partial_kind, merge.partial_bytes, (), pair, merge), [term for _, term in terms]


class _Totals:
    """The fields of the accumulator that takes sums over rows to the launch which finishes them.

    That launch reads no input. So a value that it needs beside the sums travels as its own maximum over the rows.
    """

    def __init__(self) -> None:
        self.terms: list[tuple[str, Value]] = []  # for each field: its monoid, and what a row adds
        self._operations: dict[int, frozenset[str]] = {}

    def as_field(self, value: Value) -> Value:
        if value.operation == "total":
            return self._field("sum", value.operands[0]) + 0
        operations = self._operations_in(value)
        if "total" in operations or operations.isdisjoint(("input", "pick")):
            return value
        if value.dtype == torch.bool:
            return self._field("max", value.to(torch.int32)) != 0
        return self._field("max", value)

    def _field(self, monoid: str, term: Value) -> Value:
        self.terms.append((monoid, term))
        field = argument("fields", len(self.terms) - 1, term.dtype)
        self._operations[id(field)] = frozenset(["total"])
        return field

    def _operations_in(self, value: Value) -> frozenset[str]:
        if id(value) not in self._operations:
            self._operations[id(value)] = frozenset([value.operation]).union(*map(self._operations_in, value.operands))
        return self._operations[id(value)]


def _stages(steps: Sequence[Step]) -> tuple[Stage, ...]:
    """Each reduction goes into the first stage, and the first pass of it, in which its operand is known."""
    ready: list[tuple[int, int]] = []  # for each step: the stages and then the passes that must be over
    passes: dict[tuple[int, int], list[int]] = {}
    merges: dict[int, dict[tuple[int, ...], str]] = {}
    for position, (operation, _, operands, monoid) in enumerate(steps):
        stage, done = max((ready[operand] for operand in operands), default=(0, 0))
        if operation == "fold":
            passes.setdefault((stage, done), []).append(position)
        elif operation == "merged":
            merges.setdefault(stage, {})[operands[1:]] = monoid
        ready.append((stage + 1, 0) if operation == "merged" else (stage, done + (operation == "fold")))

    def together(groups: dict[tuple[int, ...], str]) -> Accumulation:
        parts = [(monoid, getattr(torch, steps[fields[0]].type)) for fields, monoid in groups.items()]
        return Accumulation(tuple(field for fields in groups for field in fields), _program(parts))

    folds = {when: together({(at,): steps[at].literal for at in passes[when]}) for when in sorted(passes)}
    return tuple(
        Stage(tuple(fold for when, fold in folds.items() if when[0] == stage), together(merges[stage]))
        for stage in sorted(merges)
    )


def _program(
    parts: Sequence[tuple[str, torch.dtype]], project: Function | None = None, output_bytes: tuple[int, ...] = ()
) -> Program:
    """Several monoids as one reduction of accumulators."""
    identity: list[Value] = []
    combined: list[Value] = []
    for name, dtype in parts:
        monoid, first = _MONOIDS[name], len(identity)
        identity += [as_value(number, dtype) for number in monoid.identity(dtype)]
        sides = ([argument(side, at, dtype) for at in range(first, len(identity))] for side in ("left", "right"))
        combined += monoid.combine(*sides)
    pack, unpack = packing([field.dtype for field in identity])
    return intern_program(
        element_bytes=0,
        output_bytes=output_bytes,
        field_words=len(pack.results),
        parameters=0,
        indexed=False,
        identity=record(identity),
        load=unpack,
        combine=record(combined),
        project=project or pack,
        pack=pack,
        unpack=unpack,
    )
