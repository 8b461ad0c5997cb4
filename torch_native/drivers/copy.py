"""The copy driver: gives the copies of each cast and access pattern one launch."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate

from torch_native.drivers.patterns import Pattern, by_pattern, source_element_bytes, total_bytes
from torch_native.drivers.tuning import Card, CopyTuning
from torch_native.plans.axes import (
    Axis,
    ceil_div,
    ceil_power_of_two,
    floor_power_of_two,
    in_source,
    in_target,
    last_offset,
    stride_bits,
    volume,
)
from torch_native.plans.blocks import MAX_PARAMETER_BYTES, schema_of
from torch_native.plans.configs import SECTOR_BYTES, VECTOR_BYTES, WARP, CopyConfig, Source, log2
from torch_native.plans.plan import Launch, Plan, check_grid
from torch_native.plans.problems import Copy, CopyProblem
from torch_native.plans.programs import Cast

_UNIT_AXIS = Axis(1, 0, (0,))


@dataclass(slots=True)
class _Entry:
    """An entry of the table, as `blocks.py` describes it. Its innermost extents count vectors or tiles."""

    axes: list[Axis]
    positions: int
    target_offset: int
    run: int
    columns: int
    span: int = 0
    tile_run_log2: int = 0
    start: int = 0


def plan_copy(problem: CopyProblem, card: Card) -> Plan:
    by_cast: dict[Cast | None, list[Copy]] = {}
    for copy in problem.copies:
        by_cast.setdefault(copy.cast, []).append(copy)
    launches: list[Launch] = []
    for copies in by_cast.values():
        for pattern, group in by_pattern(problem, copies, card):
            while group:
                config = _config(problem, pattern, group[: card.tuning.copy.capacities[-1]], card)
                launches.append(_launch(problem, config, group[: config.capacity], dependent=bool(launches)))
                group = group[config.capacity :]
    return Plan(tuple(launches))


def _config(problem: CopyProblem, pattern: Pattern, copies: list[Copy], card: Card) -> CopyConfig:
    """A kernel for these copies. Its table may hold only the first of them."""
    threads, depth = _geometry(problem, pattern, copies, card)
    # Elements that share memory can be more than their bytes.
    reach = max(
        max(
            last_offset(copy.axes, in_source), copy.target_offset + last_offset(copy.axes, in_target), volume(copy.axes)
        )
        for copy in copies
    )
    config = CopyConfig(
        source=pattern.source,
        cast=copies[0].cast,
        unit=pattern.unit,
        width=pattern.width,
        unaligned=pattern.unaligned,
        interleaved=pattern.interleaved,
        entry_by_grid_y=_goes_by_grid_y(pattern, copies, card.tuning.copy),
        threads=threads,
        depth=depth,
        rank=max(len(copy.axes) for copy in copies),
        capacity=1,
        index64=reach >= card.tuning.index32_limit,
    )
    for capacity in card.tuning.copy.capacities if problem.source is Source.STRIDED else ():
        if config.capacity >= max(2, len(copies)):
            break
        if schema_of(larger := config._replace(capacity=capacity)).size <= MAX_PARAMETER_BYTES:
            config = larger
    return config


def _geometry(problem: CopyProblem, pattern: Pattern, copies: list[Copy], card: Card) -> tuple[int, int]:
    """Threads in a block, and vectors for each."""
    caps, tuning, size = card.caps, card.tuning.copy, pattern.unit * pattern.width
    threads, vectors = tuning.threads, total_bytes(problem, copies) // size
    if pattern.source is Source.TRANSPOSED:
        first, second, *_ = max((copy.axes for copy in copies), key=volume)
        plane = ceil_power_of_two(first.extent) * ceil_power_of_two(second.extent)
        half_a_wave = 2 * vectors // caps.fill_blocks(threads) // threads
        wanted = min(tuning.tile_thread_bytes // size, plane // threads, half_a_wave)
        return threads, min(tuning.most_depth, max(2, floor_power_of_two(wanted)))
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


def _goes_by_grid_y(pattern: Pattern, copies: list[Copy], tuning: CopyTuning) -> bool:
    """Never a pair: it may be a KV cache and its next token, which keep their kernel as the cache grows."""
    if pattern.source is not Source.STRIDED or pattern.interleaved or len(copies) <= 2:
        return False
    sizes = [volume(copy.axes) for copy in copies]
    return max(sizes) * len(sizes) <= tuning.grid_y_padding * sum(sizes)


def _launch(problem: CopyProblem, config: CopyConfig, copies: list[Copy], dependent: bool) -> Launch:
    is_transposed, per_block = config.source is Source.TRANSPOSED, config.threads * config.depth
    entries = [_tiled_entry(config, copy) if is_transposed else _entry(problem, config, copy) for copy in copies]
    shared_bytes, grid_y, bands, columns = 0, 1, 0, 1
    if config.entry_by_grid_y:
        starts, grid_y = [0] * len(entries), len(entries)
        grid = grid_y * ceil_div(max(entry.positions for entry in entries), per_block)
    elif is_transposed:
        *starts, grid = accumulate((entry.positions for entry in entries), initial=0)
        shared_bytes = (per_block + config.threads) * max(4, config.unit)
    elif config.interleaved:
        *starts, columns = accumulate((entry.columns for entry in entries), initial=0)
        bands = ceil_div(problem.rows, config.depth)
        grid = ceil_div(bands * columns, config.threads)
    else:
        *starts, grid = accumulate((ceil_div(entry.positions, per_block) for entry in entries), initial=0)
    check_grid(grid)
    for entry, start in zip(entries, starts, strict=True):
        entry.start = start
        entry.axes += [_UNIT_AXIS] * (config.rank - len(entry.axes))

    operands, is_constant = [operand for copy in copies for operand in copy.operands], config.source is Source.CONSTANT
    parameter = schema_of(config).pack(
        starts=starts if config.searches else (),
        sources=() if is_constant else operands,
        constant=operands if is_constant else (),
        target=problem.target,
        entries=entries,
        bands=bands,
        columns=columns,
    )
    return Launch(config, grid, config.threads, 1, shared_bytes, dependent, parameter, grid_y)


def _entry(problem: CopyProblem, config: CopyConfig, copy: Copy) -> _Entry:
    inner, *outer = copy.axes
    elements = config.unit // problem.item
    run, lead = inner.extent // elements, 0
    if config.unaligned:  # the units before a run's start, in its first vector
        varies = stride_bits(outer, in_target) % (config.unit * config.width)
        first = (problem.misalignment + copy.target_offset) // config.unit
        lead = config.width - 1 if varies else first % config.width
    axes = [Axis(ceil_div(run + lead, config.width), inner.source * elements, (inner.target * elements,)), *outer]
    positions, span = volume(axes), last_offset(copy.axes, in_source) + source_element_bytes(problem, copy)
    return _Entry(axes, positions, copy.target_offset, run, positions // problem.rows, span=span)


def _tiled_entry(config: CopyConfig, copy: Copy) -> _Entry:
    first, second, *outer = copy.axes
    tile = config.threads * config.depth
    # Longer in the target, if both axes are long. A side is at most the block, so that a thread keeps to one line.
    wanted = max(1 << (log2(tile) - 1) // 2, tile // ceil_power_of_two(first.extent))
    columns = min(max(min(ceil_power_of_two(second.extent), wanted), config.depth), config.threads)
    run = tile // columns
    axes = [
        first._replace(extent=ceil_div(first.extent, run)),
        second._replace(extent=ceil_div(second.extent, columns)),
    ]
    axes += outer
    return _Entry(axes, volume(axes), copy.target_offset, first.extent, second.extent, tile_run_log2=log2(run))
