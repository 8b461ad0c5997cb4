"""Launch policy for scans.

A contiguous row's bits are fixed by its runs and its lanes, and by whether the totals of its tiles are scanned in a
launch of their own. Those follow from the row's length and the program alone. All else may follow the batch.
"""

from __future__ import annotations

from typing import NamedTuple

from torch_native.ir.axes import stride_bits, volume
from torch_native.ir.configs.scan import ScanTiling
from torch_native.ir.integers import ceil_div, ceil_power_of_two, floor_power_of_two
from torch_native.ir.limits import MAX_SHARED_BYTES, SECTOR_BYTES, VECTOR_BYTES, WARP
from torch_native.ir.problems import ScanProblem
from torch_native.ir.programs import Program
from torch_native.ir.symbols import gcd, pinned
from torch_native.planning.tuning import Card, Tuning
from torch_native.planning.tuning.scan import ScanTree


class Split(NamedTuple):
    """How the tiles of a scan are shared out."""

    chunks: int  # blocks or clusters
    rounds: int  # tiles that each block takes in turn


def kept_tiles(problem: ScanProblem, tiling: ScanTiling) -> int:
    """The groups of scans that each go to one block."""
    return ceil_div(volume(problem.kept), tiling.scans)


def goes_along_rows(problem: ScanProblem) -> bool:
    """Threads go along whichever axis of the input is nearest to contiguous."""
    kept = problem.kept[0]
    if kept.extent == 1 or problem.is_contiguous_row:
        return True
    return problem.along.extent > 1 and problem.along.source > 0 and not 0 < kept.source <= problem.along.source


def tile_scan(problem: ScanProblem, card: Card) -> tuple[ScanTiling, Split]:
    tiling, split = _tile_rows(problem, card) if goes_along_rows(problem) else _tile_columns(problem, card)
    return ScanTiling._make(map(pinned, tiling)), split


def _widest(program: Program, tree: ScanTree) -> int:
    """The elements in a vector of the operand that has the largest."""
    largest = max(program.element_bytes, *program.output_bytes)
    return min(VECTOR_BYTES // largest or 1, _most_elements(program, tree))


def _most_elements(program: Program, tree: ScanTree) -> int:
    """That a thread has registers for."""
    return floor_power_of_two(min(tree.thread_elements, tree.thread_words // program.field_words))


def _row_run(problem: ScanProblem, tree: ScanTree) -> int:
    length = problem.along.extent
    if problem.partials:
        return 1
    run = _widest(problem.program, tree)
    if length % run == 0 or length >= tree.ragged_vectors * run:
        return run
    return max(gcd(length, run), tree.ragged_run)


def _tile_rows(problem: ScanProblem, card: Card) -> tuple[ScanTiling, Split]:
    tree = card.tuning.scan_tree
    tuning = card.tuning.scans
    program = problem.program
    length = problem.along.extent
    rows = volume(problem.kept)

    run = pinned(_row_run(problem, tree))
    vectors = ceil_div(length, run)
    most_elements = min(tree.thread_bytes // max(problem.items), _most_elements(program, tree))
    most_runs = max(1, min(most_elements // run, tree.most_runs))
    least_lanes = tree.run_bytes // (run * max(program.output_bytes))
    if length % run and run > tree.ragged_run:
        least_lanes = WARP  # which an unaligned store needs
    lanes = ceil_power_of_two(max(ceil_div(vectors, most_runs), min(least_lanes, vectors)))
    lanes = min(lanes, tree.lanes)
    runs = min(ceil_div(vectors, lanes), most_runs)

    across = max(1, tuning.threads // lanes)
    repeat = _repeat(program, run * runs, rows * lanes, card) if lanes <= WARP else 1
    tiling = ScanTiling(True, run, runs, 1, repeat, lanes, across)
    tiles = ceil_div(length, tiling.length)
    in_one_pass = _in_one_pass(problem, tiling, card) if tiles <= tree.carried_tiles else None
    return in_one_pass or (tiling, Split(tiles, 1))


def _in_one_pass(problem: ScanProblem, tiling: ScanTiling, card: Card) -> tuple[ScanTiling, Split] | None:
    """A block or a cluster takes whole scans, unless more blocks that read them twice would be quicker."""
    tuning = card.tuning.scans
    sm_count = card.caps.sm_count
    tiles = ceil_div(problem.along.extent, tiling.length)
    if tiles == 1:
        return tiling, Split(1, 1)
    groups = kept_tiles(problem, tiling)
    has_room = floor_power_of_two(MAX_SHARED_BYTES // (2 * tiling.scans * problem.program.partial_bytes))
    wanted = floor_power_of_two(int(tuning.most_blocks_per_sm * sm_count) // groups)
    cluster = min(wanted, ceil_power_of_two(tiles), has_room, card.caps.max_cluster)
    if groups * tuning.even_cluster >= tuning.least_blocks_per_sm * sm_count:
        cluster = min(cluster, tuning.even_cluster)
    rounds = ceil_div(tiles, cluster)
    if rounds > tuning.few_rounds and groups * cluster < tuning.least_blocks_per_sm * sm_count:
        return None
    return tiling._replace(cluster=cluster), Split(1, rounds)


def _repeat(program: Program, elements: int, threads: int, card: Card) -> int:
    """The positions for a thread that has so many elements of each, where there is a position for so many threads."""
    tuning = card.tuning
    most = min(tuning.scans.repeated_elements, _most_elements(program, tuning.scan_tree))
    repeat = floor_power_of_two(min(most // elements, tuning.scans.most_repeat))
    return repeat if repeat > 1 and threads >= tuning.scans.repeating_threads_per_sm * card.caps.sm_count else 1


def _breadth(problem: ScanProblem, tuning: Tuning) -> int:
    """The most neighbouring scans whose vectors are aligned in every operand."""
    inner, *outer = problem.kept
    if inner.strides != problem.items or volume(problem.axes) <= tuning.scans.small:
        return 1
    edges = [
        (misalignment | stride_bits([problem.along, *outer], operand)) // item
        for operand, (item, misalignment) in enumerate(zip(problem.items, problem.misalignments, strict=True))
    ]
    return pinned(gcd(min(_widest(problem.program, tuning.scan_tree), tuning.scans.breadth), inner.extent, *edges))


def _column_run(problem: ScanProblem, breadth: int, tuning: Tuning) -> int:
    items = problem.items
    most_elements = min(_most_elements(problem.program, tuning.scan_tree), tuning.scans.thread_bytes // max(items))
    return floor_power_of_two(min(most_elements // breadth, tuning.scans.most_accesses // len(items)))


def _tile_columns(problem: ScanProblem, card: Card) -> tuple[ScanTiling, Split]:
    """A thread takes whole columns if they are short, or if one step of them all keeps the card busy."""
    tuning = card.tuning.scans
    length = problem.along.extent
    scans = volume(problem.kept)
    item = max(problem.items)
    breadth = _breadth(problem, card.tuning)
    if length > tuning.unshared_length and scans * item < tuning.step_bytes_per_sm * card.caps.sm_count:
        return _share_columns(problem, breadth, card)
    if breadth * item == VECTOR_BYTES and scans < tuning.unshared_threads_per_sm * card.caps.sm_count * breadth:
        breadth = max(1, breadth // 2)
    run = min(_column_run(problem, breadth, card.tuning), ceil_power_of_two(max(length, 2)))
    repeat = _repeat(problem.program, run * breadth, scans // breadth, card)
    return ScanTiling(False, run, 1, breadth, repeat, 1, tuning.threads), Split(1, ceil_div(length, run))


def _share_columns(problem: ScanProblem, breadth: int, card: Card) -> tuple[ScanTiling, Split]:
    """The widest tile that keeps the card busy, since rows share sectors and DRAM's pages with their neighbours."""
    tuning = card.tuning.scans
    length = problem.along.extent
    positions = volume(problem.kept) // breadth
    run = _column_run(problem, breadth, card.tuning)
    if volume(problem.axes) <= tuning.small and not problem.partials:
        run = min(run, tuning.small_run)
    thread_words = breadth * problem.program.field_words
    threads = min(tuning.shared_threads, floor_power_of_two(tuning.table_words // thread_words))
    # Where several steps share a sector, short runs let a warp store whole ones.
    runs = max(1, run // tuning.narrow_run) if problem.along.target < SECTOR_BYTES else 1

    def tiling_of(tile_bytes: int) -> ScanTiling:
        elements = max(tile_bytes // max(problem.items), tile_bytes // 2 // min(problem.items))
        across = min(ceil_power_of_two(positions), elements // breadth or 1)
        lanes = max(min(threads // across, ceil_power_of_two(ceil_div(length, run))), breadth, 2, 2 * WARP // across)
        return ScanTiling(False, run // runs, runs, breadth, 1, lanes, across=min(across, threads // lanes))

    for tile_bytes in (tuning.tile_bytes, tuning.tile_bytes // 2):
        tiling = tiling_of(tile_bytes)
        if in_one_pass := _in_one_pass(problem, tiling, card):
            return in_one_pass
    tiling = tiling_of(tuning.tile_bytes)
    tiles = ceil_div(length, tiling.length)
    chunks = ceil_div(tuning.split_blocks_per_sm * card.caps.sm_count, kept_tiles(problem, tiling))
    rounds = ceil_div(tiles, chunks)
    return tiling, Split(ceil_div(tiles, rounds), rounds)
