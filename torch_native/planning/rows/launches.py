"""From a tiling to one launch of `TileRows`: its configuration, its parameter block and its grid."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch_native.ir.axes import axes_of, last_offset, packed_strides, side_by_side, volume
from torch_native.ir.configs.rows import Access, RowConfig, Scope
from torch_native.ir.integers import ceil_div, log2, round_up
from torch_native.ir.limits import VECTOR_BYTES, WARP
from torch_native.ir.plan import Draft, Launch, check_grid
from torch_native.ir.problems import RowProblem
from torch_native.ir.row_programs import Input, Kind, RowProgram, Store
from torch_native.ir.symbols import gcd
from torch_native.planning.copy.driver import Located
from torch_native.planning.rows.holding import holding_for
from torch_native.planning.tilings import RowTiling
from torch_native.planning.tuning import Tuning


class Strided(NamedTuple):
    """One of the call's tensors, or scratch."""

    operand: int
    rows: tuple[int, ...]  # its strides
    columns: tuple[int, ...]
    misalignment: int = 0
    line: int = 0  # the stride between lines of partials

    @property
    def located(self) -> Located:
        return Located(self.operand, self.columns + self.rows, self.misalignment)


class RowGrid(NamedTuple):
    """How the blocks of one launch cover a problem."""

    tiling: RowTiling
    sections: int
    tiles: int  # that the grid takes at once, of each section
    trips: int  # the tiles that a block takes in turn
    pieces: int  # in each row

    @classmethod
    def of(cls, problem: RowProblem, program: RowProgram, tiling: RowTiling) -> RowGrid:
        rows = volume(problem.rows) // (problem.joined if tiling.piece else 1)
        sections = rows // problem.section if problem.section else 1
        tiles = ceil_div(rows // sections, tiling.across * tiling.repeat)
        trips = ceil_div(tiles, max(1, tiling.blocks // tiling.chunks // sections)) if program.column_words else 1
        pieces = ceil_div(volume(problem.columns), tiling.width * tiling.depth * (tiling.piece or tiling.strip))
        return cls(tiling, sections, ceil_div(tiles, trips or 1), trips, pieces)

    @property
    def lines(self) -> int:
        """Of partials, for each row."""
        return self.pieces if self.tiling.along_rows else self.tiling.chunks


def full_outputs(problem: RowProblem, program: RowProgram) -> dict[int, Store]:
    """Those of its program, or of one launch's part of that, by their numbers among the problem's tensors."""
    first = len(problem.program.inputs)
    return {first + store.outputs[0]: store for store in program.stores if store.kind is Kind.FULL}


def access_to(role: Input | Store, tensor: Strided, problem: RowProblem, tiling: RowTiling) -> Access:
    """The widest that the tensor's strides and address allow."""
    if not role.kind.has_columns or tensor.line:
        return Access.ALIGNED
    item = role.item
    length = volume(problem.columns)
    if not length:
        return Access.ALIGNED
    if length == 1 or tensor.columns == packed_strides(problem.columns, item):
        size = item * tiling.width
        if gcd(VECTOR_BYTES, tensor.misalignment, *tensor.rows, length * item) >= min(size, VECTOR_BYTES):
            return Access.ALIGNED
        has_whole_warp = (tiling.piece or tiling.strip) == WARP  # which an unaligned store shuffles over
        if 4 <= size <= VECTOR_BYTES and (has_whole_warp or isinstance(role, Input)):
            return Access.UNALIGNED
    if tiling.along_rows or tiling.repeat == 1:
        return Access.STRIDED
    adjacent, others = side_by_side([axis.extent for axis in problem.rows], tensor.rows, item)
    alignment = gcd(tensor.misalignment, others, adjacent * item, *tensor.columns)
    return Access.ACROSS if alignment % (item * tiling.repeat) == 0 else Access.STRIDED


def row_launch(
    problem: RowProblem,
    program: RowProgram,
    grid: RowGrid,
    tensors: list[Strided],
    parameters: Sequence[int],
    draft: Draft,
    tuning: Tuning,
) -> Launch:
    """`program` is the problem's, or one launch's part of it. There is a tensor for each of its inputs and stores."""
    tiling = grid.tiling
    blocks = grid.sections * grid.tiles * tiling.chunks
    check_grid(blocks)
    row_count = volume(problem.rows)
    length = volume(problem.columns)
    joined = problem.joined or 1
    rows = list(axes_of([axis.extent for axis in problem.rows], *[each.rows for each in tensors]))
    columns = list(axes_of([axis.extent or 1 for axis in problem.columns], *[each.columns for each in tensors]))
    spans = [last_offset(rows + columns, number) + role.item for number, role in enumerate(program.tensors)]
    reach = max(*spans, *draft.scratch, row_count, length * max(VECTOR_BYTES, joined))
    config = _config(problem, program, grid, tensors, tuning, index64=reach >= tuning.index32_limit)

    trips = tiling.trips or grid.trips
    trip_step = tiling.chunks * tiling.lanes * tiling.depth * tiling.width if config.looped else grid.tiles
    is_backwards = program.known % 2 == 1  # a pass starts where the last one ended, which L2 still holds
    loops_backwards = is_backwards and config.looped
    # The threads that merge one result of joined rows: no more than hold those, or than there are items to merge.
    members = min(WARP, joined * tiling.lanes // tiling.repeat, 2 * joined * tiling.chunks - 1)
    integers = config.schema.flatten(
        tensors=[tensor.operand for tensor in tensors],
        parameters=parameters,
        rows=rows,
        row_count=row_count,
        length=length,
        lanes=tiling.lanes,
        across=tiling.across,
        chunks=tiling.chunks,
        mirror=blocks - 1 if is_backwards else 0,
        zero=0,
        trips=trips,
        trip_step=-trip_step if loops_backwards else trip_step,
        first_trip=(trips - 1) * trip_step if loops_backwards else 0,
        count=length * joined,
        joined=joined,
        pieces=grid.pieces or 1,
        members_log2=log2(max(1, members)),
        section=problem.section,
        section_tiles=grid.tiles if config.sectioned else 1,
        columns=columns,
        spans=spans,
        lines=[tensor.line for tensor in tensors],
    )
    threads = tiling.lanes * tiling.across
    cluster = tiling.chunks if config.scope is Scope.CLUSTER else 1
    return Launch(config, blocks, threads, cluster, _shared_bytes(config, tiling), config.dependent, integers)


def _config(
    problem: RowProblem, program: RowProgram, grid: RowGrid, tensors: list[Strided], tuning: Tuning, index64: bool
) -> RowConfig:
    tiling = grid.tiling
    scope = _scope(program, tiling)
    is_resident = bool(program.stages) and not tiling.streamed
    accesses = [access_to(role, tensor, problem, tiling) for role, tensor in zip(program.tensors, tensors, strict=True)]
    return RowConfig(
        program=program,
        accesses=tuple(accesses),
        along_rows=tiling.along_rows,
        width=tiling.width,
        ragged=volume(problem.columns) % tiling.width != 0,
        depth=tiling.depth,
        strip=tiling.strip,
        piece=tiling.piece or tiling.strip,
        joined=tiling.piece > 0 if tiling.along_rows else is_resident and problem.joined > 1,
        looped=tiling.trips > 0,
        repeat=tiling.repeat,
        scope=scope,
        chunked=tiling.chunks > 1 or (scope is Scope.STRIP and tiling.lanes > tiling.strip),
        streamed=tiling.streamed,
        prefetches=tiling.prefetches and grid.trips > 1,
        sectioned=problem.section > 0,
        held=holding_for(program, tiling.spare_bytes, tuning.programs).steps,
        row_rank=len(problem.rows),
        column_rank=len(problem.columns),
        index64=index64,
        registers=tiling.registers,
    )


def _scope(program: RowProgram, tiling: RowTiling) -> Scope:
    is_resident = bool(program.stages) and not tiling.streamed
    if is_resident and tiling.chunks > 1:
        return Scope.CLUSTER
    merges_strips = is_resident if tiling.along_rows else bool(program.merges)
    return Scope.BLOCK if merges_strips and tiling.lanes > tiling.strip else Scope.STRIP


def _shared_bytes(config: RowConfig, tiling: RowTiling) -> int:
    """The exchanges, and then the vectors in which the groups of a block hand over their sums over rows."""
    size = sum([exchange.size for exchange in config.exchanges(tiling.lanes, tiling.across, tiling.chunks)])
    if tiling.across == 1 or not config.program.column_words:
        return size
    item = max(store.item for store in config.program.stores if store.kind is Kind.COLUMN)
    return size + round_up(item * tiling.depth * tiling.width, VECTOR_BYTES) * tiling.lanes * tiling.across
