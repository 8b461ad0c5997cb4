"""From the values of a formula to a `RowProgram`: its reductions become stages, and its outputs stores."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple, cast

import torch

from torch_native.errors import Declined
from torch_native.ir import formats
from torch_native.ir.formats import Format
from torch_native.ir.monoids import Max, SideBySide, SignedSum
from torch_native.ir.programs import Program, Step, interned
from torch_native.ir.reduction import Reduction
from torch_native.ir.row_programs import Accumulation, Input, Kind, RowProgram, Stage, Store
from torch_native.ir.tracer import MAX_FIELD_BYTES, Tracer
from torch_native.ir.values import Value, argument, as_value, record, walk

# For each kind of output that is summed over rows, the kind of partials that a block stores for it.
_PARTIALS = {Kind.COLUMN: Kind.COLUMN, Kind.CHANNEL: Kind.CHANNEL, Kind.SCALAR: Kind.ROW}
_MERGED_OUTPUTS = 2  # the most that the launch which merges partials can have


class Output(NamedTuple):
    kind: Kind
    dtype: torch.dtype
    value: Value
    # Sums over rows are finished in one launch only if they agree in this. It stands for the dims that they keep.
    group: Hashable = None


def trace_rows(inputs: Sequence[Input], parameters: int, outputs: Sequence[Output | None]) -> RowProgram:
    """An output that is None has no elements."""
    stores_and_values = list(_stores(outputs))
    function = record(value for _, values in stores_and_values for value in values)
    results = iter(function.results)
    stores = [store._replace(values=tuple(islice(results, len(values)))) for store, values in stores_and_values]
    # The stages have the reductions as programs now. Without their classes, the steps are plain data.
    steps = [step._replace(literal=None) if isinstance(step.literal, type) else step for step in function.steps]
    return interned(RowProgram(tuple(steps), tuple(inputs), parameters, _stages(function.steps), tuple(stores)))


def _stores(outputs: Sequence[Output | None]) -> Iterator[tuple[Store, Sequence[Value]]]:
    """Each store, and the values that it writes."""
    words: dict[int, list[Value]] = {}
    summed: dict[tuple[Kind, Hashable], list[int]] = {}
    present = {number: output for number, output in enumerate(outputs) if output}
    for number, (kind, dtype, value, group) in present.items():
        words[number] = formats.write(value, Format(dtype))
        if kind is Kind.ROW and _Totals().is_total(value):
            kind = Kind.CHANNEL
        if kind in _PARTIALS:
            summed.setdefault((kind, group), []).append(number)
        else:
            yield Store(kind, dtype.itemsize, (), (number,)), words[number]

    for (kind, _), numbers in summed.items():
        for first in range(0, len(numbers), _MERGED_OUTPUTS):
            together = tuple(numbers[first : first + _MERGED_OUTPUTS])
            sizes = tuple(present[number].dtype.itemsize for number in together)
            merge, terms = _merge_of_totals([word for number in together for word in words[number]], sizes)
            yield Store(_PARTIALS[kind], merge.partial_bytes, (), together, merge), terms


def _merge_of_totals(words: Sequence[Value], output_bytes: tuple[int, ...]) -> tuple[Program, list[Value]]:
    """The program that finishes these words of some outputs, and what a row adds to each field of its accumulator."""
    totals = _Totals()
    project = record(words, totals.as_field)
    terms = totals.terms or [(SignedSum, as_value(0, torch.int32))]  # the output may be a constant
    merge = _merging([(reduction, term.dtype) for reduction, term in terms])
    if merge.partial_bytes > MAX_FIELD_BYTES:
        raise Declined("its results are made of too many sums over rows")
    return interned(replace(merge, project=project, output_bytes=output_bytes)), [term for _, term in terms]


class _Totals:
    """The fields of the accumulator that takes sums over rows to the launch which finishes them.

    That launch reads no input. So a value that it needs beside the sums travels as its own maximum over the rows.
    """

    def __init__(self) -> None:
        self.terms: list[tuple[type[Reduction], Value]] = []  # for each field: its reduction, and what a row adds
        self._operations: dict[int, frozenset[str]] = {}

    def is_total(self, value: Value) -> bool:
        """Whether it is a sum over rows, or is made of one."""
        return "total" in self._operations_in(value)

    def as_field(self, value: Value) -> Value:
        if value.operation == "total":
            return self._field(SignedSum, value.operands[0]) + 0
        if self.is_total(value) or self._operations_in(value).isdisjoint(("input", "pick")):
            return value
        if value.dtype == torch.bool:
            return self._field(Max, value.to(torch.int32)) != 0
        return self._field(Max, value)

    def _field(self, reduction: type[Reduction], term: Value) -> Value:
        field = argument("fields", len(self.terms), term.dtype)
        self.terms.append((reduction, term))
        self._operations[id(field)] = frozenset(["total"])
        return field

    def _operations_in(self, value: Value) -> frozenset[str]:
        known = self._operations
        for each in walk([value], lambda each: () if id(each) in known else each.operands):
            if id(each) not in known:
                known[id(each)] = frozenset([each.operation]).union(*[known[id(own)] for own in each.operands])
        return known[id(value)]


class _Time(NamedTuple):
    """When a step can be computed."""

    stage: int  # so many stages have merged
    folds: int  # and so many passes of the next one are over


_Reductions = dict[tuple[int, ...], type[Reduction]]  # by the steps that are their fields


def _stages(steps: Sequence[Step]) -> tuple[Stage, ...]:
    """Each reduction goes into the first stage, and the first pass of it, in which its operand is known."""
    ready: list[_Time] = []
    folds: dict[_Time, _Reductions] = {}
    merges: dict[int, _Reductions] = {}
    for position, step in enumerate(steps):
        time = max((ready[operand] for operand in step.operands), default=_Time(0, 0))
        reduction = cast("type[Reduction]", step.literal)
        if step.operation == "fold":
            folds.setdefault(time, {})[position,] = reduction
            time = _Time(time.stage, time.folds + 1)
        elif step.operation == "merged":
            merges.setdefault(time.stage, {})[step.operands[1:]] = reduction
            time = _Time(time.stage + 1, 0)
        ready.append(time)

    def together(reductions: _Reductions) -> Accumulation:
        parts = [(reduction, getattr(torch, steps[fields[0]].type)) for fields, reduction in reductions.items()]
        return Accumulation(tuple(field for fields in reductions for field in fields), _merging(parts))

    stages = []
    for stage in sorted(merges):
        passes = [together(folds[time]) for time in sorted(folds) if time.stage == stage]
        stages.append(Stage(tuple(passes), together(merges[stage])))
    return tuple(stages)


def _merging(parts: Sequence[tuple[type[Reduction], torch.dtype]]) -> Program:
    _, dtype = parts[0]
    return Tracer(SideBySide(parts), dtype).merging()
