"""From a tiling to one launch of `TileScan`: its configuration, its parameter block and its grid."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch_native.ir.axes import SOURCE, Axis, last_offset, stride_bits, volume
from torch_native.ir.configs.scan import Access, ScanConfig, ScanTiling
from torch_native.ir.integers import floor_power_of_two
from torch_native.ir.limits import MAX_REGISTERS, WARP
from torch_native.ir.plan import Launch, check_grid
from torch_native.ir.problems import ScanProblem
from torch_native.ir.programs import Program
from torch_native.planning.scan.tiling import Split, kept_tiles
from torch_native.planning.tuning import Card
from torch_native.planning.tuning.scan import ScanTuning


class Totals(NamedTuple):
    """Scratch memory with an accumulator for each chunk of each scan."""

    operand: int
    scan_stride: int
    chunk_stride: int
    are_scanned: bool = False


def scan_launch(
    problem: ScanProblem,
    tiling: ScanTiling,
    split: Split,
    card: Card,
    operands: Sequence[int],
    parameters: Sequence[int],
    totals: Totals | None = None,
) -> Launch:
    """`operands` are the input and the outputs. A launch with no outputs stores the totals. Any other reads them."""
    tuning = card.tuning.scans
    program = problem.program
    tiles = kept_tiles(problem, tiling)
    blocks = tiles * split.chunks * tiling.cluster
    check_grid(max(blocks, split.rounds))
    stores_totals = len(operands) == 1
    carried = 0
    if totals and not stores_totals:
        carried = 1 if totals.are_scanned else floor_power_of_two(tuning.carried_words // program.field_words)

    axes = (*problem.kept, problem.along)
    reach = max(last_offset(axes, operand) for operand in range(len(operands)))
    totals_bytes = tiles * split.chunks * tiling.scans * program.partial_bytes if totals else 0
    threads = tiling.lanes * tiling.across
    few_threads = tuning.prefetching_row_threads if tiling.along_rows else tuning.prefetching_column_threads
    waits_for_loads = split.rounds > 1 and blocks * threads <= few_threads * card.caps.sm_count
    config = ScanConfig(
        program=program,
        tiling=tiling,
        accesses=tuple([_access(problem, tiling, operand) for operand in range(len(operands))]),
        reverse=problem.reverse,
        looped=split.rounds > 1,
        prefetched=tuning.prefetched if waits_for_loads else 0,
        stores_totals=stores_totals,
        carried=carried,
        reads_scratch=problem.in_scratch,
        writes_partials=stores_totals or problem.partials,
        kept_rank=len(problem.kept),
        index64=max(reach, totals_bytes, volume(axes)) >= card.tuning.index32_limit,
        registers=_registers(program, tiling, tuning),
    )
    extent, strides = problem.kept[0]
    in_vectors = Axis(extent // tiling.breadth, tuple([stride * tiling.breadth for stride in strides]))
    totals = totals or Totals(operands[SOURCE], 0, 0)
    integers = config.schema.flatten(
        addresses=operands,
        totals=totals.operand,
        parameters=parameters,
        kept=(in_vectors, *problem.kept[1:]),
        steps=problem.along.strides,
        length=problem.along.extent,
        kept_positions=volume(problem.kept) // tiling.breadth,
        blocks=blocks,
        chunks=split.chunks,
        rounds=split.rounds,
        grid_minor=split.chunks if tiling.along_rows else tiles,
        span=last_offset(axes, SOURCE) + program.element_bytes,
        scan_stride=totals.scan_stride,
        chunk_stride=totals.chunk_stride,
    )
    dependent = problem.in_scratch or carried > 0
    return Launch(config, blocks, threads, tiling.cluster, config.shared_bytes, dependent, integers)


def _registers(program: Program, tiling: ScanTiling, tuning: ScanTuning) -> int:
    held_words = tiling.run * tiling.runs * tiling.breadth * tiling.repeat * program.field_words
    if program.field_words > 2:  # whose steps need many more than they hold
        return MAX_REGISTERS
    return tuning.light_registers if held_words <= tuning.light_words else tuning.heavy_registers


def _access(problem: ScanProblem, tiling: ScanTiling, operand: int) -> Access:
    item = problem.items[operand]
    size = tiling.run * item
    if not tiling.along_rows or tiling.run == 1 or problem.along.strides[operand] != item:
        return Access.STEPS
    edges = problem.misalignments[operand] | stride_bits(problem.kept, operand) | problem.along.extent * item
    if edges % size == 0:
        return Access.VECTOR
    can_be_cut = tiling.run > 2 and size >= 4 and (operand == SOURCE or tiling.strip == WARP)
    return Access.UNALIGNED if can_be_cut else Access.STEPS
