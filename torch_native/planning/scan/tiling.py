"""Launch policy for scans.

A contiguous row's bits are fixed by its runs and its lanes, and by whether the totals of its tiles are scanned in a
launch of their own. Those follow from the row's length and the program alone. All else may follow the batch.
"""

from __future__ import annotations

from typing import NamedTuple

from torch_native.ir.axes import stride_bits, volume
from torch_native.ir.configs.scan import ScanTiling
from torch_native.ir.integers import ceil_div, ceil_power_of_two, floor_power_of_two
from torch_native.ir.limits import MAX_THREADS, VECTOR_BYTES, WARP
from torch_native.ir.problems import ScanProblem
from torch_native.ir.programs import Program
from torch_native.ir.symbols import gcd, pinned
from torch_native.planning.tuning import Card, ScanTree, Tuning


class Split(NamedTuple):
    """How the tiles of a scan are shared out."""

    chunks: int  # blocks
    rounds: int  # tiles that each takes in turn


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
    most_runs = min(max(tree.runs, tree.least_elements // run), tree.most_runs, _most_elements(program, tree) // run)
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
    is_looped = tiles <= tuning.few_tiles or (tiles <= tree.carried_tiles and _are_enough(rows, card))
    return tiling, Split(1, tiles) if is_looped else Split(tiles, 1)


def _are_enough(blocks: int, card: Card) -> bool:
    """Whether so many blocks finish whole scans sooner than more blocks that read them twice."""
    return blocks >= card.tuning.scans.busy_sms * card.caps.sm_count


def _repeat(program: Program, elements: int, threads: int, card: Card) -> int:
    """The positions for a thread that has so many elements of each, where there is a position for so many threads."""
    tuning = card.tuning
    most = min(tuning.scans.repeated_elements, _most_elements(program, tuning.scan_tree))
    repeat = floor_power_of_two(min(most // elements, tuning.scans.most_repeat))
    return repeat if repeat > 1 and threads >= tuning.scans.repeating_threads_per_sm * card.caps.sm_count else 1


def _breadth(problem: ScanProblem, tuning: Tuning) -> int:
    """The most neighbouring scans whose vectors are aligned in every operand."""
    inner, *outer = problem.kept
    breadth = min(_widest(problem.program, tuning.scan_tree), tuning.scans.least_lanes)
    if inner.strides != problem.items or inner.extent * volume(outer) * problem.along.extent <= tuning.scans.small:
        return 1
    edges = [
        (misalignment | stride_bits([problem.along, *outer], operand)) // item
        for operand, (item, misalignment) in enumerate(zip(problem.items, problem.misalignments, strict=True))
    ]
    return pinned(gcd(breadth, inner.extent, *edges))


def _tile_columns(problem: ScanProblem, card: Card) -> tuple[ScanTiling, Split]:
    tuning = card.tuning.scans
    program = problem.program
    length = problem.along.extent
    breadth = _breadth(problem, card.tuning)
    positions = volume(problem.kept) // breadth
    vector_bytes = breadth * max(problem.items)
    most_elements = _most_elements(program, card.tuning.scan_tree)
    run = floor_power_of_two(min(tuning.thread_bytes // vector_bytes, tuning.most_run, most_elements // breadth))

    wanted_lanes = ceil_div(card.caps.sm_count * tuning.bytes_per_sm, positions * run * vector_bytes)
    if wanted_lanes == 1 or length <= tuning.unshared_rounds * run:
        run = min(run, ceil_power_of_two(max(length, 2)))
        repeat = _repeat(program, run * breadth, positions, card)
        return ScanTiling(False, run, 1, breadth, repeat, 1, tuning.threads), Split(1, ceil_div(length, run))

    narrowest = min(ceil_power_of_two(positions), tuning.tile_bytes // vector_bytes or 1, WARP)
    most_threads = min(MAX_THREADS, ceil_power_of_two(tuning.table_words // (breadth * program.field_words)))
    lanes = ceil_power_of_two(min(wanted_lanes, ceil_div(length, run)))
    lanes = min(max(lanes, tuning.least_lanes, 2 * WARP // narrowest), most_threads // narrowest)
    across = max(narrowest, min(ceil_power_of_two(positions), min(tuning.shared_threads, most_threads) // lanes))
    tiles = ceil_div(length, lanes * run)
    if tiles <= tuning.few_tiles or _are_enough(ceil_div(positions, across), card):
        return ScanTiling(False, run, 1, breadth, 1, lanes, across), Split(1, tiles)

    across = min(ceil_power_of_two(positions), tuning.split_tile_bytes // vector_bytes or 1, WARP)
    lanes = min(tuning.shared_threads, most_threads) // across
    tiles = ceil_div(length, lanes * run)
    chunks = ceil_div(tuning.split_blocks_per_sm * card.caps.sm_count, ceil_div(positions, across))
    rounds = ceil_div(tiles, chunks)
    return ScanTiling(False, run, 1, breadth, 1, lanes, across), Split(ceil_div(tiles, rounds), rounds)
