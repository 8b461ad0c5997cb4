"""How a contiguous row is cut into strips. That fixes its bits, so only the row's length and the program have a say."""

from __future__ import annotations

from typing import NamedTuple

from torch_native.ir.integers import ceil_div, ceil_power_of_two, floor_power_of_two, log2
from torch_native.ir.limits import MAX_CLUSTER, MAX_THREADS, VECTOR_BYTES, WARP
from torch_native.ir.problems import RowProblem
from torch_native.ir.row_programs import Kind, RowProgram
from torch_native.ir.symbols import gcd
from torch_native.planning.rows.registers import vector_words, words_per_load
from torch_native.planning.tuning.rows import StripTree

_RESIDENT_THREADS = MAX_CLUSTER * MAX_THREADS  # the most that can hold one row


class Strips(NamedTuple):
    width: int  # elements in a vector
    depth: int  # vectors in a thread
    threads: int  # in a strip
    count: int  # type: ignore[assignment]  # in a row, or in a set of joined rows
    room: int = 0  # the depth that a thread could hold, of which other rows may take the rest
    piece: int = 0  # the threads that share a row, if a strip has several joined ones


def strips_of_row(problem: RowProblem, length: int, tree: StripTree) -> Strips:
    program = problem.program
    width = _width(program, length, tree)
    vectors = ceil_div(length, width) or 1
    room = room_for(problem, width, length, tree)
    threads = WARP
    if length % width == 0:  # otherwise a whole warp shuffles the unaligned vectors
        in_a_run = tree.run_bytes // (width * program.widest)
        busy = floor_power_of_two(vectors // 2 if vectors > WARP // 2 else vectors)
        needed = ceil_power_of_two(ceil_div(vectors, room))
        threads = min(WARP, max(min(in_a_run, busy), needed))
    spare_depth = 1 if program.stages else room  # to keep a row within one warp
    if problem.thread_words and (room + spare_depth) * _all_words(program, width) >= _most_words(problem, tree):
        spare_depth = 0
    count = 1 if vectors <= threads * (room + spare_depth) else ceil_div(vectors, threads * room)
    depth = ceil_div(vectors, threads * count)

    def work(depth: int) -> int:
        """A fused function computes much, also beyond the row's end."""
        return ceil_div(vectors, threads * depth) * (4 * depth + tree.fused_thread_quarters)

    if problem.thread_words and room > 1 and count > 1 and work(room // 2) < work(depth):
        depth = room = room // 2
    return Strips(width, depth, threads, ceil_div(vectors, threads * depth), room)


def strips_of_joined_rows(problem: RowProblem, length: int, tree: StripTree) -> Strips:
    """Each row is cut into pieces, of the size that wastes least, and a strip has as many of those as fill it."""
    program = problem.program
    joined = problem.joined
    width = _width(program, length, tree)
    vectors = ceil_div(length, width)
    resident_depth = ceil_div(joined * vectors, _RESIDENT_THREADS)
    room = min(room_for(problem, width, joined * vectors * width, tree), max(tree.joined_depth, resident_depth))
    smallest = WARP if length % width else min(tree.run_bytes // VECTOR_BYTES, floor_power_of_two(vectors))

    def threads_in_a_row(piece: int) -> int:
        return ceil_div(vectors, piece * room) * piece

    def cost(piece: int) -> int:
        threads = threads_in_a_row(piece)
        return threads * (ceil_div(vectors, threads) + tree.thread_cost)

    piece = min((WARP >> level for level in range(log2(WARP // smallest) + 1)), key=cost)
    all_threads = joined * threads_in_a_row(piece)
    threads = min(WARP, ceil_power_of_two(all_threads))
    depth = ceil_div(vectors, threads_in_a_row(piece))
    return Strips(width, depth, threads, ceil_div(all_threads, threads), piece=piece)


def _width(program: RowProgram, length: int, tree: StripTree) -> int:
    width = VECTOR_BYTES // program.widest
    return gcd(length, width) if length * program.widest < tree.ragged_bytes else width


def _all_words(program: RowProgram, width: int) -> int:
    return vector_words(program, Kind.FULL, width) + vector_words(program, Kind.COLUMN, width) or 1


def _most_words(problem: RowProblem, tree: StripTree) -> int:
    return int(tree.fused_excess * problem.thread_words) if problem.thread_words else tree.most_words


def room_for(problem: RowProblem, width: int, length: int, tree: StripTree) -> int:
    """The vectors that a thread should hold."""
    program = problem.program
    room = max(1, tree.thread_words // (vector_words(program, Kind.FULL, width) or 1))
    if problem.thread_words and (program.stages or program.column_words):
        room = floor_power_of_two(max(1, min(problem.thread_words // _all_words(program, width), tree.fused_depth)))
    if not program.stages:
        return room
    vectors = ceil_div(length, width)
    words = words_per_load(program, width)
    if program.column_words:  # each vector needs sums of its own, so there are only as many as one SM needs for a row
        return max(room, min(ceil_div(vectors, MAX_THREADS), tree.summing_words // words))

    def should_double(room: int) -> bool:
        return vectors > tree.deep_strips * WARP * room and 2 * room * words <= _most_words(problem, tree)

    if should_double(room):
        room *= 2
    if length % width and should_double(room):
        room = min(2 * room, tree.ragged_depth)
    resident_depth = ceil_div(vectors, _RESIDENT_THREADS)
    return max(room, resident_depth) if resident_depth * words <= tree.most_words else room
