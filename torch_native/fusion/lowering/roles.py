"""Which of a kernel's labels are the columns of its row program, for one call's strides."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch_native.fusion.lowering.labels import Label, in_order
from torch_native.fusion.lowering.operands import Operand
from torch_native.fusion.lowering.scheduling import Kernel, Labels
from torch_native.ir.limits import SECTOR_BYTES, VECTOR_BYTES
from torch_native.planning.tuning.rows import StripTree


class Roles(NamedTuple):
    columns: Labels
    joined: Labels = frozenset()  # the rest of the kernel's row
    section: Labels = frozenset()  # the rows that share their sums for each column, unless all do


class Placing(NamedTuple):
    kernel: Kernel
    extents: Mapping[Label, int]
    operands: Sequence[Operand]
    guide: Operand  # a full one, whose order in memory the columns are to follow

    def roles(self, tree: StripTree) -> Roles:
        kernel = self.kernel
        roles = self._of_row() if kernel.row else Roles(self._free_columns(tree))
        summed = [each.along for each in kernel.sums if roles.columns.issubset(each.kept)]
        section = min(summed, key=len, default=frozenset())
        return roles._replace(section=section) if section < kernel.labels - roles.columns else roles

    def _of_row(self) -> Roles:
        """A row that is not one run is joined from shorter ones, along which a channel's weight stays the same.

        If threads lie across the rows, as for channels_last, no run holds their vectors, and so all are columns.
        """
        kernel = self.kernel
        row = kernel.row
        kept = [row.intersection(each.kept) for each in kernel.sums]
        if kept and kept[0] and kept[0] != row:
            return Roles(row - kept[0], kept[0])
        runs = self._runs(row, self.operands)
        is_across = self.guide.innermost not in row
        if len(runs) == 1 or is_across or any(kept) or any(each.labels != kernel.labels for each in kernel.sums):
            return Roles(row)
        channels = {label for each in self.operands if not row <= each.strides.keys() for label in each.strides}
        runs = [run for run in runs if channels.isdisjoint(run)] or runs
        if self.guide.innermost not in runs[0]:
            columns = frozenset().union(*runs)
        else:
            columns = runs[0] if self._volume(runs[0]) * self.guide.item >= SECTOR_BYTES else runs[-1]
        return Roles(columns, row - columns)

    def _free_columns(self, tree: StripTree) -> Labels:
        """The innermost run. If that would narrow the vectors they span rows, and broadcast elements come singly."""
        labels = self.kernel.labels
        if not labels:
            return labels
        columns = self._runs(labels, self.operands)[0]
        if self.kernel.sums or columns == labels:
            return columns
        full = [each for each in self.operands if each.strides.keys() == labels]
        size = self._volume(columns) * max(each.item for each in full)
        return self._runs(labels, full)[0] if size % VECTOR_BYTES and size < tree.ragged_bytes else columns

    def _runs(self, labels: Labels, operands: Sequence[Operand]) -> list[Labels]:
        """Innermost first. The labels of a run are one axis to each of these operands."""
        runs: list[list[Label]] = []
        for label in sorted(in_order(labels), key=lambda label: self.guide.stride(label) or math.inf):
            if runs and all(self._continues(each, runs[-1][-1], label) for each in operands):
                runs[-1].append(label)
            else:
                runs.append([label])
        return list(map(frozenset, runs))

    def _continues(self, operand: Operand, inner: Label, outer: Label) -> bool:
        return operand.stride(outer) == operand.stride(inner) * self.extents[inner]

    def _volume(self, labels: Labels) -> int:
        return math.prod(self.extents[label] for label in in_order(labels))
