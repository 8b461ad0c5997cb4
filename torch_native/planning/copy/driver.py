"""The copy driver: gives the copies of each cast and access pattern one launch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from torch_native.ir.axes import SOURCE, TARGET, Axis, axes_of, highest_offset, merge, stride_bits, volume
from torch_native.ir.configs.copy import CopyConfig, Source
from torch_native.ir.integers import ceil_div, ceil_power_of_two
from torch_native.ir.limits import MAX_PARAMETER_BYTES, MAX_REGISTERS, SECTOR_BYTES, VECTOR_BYTES, WARP
from torch_native.ir.plan import Draft, Launch, Plan, check_grid
from torch_native.ir.problems import Copy, CopyProblem
from torch_native.ir.programs import Cast
from torch_native.planning.copy.packed_entries import Tile, TileAxis
from torch_native.planning.copy.packing import tile_depth
from torch_native.planning.copy.patterns import Group, Grouping
from torch_native.planning.tuning import Card
from torch_native.planning.tuning.copy import CopyTuning

_UNIT_AXIS = Axis(1, (0, 0))
_UNIT_TILE_AXIS = TileAxis()


@dataclass(slots=True)
class _Vectors:
    """An entry of the table, as `ir/configs/copy.py` describes it. Its innermost extent counts vectors."""

    axes: list[Axis]
    positions: int
    source_offset: int
    target_offset: int
    run: int
    span: int
    columns: int
    is_constant: bool
    start: int = 0


class Located(NamedTuple):
    """An operand, with a stride for each of some axes."""

    operand: int
    strides: Sequence[int]
    misalignment: int = 0


def plan_copy(problem: CopyProblem, card: Card) -> Plan:
    return Plan(tuple(_launches(problem, card)))


def add_copy(draft: Draft, card: Card, source: Located, target: Located, extents: Sequence[int], item: int) -> None:
    """Adds the launches that copy between two layouts of one tensor. The first waits for all before it."""
    axes = merge(axes_of(extents, source.strides, target.strides), by=TARGET)
    copy = Copy(source.operand, None, axes, source.misalignment)
    for launch in _launches(CopyProblem((copy,), target.operand, item, target.misalignment), card):
        draft.add(launch)


def _launches(problem: CopyProblem, card: Card) -> Iterator[Launch]:
    """They may overlap each other, but not what comes before the first."""
    by_cast: dict[Cast | None, list[Copy]] = {}
    for copy in problem.copies:
        by_cast.setdefault(copy.cast, []).append(copy)
    is_later = False
    for copies in by_cast.values():
        for group in Grouping(problem, copies, card).groups():
            while group.copies:
                config = _config(problem, group.part(slice(card.tuning.copy.capacities[-1])), card)
                yield _launch(problem, config, group.part(slice(config.capacity)), dependent=is_later)
                group = group.part(slice(config.capacity, None))
                is_later = True


def _config(problem: CopyProblem, group: Group, card: Card) -> CopyConfig:
    """A kernel for these copies. Its table may hold only the first of them."""
    pattern, copies, tiles = group
    tuning = card.tuning.copy
    if tiles:
        item = problem.source_item(copies[0]) if copies[0].cast else pattern.unit
        threads = 0
        depth = tile_depth(pattern.width * item, max(tile.vectors for tile in tiles), tuning)
        rank = ceil_power_of_two(max(tuning.least_rank, *(len(tile.axes) for tile in tiles)))
        side_ranks = [len(axes) for tile in tiles for axes in (tile.run, tile.runs)]
        tile_rank = ceil_power_of_two(max(tuning.least_tile_rank, *side_ranks))
        has_many_axes = rank > tuning.least_rank or tile_rank > tuning.least_tile_rank
        is_heavy = len(tiles) > 1 or (pattern.unaligned and has_many_axes)
        registers = tuning.heavy_tile_registers if is_heavy else tuning.tile_registers
    else:
        threads, depth = _geometry(problem, group, card)
        rank = max(len(copy.axes) for copy in copies)
        tile_rank = 0
        registers = MAX_REGISTERS
    config = CopyConfig(
        **pattern._asdict(),
        cast=copies[0].cast,
        has_constants=pattern.source is not Source.CONSTANT and any(copy.source is None for copy in copies),
        entry_by_grid_y=_goes_by_grid_y(group, tuning),
        threads=threads,
        depth=depth,
        rank=rank,
        tile_rank=tile_rank,
        capacity=1,
        overlapping=len(problem.copies) > 1,
        index64=max(map(_reach, copies)) >= card.tuning.index32_limit,
        registers=registers,
    )
    return _with_table(config, len(copies), tuning) if config.overlapping and len(tiles) != 1 else config


def _with_table(config: CopyConfig, entries: int, tuning: CopyTuning) -> CopyConfig:
    """The smallest table that holds the entries, or else the largest that a parameter block has room for."""
    for capacity in tuning.capacities:
        if config.capacity >= max(2, entries):
            break
        larger = config._replace(capacity=capacity)
        if larger.schema.size <= MAX_PARAMETER_BYTES:
            config = larger
    return config


def _reach(copy: Copy) -> int:
    """The largest offset or position. Elements that share memory can be more than their bytes."""
    source = highest_offset(copy.axes, SOURCE)
    target = highest_offset(copy.axes, TARGET)
    return max(copy.source_offset + source, copy.target_offset + target, volume(copy.axes))


def _geometry(problem: CopyProblem, group: Group, card: Card) -> tuple[int, int]:
    """Threads in a block, and vectors for each."""
    pattern, copies, _ = group
    caps = card.caps
    tuning = card.tuning.copy
    size = pattern.unit * pattern.width
    threads = tuning.threads
    vectors = problem.item * sum([volume(copy.axes) for copy in copies]) // size
    if len(copies) > tuning.capacities[0] and vectors <= tuning.tiny_entry_vectors * len(copies):
        threads = WARP
    has_short_runs = problem.rows > 1 and vectors * size <= SECTOR_BYTES * problem.rows * len(copies)
    # Scattered stores gain nothing from depth, and a constant has no loads to overlap.
    is_halved = ((pattern.interleaved or has_short_runs) and size >= 4) or pattern.source is Source.CONSTANT
    narrowing = max(1, problem.source_item(copies[0]) // problem.item)  # a cast may load more than it stores
    depth = min(tuning.most_depth, tuning.thread_bytes // (size * max(narrowing, 2 if is_halved else 1))) or 1
    if size < VECTOR_BYTES and vectors <= tuning.idle_share * caps.sm_count * threads:
        depth = 1
    # Whole vectors keep one depth at every size, so that a growing tensor keeps its kernel.
    if vectors < tuning.small_vectors_per_thread * caps.sm_count * caps.max_threads_per_sm:
        depth = min(depth, tuning.small_depth)
    return threads, depth


def _goes_by_grid_y(group: Group, tuning: CopyTuning) -> bool:
    """Never a pair: it may be a KV cache and its next token, which keep their kernel as the cache grows."""
    if group.tiles or group.pattern.interleaved or len(group.copies) <= 2:
        return False
    sizes = [volume(copy.axes) for copy in group.copies]
    return max(sizes) * len(sizes) <= tuning.grid_y_padding * sum(sizes)


def _launch(problem: CopyProblem, config: CopyConfig, group: Group, dependent: bool) -> Launch:
    vectors = [] if group.tiles else [_entry(problem, config, copy) for copy in group.copies]
    entries: Sequence[Tile | _Vectors] = group.tiles or vectors
    threads = config.threads
    shared_bytes = 0
    grid_y = 1
    bands = 0
    columns = 1
    per_block = threads * config.depth or 1
    if config.entry_by_grid_y:
        starts = [0] * len(entries)
        grid_y = len(entries)
        grid = grid_y * ceil_div(max(entry.positions for entry in entries), per_block)
    elif config.interleaved:
        *starts, columns = accumulate((entry.columns for entry in vectors), initial=0)
        bands = ceil_div(problem.rows, config.depth)
        grid = ceil_div(bands * columns, threads)
    else:
        *starts, grid = accumulate((ceil_div(entry.positions, per_block) for entry in entries), initial=0)
    check_grid(grid)
    for entry, start in zip(entries, starts, strict=True):
        entry.start = start
    for tile in group.tiles:
        tile.axes += [_UNIT_TILE_AXIS] * (config.rank - len(tile.axes))
        tile.run += [_UNIT_TILE_AXIS] * (config.tile_rank - len(tile.run))
        tile.runs += [_UNIT_TILE_AXIS] * (config.tile_rank - len(tile.runs))
        threads = max(threads, ceil_div(tile.vectors, config.depth * WARP) * WARP)
        shared_bytes = max(shared_bytes, tile.shared_bytes)

    integers = config.schema.flatten(
        starts=starts if config.searches else (),
        sources=() if config.source is Source.CONSTANT else [copy.source or 0 for copy in group.copies],
        constant=problem.constant,
        target=problem.target,
        entries=entries,
        threads=threads,
        bands=bands,
        columns=columns,
    )
    return Launch(config, grid, threads, 1, shared_bytes, dependent, integers, grid_y)


def _entry(problem: CopyProblem, config: CopyConfig, copy: Copy) -> _Vectors:
    inner, *outer = copy.axes
    elements = config.unit // problem.item
    run = inner.extent // elements
    lead = 0
    span = 0
    if config.unaligned:  # the units before a run's start, in its first vector
        varies = stride_bits(outer, TARGET) % (config.unit * config.width)
        first = (problem.misalignment + copy.target_offset) // config.unit
        lead = config.width - 1 if varies else first % config.width
        span = copy.source_offset + highest_offset(copy.axes, SOURCE) + problem.source_item(copy)
    axes = [Axis(ceil_div(run + lead, config.width), (inner.source * elements, inner.target * elements)), *outer]
    axes += [_UNIT_AXIS] * (config.rank - len(axes))
    positions = volume(axes)
    columns = positions // problem.rows
    return _Vectors(axes, positions, copy.source_offset, copy.target_offset, run, span, columns, copy.source is None)
