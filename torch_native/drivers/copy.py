"""The copy driver: gives the copies of each cast and access pattern one launch."""

from __future__ import annotations

from itertools import accumulate

from torch_native.drivers.axes import (
    NARROW_LIMIT,
    Axis,
    axis_fields,
    ceil_div,
    ceil_power_of_two,
    divisor,
    floor_power_of_two,
    last_offset,
    stride_bits,
    volume,
)
from torch_native.drivers.patterns import (
    SOURCE,
    TARGET,
    Copy,
    CopyProblem,
    Pattern,
    by_pattern,
    source_element_bytes,
    total_bytes,
)
from torch_native.hw_caps import HWCaps
from torch_native.kernels.configs import SECTOR_BYTES, VECTOR_BYTES, WARP, CopyConfig, CopyEntry, Source, Weave, log2
from torch_native.kernels.programs import Cast
from torch_native.plan import Launch, Plan

THREADS = 256  # in a block: more shares the search for an entry wider, fewer spreads a small copy over more SMs
THREAD_BYTES = 32  # what a thread moves: more keeps more in flight, less starts small copies sooner
MAX_DEPTH = 16  # loads in flight in one thread, which bounds its registers
CAPACITIES = (4, 32, 128, 256, 512)  # entries in a table: each size is a kernel, and a larger table launches slower
LAYER_PADDING = 1.25  # a layer for each copy, as large as the largest, saves a search but launches idle blocks
MAX_PARAMETER_BYTES = 32764


def plan_copy(problem: CopyProblem, caps: HWCaps) -> Plan:
    by_cast: dict[Cast | None, list[Copy]] = {}
    for copy in problem.copies:
        by_cast.setdefault(copy.cast, []).append(copy)
    launches: list[Launch] = []
    for copies in by_cast.values():
        for pattern, group in by_pattern(problem, copies, caps):
            while group:
                launch, group = _launch(problem, pattern, group, caps, dependent=bool(launches))
                launches.append(launch)
    return Plan(tuple(launches))


def _entry(problem: CopyProblem, pattern: Pattern, copy: Copy, depth: int) -> tuple[CopyEntry, list[Axis]]:
    """The entry of a copy and its axes, whose innermost extents count vectors or tiles."""
    (run, source_stride, target_stride), *outer = copy.axes
    if pattern.source is Source.TRANSPOSED:
        (columns, *strides), *outer = outer
        tile = THREADS * depth
        # Longer in the target, if both axes are long. A side is at most the block, so that a thread keeps to one line.
        across = min(ceil_power_of_two(columns), max(1 << (log2(tile) - 1) // 2, tile // ceil_power_of_two(run)))
        across = min(max(across, depth), THREADS)
        along = tile // across
        axes = [(ceil_div(run, along), source_stride, target_stride), (ceil_div(columns, across), *strides), *outer]
        return CopyEntry(0, volume(axes), copy.target_offset, run, columns, log2(along)), axes

    elements = pattern.unit // problem.item
    run //= elements
    ends = 0
    if pattern.shifted:  # the units before a run's start, in its first vector
        varies = stride_bits(outer, TARGET) % (pattern.unit * pattern.width)
        ends = (
            pattern.width - 1 if varies else (problem.misalignment + copy.target_offset) // pattern.unit % pattern.width
        )
    axes = [(ceil_div(run + ends, pattern.width), source_stride * elements, target_stride * elements), *outer]
    span = last_offset(copy.axes, SOURCE) + source_element_bytes(problem, copy)
    return CopyEntry(0, volume(axes), copy.target_offset, run, volume(axes) // problem.rows, span), axes


def _geometry(problem: CopyProblem, pattern: Pattern, copies: list[Copy], caps: HWCaps) -> tuple[int, int]:
    """Threads in a block, and vectors for each."""
    size = pattern.unit * pattern.width
    vectors = total_bytes(problem, copies) // size
    if pattern.source is Source.TRANSPOSED:
        largest = max(copies, key=lambda copy: volume(copy.axes))
        plane = ceil_power_of_two(largest.axes[0][0]) * ceil_power_of_two(largest.axes[1][0])
        wanted = min(4 * THREAD_BYTES // size, plane // THREADS, 2 * vectors // caps.fill_blocks(THREADS) // THREADS)
        return THREADS, min(MAX_DEPTH, max(2, floor_power_of_two(wanted)))
    threads = THREADS
    if len(copies) > CAPACITIES[0] and vectors <= WARP * len(copies):
        threads = WARP
    elif len(copies) > CAPACITIES[2]:
        threads = 2 * THREADS
    scattered = pattern.woven or (problem.rows > 1 and vectors * size <= SECTOR_BYTES * problem.rows * len(copies))
    is_halved = (scattered and size >= 4) or pattern.source is Source.CONSTANT  # a constant has no loads to overlap
    depth = min(MAX_DEPTH, THREAD_BYTES // (2 * size if is_halved else size)) or 1
    if size < VECTOR_BYTES and 2 * vectors <= caps.sm_count * threads:  # idle SMs take a share of the narrow stores
        depth = 1
    # Whole vectors keep one depth at every size, so that a growing tensor keeps its kernel.
    return threads, min(depth, 4) if vectors < 2 * caps.sm_count * caps.max_threads_per_sm else depth


def _is_layered(pattern: Pattern, copies: list[Copy]) -> bool:
    """Never a pair: it may be a cache and its next token, which keep their kernel as the cache grows."""
    if pattern.source is not Source.STRIDED or pattern.woven or len(copies) <= 2:
        return False
    sizes = [volume(copy.axes) for copy in copies]
    return max(sizes) * len(sizes) <= LAYER_PADDING * sum(sizes)


def _launch(
    problem: CopyProblem, pattern: Pattern, copies: list[Copy], caps: HWCaps, dependent: bool
) -> tuple[Launch, list[Copy]]:
    """A launch for as many of the copies as one table holds, and the rest."""
    threads, depth = _geometry(problem, pattern, copies[: CAPACITIES[-1]], caps)
    copies, rest = copies[: CAPACITIES[-1]], copies[CAPACITIES[-1] :]
    reach = max(max(last_offset(c.axes, SOURCE), c.target_offset + last_offset(c.axes, TARGET)) for c in copies)
    rank, wide = max(len(copy.axes) for copy in copies), reach >= NARROW_LIMIT
    config = CopyConfig(
        pattern.source,
        copies[0].cast,
        pattern.unit,
        pattern.width,
        pattern.shifted,
        pattern.woven,
        _is_layered(pattern, copies),
        threads,
        depth,
        rank,
        1,
        wide,
    )
    for capacity in CAPACITIES if problem.source is Source.STRIDED else ():
        larger = config._replace(capacity=capacity)
        if config.capacity < max(2, len(copies)) and larger.parameter_bytes <= MAX_PARAMETER_BYTES:
            config = larger
    copies, rest = copies[: config.capacity], copies[config.capacity :] + rest
    unused = config.capacity - len(copies)

    entries = [_entry(problem, pattern, copy, depth) for copy in copies]
    shared_bytes, layers, weave = 0, 1, Weave(0, *divisor(1, wide))
    if config.layered:
        starts, layers = [0] * len(entries), len(entries)
        grid = layers * ceil_div(max(entry.positions for entry, _ in entries), threads * depth)
    elif pattern.source is Source.TRANSPOSED:
        *starts, grid = accumulate((entry.positions for entry, _ in entries), initial=0)
        shared_bytes = (threads * depth + threads) * max(4, pattern.unit)
    elif pattern.woven:
        *starts, columns = accumulate((entry.columns for entry, _ in entries), initial=0)
        weave = Weave(ceil_div(problem.rows, depth), *divisor(columns, wide))
        grid = ceil_div(weave.bands * columns, threads)
    else:
        *starts, grid = accumulate((ceil_div(entry.positions, threads * depth) for entry, _ in entries), initial=0)

    fields = [*starts, *[2 ** (63 if wide else 31) - 1] * unused][: config.leading_fields]
    for start, (entry, axes) in zip(starts, entries, strict=True):
        own = (*axis_fields(axes + [(1, 0, 0)] * (rank - len(axes)), wide), start, *entry[1:], 0)
        fields += own[: config.entry_fields]
    fields += [*[0] * (unused * config.entry_fields), *weave]
    operands = (*(operand for copy in copies for operand in copy.operands), *[problem.target] * (unused + 1))
    return Launch(config, grid, threads, 1, shared_bytes, dependent, operands, tuple(fields), layers), rest
