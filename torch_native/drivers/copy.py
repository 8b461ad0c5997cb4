"""The copy driver: gives the copies of each cast and access pattern one launch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from torch_native.drivers.packed_entries import TileAxis
from torch_native.drivers.packing import tile_depth
from torch_native.drivers.patterns import Group, Grouping
from torch_native.drivers.tuning import Card, CopyTuning
from torch_native.plans.axes import (
    Axis,
    ceil_div,
    ceil_power_of_two,
    highest_offset,
    in_source,
    in_target,
    merge,
    stride_bits,
    volume,
)
from torch_native.plans.blocks import MAX_PARAMETER_BYTES, schema_of
from torch_native.plans.configs import MAX_REGISTERS, SECTOR_BYTES, VECTOR_BYTES, WARP, CopyConfig, Source
from torch_native.plans.plan import Draft, Launch, Plan, check_grid
from torch_native.plans.problems import Copy, CopyProblem
from torch_native.plans.programs import Cast

_UNIT_AXIS = TileAxis()


@dataclass(slots=True)
class _Vectors:
    """An entry of the table, as `blocks.py` describes it. Its innermost extent counts vectors."""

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
    axes = merge(map(Axis, extents, source.strides, zip(target.strides)), by=in_target)
    copy = Copy(source.operand, None, axes, source.misalignment)
    for launch in _launches(CopyProblem((copy,), target.operand, item, target.misalignment), card):
        draft.add(launch)


def _launches(problem: CopyProblem, card: Card) -> Iterator[Launch]:
    """They may overlap each other, but not what comes before the first."""
    by_cast: dict[Cast | None, list[Copy]] = {}
    for copy in problem.copies:
        by_cast.setdefault(copy.cast, []).append(copy)
    is_later = False
    for group in (group for copies in by_cast.values() for group in Grouping(problem, copies, card).groups()):
        while group.copies:
            config = _config(problem, group.part(slice(card.tuning.copy.capacities[-1])), card)
            yield _launch(problem, config, group.part(slice(config.capacity)), dependent=is_later)
            group, is_later = group.part(slice(config.capacity, None)), True


def _config(problem: CopyProblem, group: Group, card: Card) -> CopyConfig:
    """A kernel for these copies. Its table may hold only the first of them."""
    (pattern, copies, tiles), tuning = group, card.tuning.copy
    if tiles:  # unused axes cost a tile little, so ranks are rounded up to make fewer kernels
        item = problem.source_item(copies[0]) if copies[0].cast else pattern.unit
        threads, depth = 0, tile_depth(pattern.width * item, max(tile.vectors for tile in tiles), tuning)
        rank = ceil_power_of_two(max(4, *(len(tile.axes) for tile in tiles)))
        tile_rank = ceil_power_of_two(max(2, *(len(axes) for tile in tiles for axes in (tile.run, tile.runs))))
        is_heavy = len(tiles) > 1 or (pattern.unaligned and (rank, tile_rank) != (4, 2))
        registers = tuning.heavy_tile_registers if is_heavy else tuning.tile_registers
    else:
        threads, depth = _geometry(problem, group, card)
        rank, tile_rank, registers = max(len(copy.axes) for copy in copies), 0, MAX_REGISTERS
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
    for capacity in tuning.capacities if config.overlapping and len(tiles) != 1 else ():
        if config.capacity >= max(2, len(copies)):
            break
        if schema_of(larger := config._replace(capacity=capacity)).size <= MAX_PARAMETER_BYTES:
            config = larger
    return config


def _reach(copy: Copy) -> int:
    """The largest offset or position. Elements that share memory can be more than their bytes."""
    source, target = highest_offset(copy.axes, in_source), highest_offset(copy.axes, in_target)
    return max(copy.source_offset + source, copy.target_offset + target, volume(copy.axes))


def _geometry(problem: CopyProblem, group: Group, card: Card) -> tuple[int, int]:
    """Threads in a block, and vectors for each."""
    (pattern, copies, _), caps, tuning = group, card.caps, card.tuning.copy
    size, threads = pattern.unit * pattern.width, tuning.threads
    vectors = problem.item * sum([volume(copy.axes) for copy in copies]) // size
    if len(copies) > tuning.capacities[0] and vectors <= tuning.tiny_entry_vectors * len(copies):
        threads = WARP
    has_short_runs = problem.rows > 1 and vectors * size <= SECTOR_BYTES * problem.rows * len(copies)
    # Scattered stores gain nothing from depth, and a constant has no loads to overlap.
    is_halved = ((pattern.interleaved or has_short_runs) and size >= 4) or pattern.source is Source.CONSTANT
    depth = min(tuning.most_depth, tuning.thread_bytes // (2 * size if is_halved else size)) or 1
    if size < VECTOR_BYTES and 2 * vectors <= caps.sm_count * threads:  # idle SMs take a share of the narrow stores
        depth = 1
    # Whole vectors keep one depth at every size, so that a growing tensor keeps its kernel.
    return threads, min(depth, tuning.small_depth) if vectors < 2 * caps.sm_count * caps.max_threads_per_sm else depth


def _goes_by_grid_y(group: Group, tuning: CopyTuning) -> bool:
    """Never a pair: it may be a KV cache and its next token, which keep their kernel as the cache grows."""
    if group.tiles or group.pattern.interleaved or len(group.copies) <= 2:
        return False
    sizes = [volume(copy.axes) for copy in group.copies]
    return max(sizes) * len(sizes) <= tuning.grid_y_padding * sum(sizes)


def _launch(problem: CopyProblem, config: CopyConfig, group: Group, dependent: bool) -> Launch:
    entries: Sequence[Any] = group.tiles or [_entry(problem, config, copy) for copy in group.copies]
    threads, shared_bytes, grid_y, bands, columns = config.threads, 0, 1, 0, 1
    per_block = threads * config.depth or 1
    if config.entry_by_grid_y:
        starts, grid_y = [0] * len(entries), len(entries)
        grid = grid_y * ceil_div(max(entry.positions for entry in entries), per_block)
    elif config.interleaved:
        *starts, columns = accumulate((entry.columns for entry in entries), initial=0)
        bands = ceil_div(problem.rows, config.depth)
        grid = ceil_div(bands * columns, threads)
    else:
        *starts, grid = accumulate((ceil_div(entry.positions, per_block) for entry in entries), initial=0)
    check_grid(grid)
    for entry, start in zip(entries, starts, strict=True):
        entry.start = start
        entry.axes += [_UNIT_AXIS] * (config.rank - len(entry.axes))
    for tile in group.tiles:
        tile.run += [_UNIT_AXIS] * (config.tile_rank - len(tile.run))
        tile.runs += [_UNIT_AXIS] * (config.tile_rank - len(tile.runs))
        threads = max(threads, ceil_div(tile.vectors, config.depth * WARP) * WARP)
        shared_bytes = max(shared_bytes, tile.shared_bytes)

    parameter = schema_of(config).pack(
        starts=starts if config.searches else (),
        sources=() if config.source is Source.CONSTANT else [copy.source or 0 for copy in group.copies],
        constant=problem.constant,
        target=problem.target,
        entries=entries,
        threads=threads,
        bands=bands,
        columns=columns,
    )
    return Launch(config, grid, threads, 1, shared_bytes, dependent, parameter, grid_y)


def _entry(problem: CopyProblem, config: CopyConfig, copy: Copy) -> _Vectors:
    inner, *outer = copy.axes
    elements = config.unit // problem.item
    run, lead, span = inner.extent // elements, 0, 0
    if config.unaligned:  # the units before a run's start, in its first vector
        varies = stride_bits(outer, in_target) % (config.unit * config.width)
        first = (problem.misalignment + copy.target_offset) // config.unit
        lead = config.width - 1 if varies else first % config.width
        span = copy.source_offset + highest_offset(copy.axes, in_source) + problem.source_item(copy)
    axes = [Axis(ceil_div(run + lead, config.width), inner.source * elements, (inner.target * elements,)), *outer]
    positions, offsets = volume(axes), (copy.source_offset, copy.target_offset)
    return _Vectors(axes, positions, *offsets, run, span, positions // problem.rows, copy.source is None)
