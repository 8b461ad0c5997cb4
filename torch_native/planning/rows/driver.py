"""The driver of row programs: asks the policy for a tiling, and turns that into launches.

A resident program is one launch. A streamed one has a launch for each stage, and one for the outputs. `TileReduce`
merges the partials that any of them stores. A large tensor that lies across the threads is staged: the program has it
in scratch, which a packed tile copies from or to it.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch_native.ir.axes import Axis, axes_of, merge, packed_strides, volume
from torch_native.ir.configs.rows import Access
from torch_native.ir.integers import round_up
from torch_native.ir.limits import SECTOR_BYTES
from torch_native.ir.plan import Draft, Plan
from torch_native.ir.problems import ReduceProblem, RowProblem, one_output
from torch_native.ir.programs import Program, reading_partials, writing_partials
from torch_native.ir.row_programs import Input, Kind, RowProgram, Store
from torch_native.planning.copy.driver import add_copy
from torch_native.planning.reduce.driver import add_reduction
from torch_native.planning.rows.along_columns import tile_along_columns, tile_with_column_sums
from torch_native.planning.rows.along_rows import tile_along_rows
from torch_native.planning.rows.elementwise_sums import tile_elementwise_sums
from torch_native.planning.rows.launches import RowGrid, Strided, access_to, full_outputs, row_launch
from torch_native.planning.rows.streaming import streamed
from torch_native.planning.tilings import RowTiling
from torch_native.planning.tuning import Card


def plan_rows(problem: RowProblem, card: Card) -> Plan:
    tensors = range(len(problem.misalignments))
    parameters = range(tensors.stop, tensors.stop + problem.program.parameters)
    draft = Draft(parameters.stop)
    add_rows(draft, problem, card, tensors, parameters)
    return draft.plan(is_batch_invariant(problem))


def add_rows(draft: Draft, problem: RowProblem, card: Card, tensors: Sequence[int], parameters: Sequence[int]) -> None:
    """Adds the launches that solve a problem. `tensors` and `parameters` are positions among the call's operands."""
    tiling = _tiling(problem, card)
    if card.tuning.retile:
        tiling = card.tuning.retile(problem, tiling)
    _Planner(draft, problem, tiling, card, tensors, parameters).add()


def is_batch_invariant(problem: RowProblem) -> bool:
    strides = tuple([axis.source for axis in problem.columns])
    is_contiguous = strides == packed_strides(problem.columns, problem.program.inputs[0].item)
    return volume(problem.columns) <= 1 or is_contiguous or problem.joined > 0


def _tiling(problem: RowProblem, card: Card) -> RowTiling:
    """Threads lie along the rows, unless the first input is contiguous across them.

    Even then they do if an output is contiguous along long rows: staging the input beats streaming it.
    """
    down = problem.rows[0]
    along = problem.columns[0]
    has_gaps = along.extent > 1 and along.source > problem.program.inputs[0].item
    is_across = has_gaps and down.extent > 1 and 0 < down.source < along.source
    if is_across and problem.program.column_words:
        return tile_with_column_sums(problem, card) or tile_along_rows(problem, card)
    if is_across:
        tiling = tile_along_columns(problem, card)
        if not tiling.streamed or tiling.width == 1 or problem.joined:
            return tiling
    return tile_elementwise_sums(problem, card) or tile_along_rows(problem, card)


class _Planner:
    def __init__(
        self,
        draft: Draft,
        problem: RowProblem,
        tiling: RowTiling,
        card: Card,
        tensors: Sequence[int],
        parameters: Sequence[int],
    ) -> None:
        self.draft = draft
        self.parameters = parameters
        self.problem = problem
        self.tiling = tiling
        self.card = card
        self.rows = volume(problem.rows)
        self.length = volume(problem.columns)
        self.joined = problem.joined or 1
        self.first_output = len(problem.program.inputs)
        row_strides = zip(*[axis.strides for axis in problem.rows], strict=True)
        column_strides = zip(*[axis.strides for axis in problem.columns], strict=True)
        self.given = list(map(Strided, tensors, row_strides, column_strides, problem.misalignments))
        self.tensors = self.given.copy()  # with scratch in the place of those that are staged

    def add(self) -> None:
        program = self.problem.program
        parts = streamed(program) if self.tiling.streamed and self.rows else [program]
        full = full_outputs(self.problem, program)
        staged = [number for number, store in full.items() if self.is_staged(number, store)]
        for number in staged:
            self.tensors[number] = self.room_for(full[number].item, {})
        # An input that the last launch does not read can lie in an output which only that launch writes.
        unwritten = full_outputs(self.problem, parts[-1])
        for number, role in enumerate(program.inputs):
            if number in program.loaded and self.is_staged(number, role):
                self.tensors[number] = self.room_for(role.item, {} if number in parts[-1].loaded else unwritten)
                self.copy(self.given[number], self.tensors[number], role.item)

        inputs = self.tensors[: self.first_output]
        for part in parts:
            inputs += self.add_part(part, inputs)
        for number in staged:
            self.copy(self.tensors[number], self.given[number], full[number].item)

    def is_staged(self, number: int, role: Input | Store) -> bool:
        """Whether each thread would touch a sector for one element of a large tensor."""
        tiling = self.tiling
        tensor = self.given[number]
        if role.kind is not Kind.FULL:
            return False
        between_threads = tensor.columns[0] if tiling.along_rows else tensor.rows[0]
        if between_threads < SECTOR_BYTES or min(tensor.columns + tensor.rows) != role.item:
            return False
        has_neighbours = tiling.along_rows and tensor.rows[0] == role.item
        loads_whole_sectors = has_neighbours and tiling.across * tiling.repeat * role.item >= SECTOR_BYTES
        if isinstance(role, Input) and loads_whole_sectors:  # L1 then serves the block's other rows
            return False
        if access_to(role, tensor, self.problem, tiling) is not Access.STRIDED:
            return False
        return self.rows * self.length >= self.card.tuning.staged_elements  # last, since it splits a rule in two

    def room_for(self, item: int, unwritten: dict[int, Store]) -> Strided:
        """A dense tensor that lies along the threads: one that it takes out of these outputs, or else new scratch."""
        row_stride, column_stride = (self.length * item, item) if self.tiling.along_rows else (item, self.rows * item)
        wanted = packed_strides(self.problem.rows, row_stride), packed_strides(self.problem.columns, column_stride)
        for number, store in unwritten.items():
            output = self.tensors[number]
            if store.item == item and not output.misalignment and (output.rows, output.columns) == wanted:
                del unwritten[number]
                return output
        return self.scratch(self.rows * self.length * item, row_stride, column_stride)

    def copy(self, source: Strided, target: Strided, item: int) -> None:
        extents = [axis.extent for axis in self.problem.columns + self.problem.rows]
        add_copy(self.draft, self.card, source.located, target.located, extents, item)

    def add_part(self, program: RowProgram, inputs: list[Strided]) -> list[Strided]:
        """Adds a launch, and those that merge its partials. Returns what it hands on, if it streams a stage."""
        tiling = self.tiling
        if program.known == len(program.stages) and all(store.kind is Kind.ROW for store in program.stores):
            rows = self.card.tuning.programs.threads  # nothing is left to read, so a thread takes a row
            tiling = RowTiling(True, 1, 1, strip=1, repeat=1, lanes=1, across=rows, streamed=tiling.streamed)
        grid = RowGrid.of(self.problem, program, tiling)

        targets = [self.target(store, grid) for store in program.stores]
        if self.rows:
            tensors = inputs + targets
            launch = row_launch(self.problem, program, grid, tensors, self.parameters, self.draft, self.card.tuning)
            self.draft.add(launch)
        known = []
        for store, partials in zip(program.stores, targets, strict=True):
            if store.merge and store.outputs:
                self.sum_over_rows(store, store.merge, partials, grid)
            elif store.merge:
                known.append(self.merge_stage(store.merge, partials, grid.lines))
            elif program.stores_early:
                known.append(partials)
        return known

    def target(self, store: Store, grid: RowGrid) -> Strided:
        """The output that a store writes, or new scratch for its partials."""
        item = store.item
        if not store.merge:
            return self.tensors[self.first_output + store.outputs[0]]
        if store.kind is Kind.COLUMN:
            line = round_up(self.length, grid.tiling.width) * item
            partials = self.scratch(grid.sections * grid.tiles * line, row_stride=0, column_stride=item, line=line)
            return partials._replace(rows=self.by_runs_of_rows(self.problem.section, grid.tiles * line))
        lines = 1 if store.outputs and store.kind is Kind.ROW else grid.lines
        size = self.rows * lines * item
        # Contiguous partials are merged in the same order however many rows there are.
        if grid.tiling.along_rows or (self.problem.joined and not store.outputs):
            return self.scratch(size, row_stride=lines * item, column_stride=0, line=item)
        return self.scratch(size, row_stride=item, column_stride=0, line=self.rows * item)

    def scratch(self, size: int, row_stride: int, column_stride: int, line: int = 0) -> Strided:
        rows = packed_strides(self.problem.rows, row_stride)
        columns = packed_strides(self.problem.columns, column_stride)
        return Strided(self.draft.add_scratch(size), rows, columns, line=line)

    def by_runs_of_rows(self, run: int, stride: int) -> tuple[int, ...]:
        """The strides of a tensor that moves on after so many rows, or never if that is 0."""
        return tuple([rows // run * stride if run else 0 for rows in packed_strides(self.problem.rows, 1)])

    def sum_over_rows(self, store: Store, program: Program, partials: Strided, grid: RowGrid) -> None:
        """Reduces the lines of partials, and the dims along which the outputs are broadcast."""
        outputs = [self.tensors[self.first_output + number] for number in store.outputs]
        kept = []
        reduced = []
        lines = {Kind.COLUMN: grid.tiles, Kind.CHANNEL: grid.lines, Kind.ROW: 1}[store.kind]
        outermost = Axis(lines, (partials.line, 0))
        extents = [axis.extent for axis in self.problem.columns + self.problem.rows]
        for axis in axes_of(extents, *[each.columns + each.rows for each in (partials, *outputs)]):
            if axis.source and axis.target:
                kept.append(axis)
            elif axis.source:
                reduced.append(Axis(axis.extent, (axis.source, 0)))
        self.merge_partials(program, merge(kept), merge([*reduced, outermost]) or (outermost,), partials, outputs)

    def merge_stage(self, program: Program, partials: Strided, lines: int) -> Strided:
        """Returns the accumulator of each row. Joined rows share one."""
        size = program.partial_bytes
        count = self.rows // self.joined
        strides = self.by_runs_of_rows(self.joined, size)
        merged = Strided(self.draft.add_scratch(count * size), strides, (0,) * len(self.problem.columns))
        kept = Axis(count, (self.joined * partials.rows[0], size))
        reduced = Axis(self.joined * lines, (partials.line, 0))
        self.merge_partials(writing_partials(program), merge([kept]), (reduced,), partials, [merged])
        return merged

    def merge_partials(
        self,
        program: Program,
        kept: tuple[Axis, ...],
        reduced: tuple[Axis, ...],
        partials: Strided,
        outputs: list[Strided],
    ) -> None:
        if not volume(kept):
            return
        problem = ReduceProblem(
            program=reading_partials(program),
            kept=kept or one_output(program),
            reduced=reduced,
            misalignment=0,
            outputs_aligned=not any(output.misalignment for output in outputs),
            count=volume(reduced),
            partials=True,
        )
        add_reduction(self.draft, problem, self.card, partials.operand, [output.operand for output in outputs])
