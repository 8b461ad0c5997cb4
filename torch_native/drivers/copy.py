"""The copy driver: sorts strided copies by access pattern, and gives each pattern one launch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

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
from torch_native.hw_caps import HWCaps
from torch_native.kernels.configs import SECTOR_BYTES, VECTOR_BYTES, WARP, CopyConfig, CopyEntry, Source, Weave, log2
from torch_native.kernels.programs import Cast
from torch_native.plan import Launch, Plan

SOURCE, TARGET = 1, 2  # the items of an axis

THREADS = 256  # in a block: more shares the search for an entry wider, fewer spreads a small copy over more SMs
THREAD_BYTES = 32  # what a thread moves: more keeps more in flight, less starts small copies sooner
MAX_DEPTH = 16  # loads in flight in one thread, which bounds its registers
SMALL_BYTES = 2 << 20  # up to here one launch that moves single elements is sooner than any cleverer ones
SHIFTED_RUN_BYTES = 128  # in shorter unaligned runs, the two ends cost more than vectors save
WOVEN_RUN_BYTES = 1024  # shorter runs that share sectors are woven, if L2 could not hold them until they are whole
TRANSPOSED_EXTENT = 8  # a tile would be mostly empty along a shorter axis
CAPACITIES = (4, 32, 128, 256, 512)  # entries in a table: each size is a kernel, and a larger table launches slower
MAX_PARAMETER_BYTES = 32764


class Copy(NamedTuple):
    """One strided copy."""

    operands: tuple[int, ...]  # which of the call's operands hold its source
    cast: Cast | None
    axes: tuple[Axis, ...]  # extent, source stride, target stride; not empty, and ordered by the target
    misalignment: int  # of the source's address, from 16 bytes
    target_offset: int


class CopyProblem(NamedTuple):
    copies: tuple[Copy, ...]
    target: int  # its position in the call's operands
    item: int  # bytes in an element of the target
    misalignment: int
    source: Source = Source.STRIDED
    rows: int = 1  # how many times the copies take turns in the target's memory


class _Pattern(NamedTuple):
    source: Source
    unit: int
    width: int = 1
    shifted: bool = False
    woven: bool = False


def plan_copy(problem: CopyProblem, caps: HWCaps) -> Plan:
    by_cast: dict[Cast | None, list[Copy]] = {}
    for copy in problem.copies:
        by_cast.setdefault(copy.cast, []).append(copy)
    launches: list[Launch] = []
    for copies in by_cast.values():
        for pattern, group in _patterns(problem, copies, caps):
            while group:
                launch, group = _launch(problem, pattern, group, caps, dependent=bool(launches))
                launches.append(launch)
    return Plan(tuple(launches))


def _source_item(problem: CopyProblem, copy: Copy) -> int:
    return copy.cast.source_bytes if copy.cast else problem.item


def _bytes(problem: CopyProblem, copies: Sequence[Copy]) -> int:
    return problem.item * sum(volume(copy.axes) for copy in copies)


def _has_runs(problem: CopyProblem, copy: Copy) -> bool:
    """Whether the innermost axis is contiguous in the target, and in a source that has axes."""
    _, source_stride, target_stride = copy.axes[0]
    dense_source = problem.source is not Source.STRIDED or source_stride == _source_item(problem, copy)
    return dense_source and target_stride == problem.item


def _aligned_elements(problem: CopyProblem, copy: Copy) -> int:
    """The most elements that can be moved as one aligned access, wherever they are in the copy."""
    if not _has_runs(problem, copy):
        return 1
    (run, _, _), *outer = copy.axes
    target = problem.misalignment + copy.target_offset | stride_bits(outer, TARGET) | VECTOR_BYTES
    source = copy.misalignment | stride_bits(outer, SOURCE) | VECTOR_BYTES if problem.source is Source.STRIDED else 0
    bits = run | target // problem.item | source // _source_item(problem, copy)
    return bits & -bits


def _patterns(problem: CopyProblem, copies: list[Copy], caps: HWCaps) -> Iterator[tuple[_Pattern, list[Copy]]]:
    """Groups copies that have one cast. One is slowed for another's sake only where that saves time overall."""
    item, source_item, cast = problem.item, _source_item(problem, copies[0]), copies[0].cast
    full = VECTOR_BYTES // max(item, source_item if problem.source is Source.STRIDED else 1)

    def aligned(group: list[Copy], woven: bool = False) -> tuple[_Pattern, list[Copy]]:
        elements = min(_aligned_elements(problem, copy) for copy in group)
        unit, width = (item, elements) if cast or problem.source is Source.SCALAR else (item * elements, 1)
        return _Pattern(problem.source, unit, width, woven=woven), group

    if _bytes(problem, copies) <= SMALL_BYTES:
        yield aligned(copies)
        return

    transposed, vectors, elements = [], [], []
    for copy in copies:
        can_shift = full * source_item >= 4 and (copy.axes[0][0] * item >= SHIFTED_RUN_BYTES or len(copy.axes) == 1)
        if _has_runs(problem, copy) and (can_shift or _aligned_elements(problem, copy) >= full):
            vectors.append(copy)
        elif (turned := _source_axis_second(copy)) is None:
            elements.append(copy)
        elif turned.axes[1][0] >= TRANSPOSED_EXTENT:
            transposed.append(turned)
        else:  # reading in the source's order writes a few streams, where the target's order would read it many times
            elements.append(turned._replace(axes=(turned.axes[1], turned.axes[0], *turned.axes[2:])))

    if transposed:
        yield _Pattern(Source.TRANSPOSED, item), transposed
    plain = sorted(vectors + elements, key=lambda copy: copy.target_offset)
    if len(plain) > 1 and problem.rows > 1 and _is_woven(problem, *aligned(plain), caps):
        yield aligned(plain, woven=True)
        return
    if elements and _bytes(problem, vectors) <= SMALL_BYTES // 8:
        vectors, elements = [], plain
    if vectors:
        shifted = any(_aligned_elements(problem, copy) < full for copy in vectors)
        yield (_Pattern(problem.source, item, full, shifted=True), vectors) if shifted else aligned(vectors)
    if elements:
        yield aligned(elements)


def _is_woven(problem: CopyProblem, pattern: _Pattern, copies: list[Copy], caps: HWCaps) -> bool:
    """Whether one thread after another should write the target in order, whichever copy each piece belongs to."""
    sizes = [problem.item * volume(copy.axes) for copy in copies]
    if any(size % (problem.rows * pattern.unit * pattern.width) for size in sizes):
        return False
    run = sum(sizes) // (len(sizes) * problem.rows)
    shares_sectors = any(size % (problem.rows * SECTOR_BYTES) for size in sizes)
    return run < SECTOR_BYTES or (shares_sectors and run < WOVEN_RUN_BYTES and 3 * sum(sizes) > caps.l2_bytes)


def _source_axis_second(copy: Copy) -> Copy | None:
    """The copy with the source's innermost axis second, if that is not the target's and it pays to read along it."""
    first, *others = copy.axes
    nearest = min((axis for axis in others if axis[SOURCE]), key=lambda axis: axis[SOURCE], default=first)
    if nearest[SOURCE] >= first[SOURCE] or first[0] < TRANSPOSED_EXTENT:
        return None
    if nearest[0] >= TRANSPOSED_EXTENT and first[0] * nearest[0] < THREADS // 2:  # a tile would be mostly empty
        return None
    others.remove(nearest)
    return copy._replace(axes=(first, nearest, *others))


def _entry(problem: CopyProblem, pattern: _Pattern, copy: Copy, depth: int) -> tuple[CopyEntry, list[Axis]]:
    """The entry of a copy and its axes, whose innermost extents count vectors or tiles."""
    (run, source_stride, target_stride), *outer = copy.axes
    if pattern.source is Source.TRANSPOSED:
        (columns, *strides), *outer = outer
        tile = THREADS * depth
        # Square if both axes are long. A side is at most the block, so that a thread keeps to one line.
        across = min(ceil_power_of_two(columns), max(1 << log2(tile) // 2, tile // ceil_power_of_two(run)))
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
    span = last_offset(copy.axes, SOURCE) + _source_item(problem, copy)
    return CopyEntry(0, volume(axes), copy.target_offset, run, volume(axes) // problem.rows, span), axes


def _geometry(problem: CopyProblem, pattern: _Pattern, copies: list[Copy], caps: HWCaps) -> tuple[int, int]:
    """Threads in a block, and vectors for each."""
    size = pattern.unit * pattern.width
    vectors = _bytes(problem, copies) // size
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
    depth = min(MAX_DEPTH, THREAD_BYTES // (2 * size if scattered and size >= 4 else size)) or 1
    # Whole vectors keep one depth at every size, so that a growing tensor keeps its kernel.
    return threads, min(depth, 4) if vectors < 2 * caps.sm_count * caps.max_threads_per_sm else depth


def _launch(
    problem: CopyProblem, pattern: _Pattern, copies: list[Copy], caps: HWCaps, dependent: bool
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
    shared_bytes, weave = 0, Weave(0, *divisor(1, wide))
    if pattern.source is Source.TRANSPOSED:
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
    return Launch(config, grid, threads, 1, shared_bytes, dependent, operands, tuple(fields)), rest
