"""Reductions of a tensor that is made of pieces."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from math import prod
from typing import NamedTuple, cast

import torch

from torch_native.fusion.lowering.elements import Bindings, Element, Index, Reduced, Statistic, whole
from torch_native.fusion.lowering.labels import Label, Tangled, check_distinct
from torch_native.fusion.lowering.pieces import Boxes, Piece, Pieces, free_labels
from torch_native.fusion.lowering.sizes import expanded
from torch_native.ir import formulas
from torch_native.ir.functions import exp, maximum, minimum
from torch_native.ir.values import Value
from torch_native.torch_private import Extent

Formula = Callable[..., Sequence[Value]]


class Fold(NamedTuple):
    """A reduction with one statistic."""

    combine: Callable[[Value, Value], Value]
    formula: Formula


SUM = Fold(operator.add, lambda x: [formulas.row_sum(x)])
MAX = Fold(maximum, lambda x: [formulas.row_max(x)])
MIN = Fold(minimum, lambda x: [formulas.row_min(x)])


def picked(x: Value, index: Value) -> list[Value]:
    return [formulas.pick(x, formulas.asserted(index, formulas.is_column(index), "an index of gather is out of range"))]


class _Row(NamedTuple):
    """The pieces that have the same part of the kept labels, by the labels that they are reduced along."""

    bindings: Bindings
    parts: dict[frozenset[Label], list[Value]]


class Reducer:
    """Reduces tensors with these labels along some of them."""

    def __init__(self, boxes: Boxes, labels: Sequence[Label], along: Sequence[Label], is_backward: bool) -> None:
        self.boxes = boxes
        self.labels = labels
        self.along = along
        self.kept = [label for label in labels if label not in along]
        self.is_backward = is_backward

    @property
    def count(self) -> Extent:
        return expanded(prod(label.extent for label in self.along))

    def fold(self, fold: Fold, x: Pieces) -> Pieces:
        """The parts of a row that run along the same labels are combined element by element first."""
        found = []
        for bindings, parts in self._rows(x):
            folded = [self._folded(fold, reduce(fold.combine, own), along, bindings) for along, own in parts.items()]
            found.append(Piece(bindings, reduce(fold.combine, folded)))
        return found

    def mean_and_variance(self, x: Pieces, inverse_count: Value) -> Sequence[Pieces]:
        if statistics := self._at_once(formulas.row_mean_and_variance, x):
            return statistics

        def mean_of(step: Callable[..., Value], *tensors: Pieces) -> Pieces:
            sums = self.fold(SUM, self.boxes.combined(self.labels, tensors, step))
            return [Piece(bindings, value * inverse_count) for bindings, value in sums]

        rough = mean_of(lambda x: x, x)
        mean = self.boxes.combined(self.kept, [rough, mean_of(operator.sub, x, rough)], operator.add)
        return mean, mean_of(lambda x, mean: (x - mean) ** 2, x, mean)

    def exponentials(self, x: Pieces) -> Sequence[Pieces]:
        """As `formulas.row_exponentials` has them."""
        if statistics := self._at_once(formulas.row_exponentials, x):
            return statistics
        peak = [Piece(own, maximum(value, torch.finfo(value.dtype).min)) for own, value in self.fold(MAX, x)]
        return peak, self.fold(SUM, self.boxes.combined(self.labels, [x, peak], lambda x, peak: exp(x - peak)))

    def pick(self, x: Pieces, index: Pieces) -> Pieces:
        check_distinct(list(self.labels))
        if len(self.along) > 1 or any(label in piece.bindings for piece in x for label in self.along):
            raise Tangled("it gathers along a dim that is made of parts")
        found = []
        for bindings, operands in self.boxes.aligned(self.kept, [x, index]):
            (value,) = self._statistics(picked, operands, frozenset(self.along), bindings, count=1)
            found.append(Piece(bindings, value))
        return found

    def _rows(self, x: Pieces) -> list[_Row]:
        rows: list[_Row] = []
        for bindings, value in x:
            of_kept = {label: index for label, index in bindings.items() if label not in self.along}
            row = next((each for each in rows if each.bindings == of_kept), None)
            if row is None:
                if not all(self.boxes.are_apart(each.bindings, of_kept) for each in rows):
                    raise Tangled("its rows are cut in different places")
                row = _Row(of_kept, {})
                rows.append(row)
            row.parts.setdefault(frozenset(free_labels(self.along, bindings)), []).append(value)
        return rows

    def _at_once(self, formula: Formula, x: Pieces) -> Sequence[Pieces] | None:
        """Two statistics by one formula, if each row is in one piece."""
        rows = self._rows(x)
        if len(rows) < len(x) or not self.along:
            return None
        firsts = []
        seconds = []
        for bindings, parts in rows:
            ((along, operands),) = parts.items()
            first, second = self._statistics(formula, operands, along, bindings, count=2)
            firsts.append(Piece(bindings, first))
            seconds.append(Piece(bindings, second))
        return firsts, seconds

    def _folded(self, fold: Fold, value: Value, along: frozenset[Label], bindings: Bindings) -> Value:
        if fold is SUM and _is_one_hot(value, along):
            return value.operands[2]
        if not along:
            return value + 0 if fold is SUM and not self.is_backward else value  # which turns -0.0 into 0.0
        return self._statistics(fold.formula, [value], along, bindings, count=1)[0]

    def _statistics(
        self, formula: Formula, operands: Sequence[Value], along: frozenset[Label], bindings: Bindings, count: int
    ) -> list[Value]:
        kept = free_labels(self.kept, bindings)
        reduced = Reduced(formula, tuple(operands), tuple(kept), along, self.is_backward)
        return [whole(Statistic(reduced, number, operands[0].dtype), kept).value for number in range(count)]


def _is_one_hot(value: Value, along: frozenset[Label]) -> bool:
    """Whether just one element of each row can be other than zero, as in the gradient of a gather."""
    if value.operation != "one_hot" or len(along) != 1:
        return False
    return cast(Element, value.operands[0].literal).indices == (Index.over(along),)
