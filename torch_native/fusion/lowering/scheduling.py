"""Shares the stores of one pass, and the reductions that they need, out among the fewest kernels.

A kernel has one set of labels. It can reduce along one subset of them, its row, as often as it likes, and every
thread gets those statistics. It can also sum along other labels, but such a sum is complete only in the launch that
merges its partials. A statistic that another kernel needs goes through a buffer.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import cast

from torch_native.fusion.lowering.elements import Buffer, Element, Reduced, Statistic, elements_in, whole
from torch_native.fusion.lowering.labels import Label
from torch_native.fusion.lowering.reductions import SUM
from torch_native.fusion.lowering.sizes import Sizes
from torch_native.ir.values import Value

Labels = frozenset[Label]


@dataclass(frozen=True, eq=False)
class Store:
    target: Element
    value: Value

    @cached_property
    def labels(self) -> Labels:
        return self.target.labels

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.value,)


Work = Store | Reduced


@dataclass(eq=False)
class Kernel:
    labels: Labels
    row: Labels  # empty if it has no stages
    stages: list[Reduced] = field(default_factory=list)  # its reductions along the row
    sums: list[Reduced] = field(default_factory=list)  # those along other labels
    stores: list[Store] = field(default_factory=list)

    @property
    def work(self) -> list[Work]:
        return [*self.stages, *self.sums, *self.stores]

    @property
    def elements(self) -> list[Element]:
        """Those that it reads from memory, and its indices."""
        found = elements_in(value for each in self.work for value in each.operands)
        return [each for each in found if not self.computes(each)]

    def computes(self, element: Element) -> bool:
        return isinstance(element.source, Statistic) and element.source.reduced in (*self.stages, *self.sums)


def statistics_in(values: Iterable[Value]) -> list[Statistic]:
    return list(dict.fromkeys(each.source for each in elements_in(values) if isinstance(each.source, Statistic)))


def reductions_behind(statistics: Iterable[Statistic], is_backward: bool) -> list[Reduced]:
    """Those of one pass, each after those that it needs."""
    found: dict[Reduced, None] = {}

    def visit(reduced: Reduced) -> None:
        if reduced not in found and reduced.is_backward == is_backward:
            for earlier in statistics_in(reduced.operands):
                visit(earlier.reduced)
            found[reduced] = None

    for statistic in statistics:
        visit(statistic.reduced)
    return list(found)


class Scheduler:
    """`buffers` has the statistics that are in memory. It gains the `wanted` ones, and any that kernels hand on."""

    def __init__(self, sizes: Sizes, buffers: dict[Statistic, Buffer], is_backward: bool) -> None:
        self.sizes = sizes
        self.buffers = buffers
        self.is_backward = is_backward
        self.pending: list[Work] = []
        self.elements: dict[Work, list[Element]] = {}

    def kernels(self, stores: Sequence[Store], wanted: Collection[Statistic] = ()) -> list[Kernel]:
        needed = [*statistics_in(store.value for store in stores), *wanted]
        self.pending = [*reductions_behind(needed, self.is_backward), *stores]
        self.elements = {work: elements_in(work.operands) for work in self.pending}
        kernels = []
        while self.pending:
            ready = [work for work in self.pending if not self._awaited(work)]
            domains = dict.fromkeys((work.labels, row) for work in ready for row in self._rows_for(work))
            kernels.append(max((self._filled(Kernel(*domain)) for domain in domains), key=self._merit))
            self.pending = [work for work in self.pending if work not in kernels[-1].work]

        read = [each.source for kernel in kernels for each in kernel.elements if isinstance(each.source, Statistic)]
        for statistic in (*wanted, *read):
            if statistic not in self.buffers:
                self._hand_on(statistic, kernels)
        return kernels

    def _hand_on(self, statistic: Statistic, kernels: list[Kernel]) -> None:
        kept = statistic.reduced.kept
        buffer = Buffer(statistic.dtype, tuple(label.extent for label in kept), tuple(reversed(range(len(kept)))))
        self.buffers[statistic] = buffer
        (home,) = [kernel for kernel in kernels if statistic.reduced in kernel.work]
        home.stores.append(Store(whole(buffer, kept), whole(statistic, kept).value))

    def _awaited(self, work: Work) -> list[Element]:
        """The statistics that it reads, and that no kernel has computed yet."""
        statistics = [each for each in self.elements[work] if isinstance(each.source, Statistic)]
        return [each for each in statistics if cast(Statistic, each.source).reduced in self.pending]

    def _rows_for(self, work: Work) -> list[Labels]:
        """Of the kernels that could start with it."""
        if isinstance(work, Store):
            return [frozenset()]
        if work.formula is not SUM.formula or self._is_along_memory(work):
            return [work.along]
        users = [each for each in self.pending if each.labels == work.labels]
        sources = [cast(Statistic, element.source) for each in users for element in self._awaited(each)]
        return [work.along, frozenset()] if any(each.reduced is work for each in sources) else [frozenset()]

    def _is_along_memory(self, reduced: Reduced) -> bool:
        """Whether it sums contiguous rows, which then keep their bits in any batch."""
        element = self._full_element(reduced)
        if not element:
            return True
        has_rows = bool(reduced.kept) or cast(Buffer, element.source).has_one_row or len(reduced.along) == 1
        return has_rows and reduced.along == frozenset(self._in_memory(element)[: len(reduced.along)])

    def _is_across_memory(self, reduced: Reduced, row: Labels) -> bool:
        """Whether what it reads is contiguous from one of these rows to the next."""
        element = self._full_element(reduced)
        return element is not None and row.isdisjoint(self._in_memory(element)[:1])

    def _full_element(self, reduced: Reduced) -> Element | None:
        loaded = (each for each in self.elements[reduced] if isinstance(each.source, Buffer))
        return next((each for each in loaded if each.labels == reduced.labels), None)

    def _in_memory(self, element: Element) -> list[Label]:
        """Its labels, innermost first."""
        terms = [sorted(index.terms, key=lambda term: self.sizes.hint(term[1])) for index in element.indices]
        return [label for dim in cast(Buffer, element.source).order for label, _ in terms[dim]]

    def _merit(self, kernel: Kernel) -> tuple[bool, int, bool]:
        """Best is one after which no other has to pass over the same elements."""
        work = kernel.work
        is_last = all(each in work for each in self.pending if each.labels == kernel.labels)
        return is_last, len(work), bool(kernel.row)

    def _filled(self, kernel: Kernel) -> Kernel:
        rows = kernel.labels - kernel.row
        for work in self.pending:
            is_in_domain = work.labels in (kernel.labels, rows) and self._needs_only(work, kernel.stages)
            if isinstance(work, Store):
                if is_in_domain or self._finishes_sums(work, kernel):
                    kernel.stores.append(work)
            elif is_in_domain and (work.labels, work.along) == (kernel.labels, kernel.row):
                kernel.stages.append(work)
            elif is_in_domain and self._may_sum(work, kernel):
                kernel.sums.append(work)
        return kernel

    def _needs_only(self, work: Work, reductions: list[Reduced]) -> bool:
        """And each of them in its own place."""
        places = [(cast(Statistic, each.source).reduced, each.indices) for each in self._awaited(work)]
        return all(reduced in reductions and indices == reduced.indices for reduced, indices in places)

    def _finishes_sums(self, store: Store, kernel: Kernel) -> bool:
        """Whether the launch that merges partials can compute it. Beside the sums, that can read only scalars."""
        sums = [each for each in kernel.sums if frozenset(each.kept) == store.labels]
        awaited = self._awaited(store)
        reads_only_sums = not store.labels or awaited == self.elements[store]
        return bool(awaited) and reads_only_sums and self._needs_only(store, sums)

    def _may_sum(self, reduced: Reduced, kernel: Kernel) -> bool:
        """A kernel's sums have to be nested. If one keeps a part of the row, such as a channel, all keep the same.

        Those parts become joined rows, which threads can lie across only if they are neighbours in memory.
        """
        if reduced.formula is not SUM.formula or (not kernel.row and self._is_along_memory(reduced)):
            return False
        sums = [*kernel.sums, reduced]
        parts = {kernel.row.intersection(each.kept) for each in sums}
        if parts - {frozenset(), kernel.row} and (len(parts) > 1 or self._is_across_memory(reduced, kernel.row)):
            return False
        return all(each.along <= reduced.along or reduced.along <= each.along for each in sums)
