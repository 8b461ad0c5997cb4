"""Launch policy for row programs.

A contiguous row's bits are fixed by its segments: the vector width, the depth and the threads in a segment. Those
follow from the row's length and the program alone. All else may follow the batch and the card.
"""

from __future__ import annotations

from math import gcd, lcm

from torch_native.drivers.tiling import RowTiling
from torch_native.drivers.tuning import Card, SegmentTree
from torch_native.plans.axes import ceil_div, ceil_power_of_two, floor_power_of_two, side_by_side, volume
from torch_native.plans.configs import (
    GATHER,
    MAX_REGISTERS,
    MAX_THREADS,
    MOST_SHARED_BYTES,
    SECTOR_BYTES,
    TEAM_LINES,
    VECTOR_BYTES,
    WARP,
    exchanged,
    shared_pitch,
)
from torch_native.plans.problems import RowProblem
from torch_native.plans.row_programs import Kind, RowProgram

# The compiler takes all the registers that it may, so a kernel is held to the next step of occupancy.
REGISTER_STEPS = (64, 80)


def tile_program(problem: RowProblem, card: Card) -> RowTiling:
    """Threads lie along the rows, unless the first input is contiguous across them.

    Even then they do if an output is contiguous along long rows: staging the input beats streaming it.
    """
    item, rows, columns = problem.program.inputs[0].item, problem.rows[0], problem.columns[0]
    is_across = rows.extent > 1 and columns.extent > 1 and 0 < rows.source < columns.source and columns.source > item
    if is_across and not problem.program.column_words:
        tiling = _along_columns(problem, card)
        if not tiling.streamed or tiling.width == 1 or problem.joined:
            return tiling
    return _along_rows(problem, card)


def _words(program: RowProgram, kind: Kind, width: int) -> int:
    """The registers that one vector takes, of each input of this kind."""
    inputs = (program.inputs[number] for number in program.loaded)
    return sum(ceil_div(width * each.item, 4) for each in inputs if each.kind is kind)


def words_per_load(program: RowProgram, width: int, repeat: int = 1) -> int:
    """The registers that each level of a thread's depth takes."""
    for_columns = _words(program, Kind.COLUMN, width) + width * program.column_words
    return repeat * _words(program, Kind.FULL, width) + for_columns


def _rereads(program: RowProgram) -> bool:
    """Whether it reads its rows more than once if it is streamed."""
    return len(program.stages) > 1 or any(store.kind is not Kind.ROW for store in program.stores)


def _room(program: RowProgram, width: int, length: int, tree: SegmentTree) -> int:
    """The vectors that a thread should hold."""
    vectors, words = ceil_div(length, width), words_per_load(program, width)
    room = max(1, tree.thread_words // (_words(program, Kind.FULL, width) or 1))
    if not program.stages:
        return room
    if program.column_words:  # each vector needs sums of its own, so there are only as many as one SM needs for a row
        return max(room, min(ceil_div(vectors, TEAM_LINES * WARP), tree.summing_words // words))
    if vectors > tree.deep_segments * WARP * room and 2 * room * words <= tree.most_words:
        room *= 2
    if length % width and vectors > tree.deep_segments * WARP * room and 2 * room * words <= tree.most_words:
        room = min(2 * room, tree.ragged_depth)
    to_stay_resident = ceil_div(vectors, TEAM_LINES * TEAM_LINES * WARP)
    return max(room, to_stay_resident) if to_stay_resident * words <= tree.most_words else room


def _width(program: RowProgram, length: int, tree: SegmentTree) -> int:
    width = VECTOR_BYTES // program.widest
    return gcd(length, width) if length * program.widest < tree.ragged_bytes else width


def _pieces(program: RowProgram, length: int, joined: int, tree: SegmentTree) -> tuple[int, int, int]:
    """For joined rows: the threads that share a piece of one, their depth, and the threads for them all."""
    width = _width(program, length, tree)
    vectors = ceil_div(length, width)
    room = _room(program, width, joined * vectors * width, tree)
    room = min(room, max(tree.joined_depth, ceil_div(joined * vectors, TEAM_LINES * TEAM_LINES * WARP)))
    least = WARP if length % width else min(tree.run_bytes // VECTOR_BYTES, floor_power_of_two(vectors))
    pieces = (WARP >> level for level in range(WARP.bit_length()) if WARP >> level >= least)
    counts = ((piece, ceil_div(vectors, piece * room)) for piece in pieces)
    options = [(piece, ceil_div(vectors, piece * count), joined * count * piece) for piece, count in counts]
    return min(options, key=lambda option: option[2] * (option[1] + tree.thread_cost))


def _segments(program: RowProgram, length: int, tree: SegmentTree) -> tuple[int, int, int, int]:
    """The elements in a vector, the threads in a segment, the depth, and the depth that a thread has room for."""
    width = _width(program, length, tree)
    vectors, room = ceil_div(length, width) or 1, _room(program, width, length, tree)
    in_a_run = tree.run_bytes // (width * program.widest)
    least = min(in_a_run, floor_power_of_two(vectors // 2 if vectors > WARP // 2 else vectors))
    segment = WARP if length % width else min(WARP, max(least, ceil_power_of_two(ceil_div(vectors, room))))
    spare_depth = 1 if program.stages else room  # to keep a row within one warp
    segments = 1 if vectors <= segment * (room + spare_depth) else ceil_div(vectors, segment * room)
    return width, segment, ceil_div(vectors, segment * segments), room


def _along_rows(problem: RowProblem, card: Card) -> RowTiling:
    program, caps, tuning = problem.program, card.caps, card.tuning.programs
    rows, length = volume(problem.rows), volume(problem.columns)
    width, segment, depth, room = _segments(program, length, card.tuning.segments)
    segments = ceil_div(length, segment * depth * width) or 1
    piece = 0
    if problem.joined and program.stages:
        joined_piece, joined_depth, threads = _pieces(program, length, problem.joined, card.tuning.segments)
        if threads <= TEAM_LINES * caps.max_cluster * WARP:  # otherwise each row is streamed by itself
            piece, depth, segment = joined_piece, joined_depth, min(WARP, ceil_power_of_two(threads))
            rows, segments, room = rows // problem.joined, ceil_div(threads, segment), 0
    is_large = rows * segments * segment > tuning.small_threads_per_sm * caps.sm_count
    has_weights = _words(program, Kind.COLUMN, width) > 0

    repeat = 1
    if is_large:  # a thread's rows share its weights
        repeat = floor_power_of_two(min((3 if has_weights else 1) * room // (2 * depth), tuning.most_repeat))
    elif program.column_words and rows > 1 and depth * words_per_load(program, width, 2) <= tuning.light_words:
        repeat = 2  # which halves the partials
    words = depth * words_per_load(program, width, repeat)
    if length % width:  # an unaligned vector arrives as two, though not all at once
        words += depth * words_per_load(program, width) // 2

    warps = TEAM_LINES  # the most that one block takes
    if program.column_words and not is_large:
        warps = tuning.block_warps // 2
    elif words > tuning.light_words if program.column_words else is_large and not has_weights:
        warps = tuning.block_warps
    most_blocks = caps.max_cluster if _rereads(program) or not is_large else 1
    fits = bool(piece) if problem.joined else segments <= TEAM_LINES * most_blocks
    is_streamed = bool(program.stages) and not fits
    if is_streamed or not program.stages:
        chunks = ceil_div(segments * segment, tuning.chunk_threads)
    else:
        chunks = 1 if segments <= warps else ceil_power_of_two(ceil_div(segments, min(warps, tuning.block_warps)))
        chunks = min(chunks, caps.max_cluster)
    lanes = ceil_div(segments, chunks) * segment

    registers = _registers(words + (tuning.persistent_registers if program.column_words else tuning.spare_registers))
    across = max(1, tuning.threads // lanes) if segments == 1 else 1
    tiling = RowTiling(True, width, depth, segment, repeat, lanes, across, chunks, is_streamed, registers, piece=piece)
    return _persistent(tiling, rows, bool(program.stages) and not is_streamed, card) if program.column_words else tiling


def _persistent(tiling: RowTiling, rows: int, chunks_are_cluster: bool, card: Card) -> RowTiling:
    """One wave of blocks. Several on an SM hide each other's waits, but each stores a line of partials."""
    caps, tuning, lanes = card.caps, card.tuning.programs, tiling.lanes
    is_cluster = chunks_are_cluster and tiling.chunks > 1
    across = min(ceil_div(tuning.threads, lanes), ceil_div(rows * tiling.chunks, caps.sm_count * tiling.repeat))
    across = 1 if is_cluster else ceil_div(max(1, across) * lanes, WARP) * WARP // lanes
    per_sm = caps.blocks_per_sm(lanes * across, tiling.registers)
    if per_sm == caps.blocks_per_sm(lanes * across, MAX_REGISTERS):
        tiling = tiling._replace(registers=MAX_REGISTERS)
    # Only pairs of blocks are sure to find room everywhere, and a second wave would double the time.
    share = card.tuning.columns.cluster_room if is_cluster and tiling.chunks > 2 else 1
    blocks = int(share * per_sm * caps.sm_count)
    return tiling._replace(across=across, blocks=blocks, prefetches=per_sm <= tuning.prefetching_blocks)


def _along_columns(problem: RowProblem, card: Card) -> RowTiling:
    """Each thread is a segment. It loads vectors across its rows, or along them if an output is contiguous that way.

    Joined rows keep their bits in any batch here too: only the rows that lie side by side have a say.
    """
    program, tuning, tree = problem.program, card.tuning.programs, card.tuning.segments
    extents, strides = zip(*(axis[:2] for axis in problem.rows), strict=True)
    adjacent, _ = side_by_side(extents, strides, strides[0])
    rows, length = adjacent if problem.joined else volume(problem.rows), volume(problem.columns)
    width = repeat = 1
    full = [store for store in program.stores if store.kind is Kind.FULL]
    if full and problem.columns[0].targets[full[0].outputs[0] + len(program.inputs)] == full[0].item:
        width = gcd(length, VECTOR_BYTES // program.widest)
    elif (
        problem.joined > 1 or rows * max(length, card.caps.sm_count) > tuning.small_threads_per_sm * card.caps.sm_count
    ):
        repeat = gcd(adjacent, tuning.most_repeat, VECTOR_BYTES // program.widest)
    vectors, words = ceil_div(length, width), _words(program, Kind.FULL, repeat) * width or 1
    room = max(1, 2 * tree.thread_words // max(words, repeat * width))

    lanes = 1 if vectors <= room else max(GATHER, ceil_power_of_two(ceil_div(vectors, room)))
    least_across = min(tuning.least_across, ceil_power_of_two(rows // repeat))
    fits = lanes <= min(MAX_THREADS // least_across, GATHER * WARP) and problem.joined <= 1
    may_span_blocks = not fits and program.stages and width == 1 and _rereads(program)
    if may_span_blocks and (resident := _slices(problem, adjacent, card)):
        return resident
    if not fits or not program.stages:
        lanes = min(lanes, max(GATHER, tuning.chunk_threads // min(WARP, ceil_power_of_two(rows // repeat))))
    depth = min(room, ceil_power_of_two(ceil_div(vectors, lanes)))
    across, chunks = max(least_across, tuning.chunk_threads // lanes), ceil_div(vectors, lanes * depth)
    tiling = RowTiling(False, width, depth, 1, repeat, lanes, across, chunks, bool(program.stages) and not fits)
    return _looped(tiling, problem, rows, words, card) if chunks > 1 else tiling


def _slices(problem: RowProblem, adjacent: int, card: Card) -> RowTiling | None:
    """A block or a cluster holds a slice of neighbouring rows: whole sets of joined rows, and whole sectors.

    None if it outgrows a cluster. The largest clusters wait long for room, so they take only what is one wave.
    """
    program, caps, tuning = problem.program, card.caps, card.tuning.programs
    item, repeat = program.inputs[0].item, gcd(adjacent, tuning.most_repeat, VECTOR_BYTES // program.widest)
    unit = lcm(problem.joined or 1, gcd(adjacent, SECTOR_BYTES // item), repeat * WARP // GATHER)
    across, length = ceil_div(tuning.slice_bytes, unit * item) * unit // repeat, volume(problem.columns)
    words = max(2, _words(program, Kind.FULL, repeat))
    room = max(tuning.slice_words // words, min(tuning.slice_depth, card.tuning.segments.most_words // words))
    lanes = min(floor_power_of_two(tuning.chunk_threads // across), ceil_power_of_two(ceil_div(length, room)))
    lanes = max(GATHER, lanes)
    depth = min(floor_power_of_two(room), ceil_power_of_two(ceil_div(length, lanes)))
    chunks, threads = ceil_div(length, lanes * depth), lanes * across
    needed = depth * words + tuning.spare_registers + tuning.row_registers * repeat
    registers = _registers(needed) if threads <= tuning.chunk_threads else MAX_REGISTERS

    line_bytes = sum(shared_pitch(across * repeat, each.field_words) for each in exchanged(program))
    if threads > MAX_THREADS or (lanes + chunks + 1) * line_bytes >= MOST_SHARED_BYTES:
        return None
    grid = chunks * ceil_div(volume(problem.rows), across * repeat)
    is_one_wave = not problem.joined and caps.waves(grid, threads, registers) <= card.tuning.columns.cluster_room
    fits = chunks <= (caps.max_cluster if is_one_wave else min(caps.max_cluster, tuning.slice_blocks))
    return RowTiling(False, 1, depth, 1, repeat, lanes, across, chunks, registers=registers) if fits else None


def _registers(needed: int) -> int:
    return next((bound for bound in REGISTER_STEPS if needed <= bound), MAX_REGISTERS)


def _looped(tiling: RowTiling, problem: RowProblem, rows: int, words: int, card: Card) -> RowTiling:
    """One wave of blocks, which leaves few partials. Each of a thread's vectors takes so many words."""
    caps, tuning, vectors = card.caps, card.tuning.programs, ceil_div(volume(problem.columns), tiling.width)
    wave = caps.sm_count * caps.blocks_per_sm(tiling.lanes * tiling.across, tuning.looped_registers)
    most_chunks = max(1, tuning.looped_waves * wave // ceil_div(rows, tiling.across * tiling.repeat))
    depth = floor_power_of_two(
        min(tuning.looped_words // words, tuning.looped_elements // (tiling.repeat * tiling.width))
    )
    sets = ceil_div(vectors, tiling.lanes * depth)
    trips = max(ceil_div(sets, most_chunks), min(sets, tuning.joined_trips) if problem.joined else 1)
    return tiling._replace(depth=depth, chunks=ceil_div(sets, trips), trips=trips, registers=tuning.looped_registers)
