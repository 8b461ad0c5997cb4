"""A tensor as pieces: boxes of its elements, each of which has one formula.

Most tensors are one piece. A `cat` has one for each input, and an unrolled label one for each of its values. So no
kernel has to ask where an element comes from.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import product
from math import prod
from typing import NamedTuple

from torch_native.errors import Declined
from torch_native.fusion.lowering.elements import Bindings, Index, bound
from torch_native.fusion.lowering.labelling import Cut
from torch_native.fusion.lowering.labels import Label, Tangled, check_distinct, leaves_of
from torch_native.fusion.lowering.sizes import Sizes, expanded
from torch_native.ir.values import Value
from torch_native.planning.host_tuning import HOST
from torch_native.torch_private import Extent


class Piece(NamedTuple):
    bindings: Bindings  # for those of the tensor's labels that it covers only in part
    value: Value  # which has none of those


Pieces = list[Piece]


class _Overlap(NamedTuple):
    """Of two boxes, with what each has to bind to get there."""

    bindings: Bindings
    for_first: Bindings
    for_second: Bindings


def free_labels(labels: Iterable[Label], bindings: Bindings) -> list[Label]:
    """Those that a piece of a tensor with these labels runs along."""
    free = [own for label in labels for own in (bindings[label].labels if label in bindings else [label])]
    check_distinct(free)
    return free


def _bindings_of(cut: Cut) -> Bindings:
    leaves = leaves_of([cut.label])
    if len(leaves) <= 1:
        return {leaf: Index.over([cut.inner], cut.start, cut.step) for leaf in leaves}
    if cut.inner or not all(isinstance(each, int) for each in (cut.start, *[leaf.extent for leaf in leaves])):
        raise Tangled("it cuts a dim that a reshape has split")
    bindings = {}
    rest = cut.start
    for leaf in reversed(leaves):
        rest, own = divmod(rest, leaf.extent)
        bindings[leaf] = Index(own)
    return bindings


def placed(pieces: Pieces, cut: Cut) -> Pieces:
    """Those of a part, as pieces of the whole."""
    inner = leaves_of([cut.inner])
    found = []
    for bindings, value in pieces:
        kept = {label: index for label, index in bindings.items() if label not in inner}
        place = {label: index.bound(bindings) for label, index in _bindings_of(cut).items()}
        found.append(Piece(kept | place, value))
    return found


class Boxes:
    """Intersects the pieces of one island."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self._labels: dict[tuple[Label, Extent, Extent], Label] = {}  # for the ranges that overlaps have made

    def combined(self, labels: Sequence[Label], tensors: Sequence[Pieces], step: Callable[..., Value]) -> Pieces:
        """An elementwise step on some tensors, whose result has these labels."""
        return [Piece(bindings, step(*values)) for bindings, values in self.aligned(labels, tensors)]

    def aligned(self, labels: Sequence[Label], tensors: Sequence[Pieces]) -> list[tuple[Bindings, list[Value]]]:
        """The boxes in which each tensor has one formula, and each unrolled label one value."""
        cells: list[tuple[Bindings, list[Value]]] = [({}, [])]
        for pieces in tensors:
            for piece in pieces:
                free_labels(labels, piece.bindings)
            cells = [
                (overlap.bindings, bound(values, overlap.for_first) + bound([piece.value], overlap.for_second))
                for (bindings, values), piece in product(cells, pieces)
                if (overlap := self._overlap(bindings, piece.bindings))
            ]
            _check_count(len(cells))
        unrolled = [each for bindings, values in cells for each in _unrolled(labels, bindings, values)]
        _check_count(len(unrolled))
        return unrolled

    def within(self, pieces: Pieces, cut: Cut) -> Pieces:
        """The pieces of a part."""
        box = _bindings_of(cut)
        found = []
        for bindings, value in pieces:
            if overlap := self._overlap(bindings, box):
                others = {label: index for label, index in bindings.items() if label not in box}
                inner = {label: index for label, index in overlap.for_second.items() if label not in others}
                (own,) = bound([value], overlap.for_first)
                found.append(Piece(others | inner, own))
        return found

    def are_apart(self, first: Bindings, second: Bindings) -> bool:
        return self._overlap(first, second) is None

    def _overlap(self, first: Bindings, second: Bindings) -> _Overlap | None:
        for_first = {label: index for label, index in second.items() if label not in first}
        for_second = {label: index for label, index in first.items() if label not in second}
        shared = {label: self._common(label, first[label], second[label]) for label in first if label in second}
        bindings = for_first | for_second
        for label, common in shared.items():
            if common is None:
                return None
            bindings[label] = common
        for label in shared:
            for_first |= _solved(first[label], bindings[label])
            for_second |= _solved(second[label], bindings[label])
        return _Overlap(bindings, for_first, for_second)

    def _common(self, label: Label, first: Index, second: Index) -> Index | None:
        """The part of a label that both cover."""
        if first == second:
            return first
        compare = self.sizes.compare
        first_end = _end_of(first)
        second_end = _end_of(second)
        start = first.offset if compare(first.offset, second.offset) >= 0 else second.offset
        end = first_end if compare(first_end, second_end) <= 0 else second_end
        if compare(start, end) >= 0:
            return None
        for index in sorted((first, second), key=lambda index: len(index.terms) == 1):
            if compare(index.offset, start) == 0 and compare(_end_of(index), end) == 0:
                return index
        if compare(end - start, 1) == 0:
            return Index(start)
        inner = self._labels.setdefault((label, start, end), Label(expanded(end - start)))
        return Index.over([inner], start)


def _end_of(index: Index) -> Extent:
    length = expanded(prod(label.extent for label in index.labels))
    span = expanded(1 + sum(factor * (label.extent - 1) for label, factor in index.terms))
    if span != length:
        raise Tangled("it takes a slice with a step from a tensor that is made of parts")
    return expanded(index.offset + length)


def _solved(index: Index, part: Index) -> Bindings:
    """What makes an index cover only a part of what it does."""
    if index == part or not index.terms:
        return {}
    if len(index.terms) > 1:
        raise Tangled("it cuts a dim that a reshape has split")
    return {index.labels[0]: part._replace(offset=expanded(part.offset - index.offset))}


def _unrolled(labels: Sequence[Label], bindings: Bindings, values: list[Value]) -> list[tuple[Bindings, list[Value]]]:
    unrolled = [label for label in free_labels(labels, bindings) if label.is_unrolled]
    _check_count(prod(label.extent for label in unrolled))
    found = []
    for numbers in product(*[range(label.extent) for label in unrolled]):
        choice = {label: Index(number) for label, number in zip(unrolled, numbers, strict=True)}
        own = {label: index.bound(choice) for label, index in bindings.items()}
        own |= {label: index for label, index in choice.items() if label in labels and label not in own}
        found.append((own, bound(values, choice)))
    return found


def _check_count(pieces: int) -> None:
    if pieces > HOST.most_pieces:
        raise Declined("its result is made of too many parts")
