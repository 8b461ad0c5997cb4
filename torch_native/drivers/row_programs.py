"""The driver of row programs: asks the policy for a tiling, and turns that into launches.

A resident program is one launch. A streamed one has a launch for each stage, and one for the outputs. `TileReduce`
merges the partials that any of them stores. A large tensor that lies across the threads is staged: the program has it
in scratch, which a packed tile copies from or to it.
"""

from __future__ import annotations

from itertools import count
from math import gcd
from typing import NamedTuple

from torch_native.drivers.copy import Located, add_copy
from torch_native.drivers.reduce import add_reduction
from torch_native.drivers.row_policy import tile_program
from torch_native.drivers.tiling import RowTiling
from torch_native.drivers.tuning import Card
from torch_native.plans.axes import Axis, ceil_div, merge, packed_strides, side_by_side, volume
from torch_native.plans.blocks import schema_of
from torch_native.plans.configs import (
    SECTOR_BYTES,
    VECTOR_BYTES,
    WARP,
    Access,
    RowConfig,
    Team,
    exchange_bytes,
    exchanged,
    log2,
)
from torch_native.plans.plan import Draft, Launch, Plan, check_grid
from torch_native.plans.problems import ReduceProblem, RowProblem
from torch_native.plans.programs import Program, reading_partials, writing_partials
from torch_native.plans.row_programs import Input, Kind, RowProgram, Store, streamed


class _Tensor(NamedTuple):
    """One of the call's, or scratch."""

    operand: int
    rows: tuple[int, ...]  # its strides
    columns: tuple[int, ...]
    misalignment: int = 0
    line: int = 0  # the stride between lines of partials

    @property
    def located(self) -> Located:
        return Located(self.operand, self.columns + self.rows, self.misalignment)


def plan_rows(problem: RowProblem, card: Card) -> Plan:
    return _Planner(problem, card).plan()


class _Planner:
    def __init__(self, problem: RowProblem, card: Card) -> None:
        self.problem, self.card = problem, card
        self.rows, self.length, self.joined = volume(problem.rows), volume(problem.columns), problem.joined or 1
        rows, columns = (zip(*(axis.targets for axis in axes), strict=True) for axes in (problem.rows, problem.columns))
        self.tensors = list(map(_Tensor, count(), rows, columns, problem.misalignments))
        self.parameters = range(len(self.tensors), len(self.tensors) + problem.program.parameters)
        self.draft = Draft(self.parameters.stop)
        self.tiling = tile_program(problem, card)
        if card.tuning.retile:
            self.tiling = card.tuning.retile(problem, self.tiling)

    def plan(self) -> Plan:
        problem, program, given = self.problem, self.problem.program, self.tensors
        first_output = len(program.inputs)
        roles: dict[int, Input | Store] = dict(enumerate(program.inputs))
        roles |= {first_output + store.outputs[0]: store for store in program.stores if store.kind is Kind.FULL}
        self.tensors = [self.staged(roles[at], each) if at in roles else each for at, each in enumerate(given)]

        def copy(numbers: range, sources: list[_Tensor], targets: list[_Tensor]) -> None:
            extents = [axis.extent for axis in problem.columns + problem.rows]
            for at in (at for at in numbers if sources[at] != targets[at]):
                add_copy(self.draft, self.card, sources[at].located, targets[at].located, extents, roles[at].item)

        copy(range(first_output), given, self.tensors)
        inputs = self.tensors[:first_output]
        for part in streamed(program) if self.tiling.streamed and self.rows else [program]:
            inputs += self.add_part(part, inputs)
        copy(range(first_output, len(given)), self.tensors, given)
        is_contiguous = given[0].columns == packed_strides(problem.columns, program.inputs[0].item)
        return self.draft.plan(batch_invariant=self.length <= 1 or is_contiguous or problem.joined > 0)

    def staged(self, role: Input | Store, tensor: _Tensor) -> _Tensor:
        """The tensor, or scratch for it if each thread would touch a sector for one element.

        L1 makes up for that where a block loads enough neighbouring rows.
        """
        tiling, strides = self.tiling, tensor.columns + tensor.rows
        is_scattered = (tensor.columns if tiling.rows else tensor.rows)[0] >= SECTOR_BYTES and min(strides) == role.item
        is_large = role.kind is Kind.FULL and self.rows * self.length >= self.card.tuning.staged_elements
        loads_whole_sectors = tiling.rows and tiling.across * tiling.repeat * role.item >= SECTOR_BYTES
        is_cached = isinstance(role, Input) and loads_whole_sectors
        if is_cached or not (is_large and is_scattered and self.access(role, tensor, tiling) is Access.STRIDED):
            return tensor
        row_stride, column_stride = (self.length, 1) if tiling.rows else (1, self.rows)
        return self.scratch(self.rows * self.length * role.item, row_stride * role.item, column_stride * role.item)

    def add_part(self, program: RowProgram, inputs: list[_Tensor]) -> list[_Tensor]:
        """Adds a launch, and those that merge its partials. Returns the accumulators of the stage that it streams."""
        tiling = self.tiling
        if program.known == len(program.stages) and all(store.kind is Kind.ROW for store in program.stores):
            tiling = RowTiling(True, 1, 1, 1, 1, 1, self.card.tuning.programs.threads, streamed=tiling.streamed)
        tiles = ceil_div(self.rows // (self.joined if tiling.piece else 1), tiling.across * tiling.repeat)
        trips = ceil_div(tiles, max(1, tiling.blocks // tiling.chunks)) if program.column_words else 1
        resident_tiles = ceil_div(tiles, trips or 1)
        pieces = ceil_div(self.length, tiling.width * tiling.depth * (tiling.piece or tiling.segment))
        lines = pieces if tiling.rows else tiling.chunks  # of partials, for each row

        targets = [self.target(store, tiling, resident_tiles, lines) for store in program.stores]
        if self.rows:
            self.draft.add(self.launch(program, tiling, inputs + targets, resident_tiles, trips, pieces))
        known = []
        for store, partials in zip(program.stores, targets, strict=True):
            if store.merge and store.outputs:
                self.sum_over_rows(store, store.merge, partials, resident_tiles if store.kind is Kind.COLUMN else lines)
            elif store.merge:
                known.append(self.merge_stage(store.merge, partials, lines))
        return known

    def target(self, store: Store, tiling: RowTiling, tiles: int, lines: int) -> _Tensor:
        """The output that a store writes, or new scratch for its partials."""
        item = store.item
        if not store.merge:
            return self.output(store.outputs[0])
        if store.kind is Kind.COLUMN:
            line = ceil_div(self.length, tiling.width) * tiling.width * item
            return self.scratch(tiles * line, 0, item, line)
        lines = 1 if store.outputs and store.kind is Kind.ROW else lines
        # Contiguous partials are merged in the same order however many rows there are.
        is_by_row = tiling.rows or (self.problem.joined and not store.outputs)
        stride, line = (lines * item, item) if is_by_row else (item, self.rows * item)
        return self.scratch(self.rows * lines * item, stride, 0, line)

    def scratch(self, size: int, row_stride: int, column_stride: int, line: int = 0) -> _Tensor:
        rows, columns = (
            packed_strides(self.problem.rows, row_stride),
            packed_strides(self.problem.columns, column_stride),
        )
        return _Tensor(self.draft.add_scratch(size), rows, columns, line=line)

    def output(self, number: int) -> _Tensor:
        return self.tensors[len(self.problem.program.inputs) + number]

    def sum_over_rows(self, store: Store, program: Program, partials: _Tensor, lines: int) -> None:
        outputs, problem = [self.output(number) for number in store.outputs], self.problem
        axes = [Axis(self.rows, store.item, (0,))]
        if store.kind is not Kind.ROW:
            extents = (axis.extent for axis in problem.columns + problem.rows)
            strides = zip(extents, *(each.located.strides for each in (partials, *outputs)), strict=True)
            axes = [Axis(extent, source, tuple(targets)) for extent, source, *targets in strides if source]
            axes.append(Axis(lines, partials.line, (0,)))
        kept, reduced = [axis for axis in axes if axis.target], [Axis(*axis[:2]) for axis in axes if not axis.target]
        self.merge_partials(program, merge(kept), merge(reduced) or (reduced[-1],), partials, outputs)

    def merge_stage(self, program: Program, partials: _Tensor, lines: int) -> _Tensor:
        """Joined rows share the accumulator."""
        size, count, stride = program.partial_bytes, self.rows // self.joined, partials.rows[0]
        merged = self.scratch(count * size, 1, 0)
        merged = merged._replace(rows=tuple(step // self.joined * size for step in merged.rows))
        kept, reduced = merge([Axis(count, self.joined * stride, (size,))]), Axis(self.joined * lines, partials.line)
        self.merge_partials(writing_partials(program), kept, (reduced,), partials, [merged])
        return merged

    def merge_partials(
        self,
        program: Program,
        kept: tuple[Axis, ...],
        reduced: tuple[Axis, ...],
        partials: _Tensor,
        outputs: list[_Tensor],
    ) -> None:
        kept = kept or (Axis(1, 0, program.output_bytes),)
        problem = ReduceProblem(reading_partials(program), kept, reduced, 0, True, volume(reduced), partials=True)
        if volume(kept):
            add_reduction(self.draft, problem, self.card, partials.operand, [output.operand for output in outputs])

    def access(self, role: Input | Store, tensor: _Tensor, tiling: RowTiling) -> Access:
        """The widest that the tensor's strides and address allow."""
        problem, item, size = self.problem, role.item, role.item * tiling.width
        is_store, starts = isinstance(role, Store), tensor.misalignment
        if not role.kind.has_columns or not self.length or tensor.line:
            return Access.ALIGNED
        if self.length == 1 or tensor.columns == packed_strides(problem.columns, item):
            if gcd(starts, *tensor.rows, self.length * item) % min(size, VECTOR_BYTES) == 0:
                return Access.ALIGNED
            if 4 <= size <= VECTOR_BYTES and ((tiling.piece or tiling.segment) == WARP or not is_store):
                return Access.UNALIGNED
        adjacent, others = side_by_side((axis.extent for axis in problem.rows), tensor.rows, item)
        is_across = gcd(starts, others, adjacent * item, *tensor.columns) % (item * tiling.repeat) == 0
        return Access.ACROSS if is_across and not tiling.rows and tiling.repeat > 1 else Access.STRIDED

    def launch(
        self, program: RowProgram, tiling: RowTiling, tensors: list[_Tensor], tiles: int, trips: int, pieces: int
    ) -> Launch:
        problem, grid = self.problem, tiles * tiling.chunks
        check_grid(grid)
        rows = [Axis(axis.extent, 0, tuple(each.rows[at] for each in tensors)) for at, axis in enumerate(problem.rows)]
        columns = [
            Axis(axis.extent or 1, 0, tuple(each.columns[at] for each in tensors))
            for at, axis in enumerate(problem.columns)
        ]
        spans = [
            role.item + sum((axis.extent - 1) * axis.targets[number] for axis in rows + columns)
            for number, role in enumerate(program.tensors)
        ]
        reach = max(*spans, *self.draft.scratch, self.rows, self.length * max(VECTOR_BYTES, self.joined))

        team = _team(program, tiling)
        joins_across = self.joined > 1 and bool(program.stages) and not tiling.rows and not tiling.streamed
        config = RowConfig(
            program=program,
            accesses=tuple(self.access(*pair, tiling) for pair in zip(program.tensors, tensors, strict=True)),
            rows=tiling.rows,
            width=tiling.width,
            ragged=self.length % tiling.width != 0,
            depth=tiling.depth,
            segment=tiling.segment,
            piece=tiling.piece or tiling.segment,
            joined=tiling.piece > 0 or joins_across,
            looped=tiling.trips > 0,
            repeat=tiling.repeat,
            team=team,
            chunked=tiling.chunks > 1 or (team is Team.SEGMENT and tiling.lanes > tiling.segment),
            streamed=tiling.streamed,
            prefetches=tiling.prefetches and trips > 1,
            row_rank=len(rows),
            column_rank=len(columns),
            index64=reach >= self.card.tuning.index32_limit,
            registers=tiling.registers,
        )
        is_backwards = program.known % 2  # a pass starts where the last one ended, which L2 still holds
        trip_step = tiling.chunks * tiling.lanes * tiling.depth * tiling.width if tiling.trips else tiles
        trips = tiling.trips or trips
        is_reversed = is_backwards and config.looped
        # The threads that merge one result of joined rows: no more than hold those, or than there are items to merge.
        members = min(WARP, self.joined * tiling.lanes // tiling.repeat, 2 * self.joined * tiling.chunks - 1)
        parameter = schema_of(config).pack(
            tensors=[tensor.operand for tensor in tensors],
            parameters=self.parameters,
            rows=rows,
            row_count=self.rows,
            length=self.length,
            lanes=tiling.lanes,
            across=tiling.across,
            chunks=tiling.chunks,
            mirror=(grid - 1) * is_backwards,
            zero=0,
            trips=trips,
            trip_step=-trip_step if is_reversed else trip_step,
            first_trip=(trips - 1) * trip_step * is_reversed,
            count=self.length * self.joined,
            joined=self.joined,
            pieces=pieces or 1,
            members_log2=log2(max(1, members)),
            columns=columns,
            spans=spans,
            lines=[tensor.line for tensor in tensors],
        )
        threads, cluster = tiling.lanes * tiling.across, tiling.chunks if team is Team.CLUSTER else 1
        return Launch(config, grid, threads, cluster, _shared_bytes(config, tiling), config.dependent, parameter)


def _team(program: RowProgram, tiling: RowTiling) -> Team:
    if not tiling.rows:
        if program.stages and not tiling.streamed and tiling.chunks > 1:
            return Team.CLUSTER
        return Team.BLOCK if exchanged(program) and tiling.lanes > 1 else Team.SEGMENT
    if tiling.streamed or not program.stages or tiling.lanes * tiling.chunks == tiling.segment:
        return Team.SEGMENT
    return Team.CLUSTER if tiling.chunks > 1 else Team.BLOCK


def _shared_bytes(config: RowConfig, tiling: RowTiling) -> int:
    """An exchange for each stage, and then the slots of `merge_groups`."""
    program, shape = config.program, (tiling.lanes, tiling.across, tiling.chunks)
    exchanges: int = sum(exchange_bytes(config, each, *shape) for each in exchanged(program))
    sums = [store.item for store in program.stores if store.kind is Kind.COLUMN and tiling.across > 1]
    slots = ceil_div(max(sums, default=0) * tiling.depth * tiling.width, VECTOR_BYTES)
    return exchanges + slots * VECTOR_BYTES * tiling.lanes * tiling.across
