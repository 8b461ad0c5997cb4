"""The segment driver: the bounds, then a launch for the tails of each level, and one for all heads."""

from __future__ import annotations

from collections.abc import Sequence

from torch_native.ir.axes import SOURCE, Axis, last_offset, packed_strides, volume
from torch_native.ir.configs.segments import BASE, BOUNDS, ORDER, OUTPUTS, SegmentConfig
from torch_native.ir.configs.sort import PAIR_BYTES
from torch_native.ir.integers import ceil_div, search_rounds
from torch_native.ir.limits import MAX_REGISTERS
from torch_native.ir.plan import Draft, Launch, Plan, check_grid
from torch_native.ir.problems import GROUPING, Grouping, SegmentProblem
from torch_native.planning.segments.bounds import Bounds, add_bounds
from torch_native.planning.segments.tiling import short_step, tile_heads, tile_tails
from torch_native.planning.tuning import Card


def plan_segments(problem: SegmentProblem, card: Card) -> Plan:
    tensors = len(problem.items)
    parameters = range(tensors, tensors + problem.program.parameters)
    draft = Draft(parameters.stop)
    bounds = add_bounds(draft, problem, card)
    heads = tile_heads(problem, card)

    slots = []  # of each level after the first
    above = problem.along.extent - 1
    while (above := above // heads.tiling.chunk) > 0:
        slots.append(above)
    slot_step = volume(problem.kept) * problem.program.partial_bytes
    partials = draft.add_scratch(sum(slots) * slot_step) if slots else SOURCE

    segments = Axis(problem.segments.extent, (0, 0, 0, 0, *_after_grouping(problem, problem.segments.strides)))
    segment_axis = sum(axis.strides[-1] < problem.segments.strides[-1] for axis in problem.kept)
    addresses = [SOURCE, bounds.operand, bounds.order, partials, *_after_grouping(problem, range(tensors))]
    reach = max(_reach(problem, bounds, segments), sum(slots) * slot_step)
    of_heads = SegmentConfig(
        program=problem.program,
        tiling=heads.tiling,
        long_tiling=heads.long_tiling,
        takes_tails=False,
        reads_partials=bool(slots),
        bound_bytes=bounds.item,
        has_offsets=problem.grouping is Grouping.OFFSETS,
        is_sorted=problem.grouping is Grouping.INDEX,
        short_step=short_step(problem, card),
        base_bytes=problem.items[GROUPING + 1] if problem.has_base else 0,
        in_place=problem.in_place,
        segment_axis=segment_axis,
        rank=len(problem.kept) + 1,
        index64=False,
        registers=MAX_REGISTERS,
    )
    of_tails = of_heads._replace(long_tiling=None, takes_tails=True, base_bytes=0, in_place=False)

    def add_launch(config: SegmentConfig, counted: Axis, level: int) -> None:
        tiling = config.tiling
        kept = _kept_axes(problem, bounds, tiling.width)
        axes = [*kept[:segment_axis], counted, *kept[segment_axis:]]
        largest = max(reach, volume(axes) * tiling.lanes, segments.extent << tiling.search_bits)
        config = config._replace(index64=largest >= card.tuning.index32_limit)
        threads = card.tuning.segments.threads
        blocks = ceil_div(volume(axes) * tiling.lanes, threads)
        check_grid(blocks)
        integers = config.schema.flatten(
            addresses=addresses,
            parameters=parameters,
            axes=axes,
            positions=volume(axes),
            threads=threads,
            segments=segments.extent,
            length=problem.along.extent,
            bound_step=bounds.step,
            step=problem.along.source,
            slot_step=slot_step,
            level=level,
            search_rounds=search_rounds(segments.extent, tiling.search_bits) if config.takes_tails else 0,
            longest=heads.longest,
        )
        draft.add(Launch(config, blocks, threads, 1, 0, True, integers))

    for level, count in enumerate(slots):
        config = of_tails._replace(tiling=tile_tails(problem, level, card), reads_partials=level > 0)
        add_launch(config, Axis(count, (0,) * len(addresses)), level)
    add_launch(of_heads, segments, len(slots))
    return draft.plan(batch_invariant=True)


def _after_grouping(problem: SegmentProblem, values: Sequence[int]) -> list[int]:
    """From a value for each tensor to those of the base, which is 0 if there is none, and of the outputs."""
    return [*([] if problem.has_base else [0]), *values[GROUPING + 1 :]]


def _kept_axes(problem: SegmentProblem, bounds: Bounds, width: int) -> list[Axis]:
    """With the strides of the kernel's operands. The first counts vectors."""
    of_partials = packed_strides(problem.kept, problem.program.partial_bytes)
    axes = []
    for axis, *between in zip(problem.kept, bounds.strides, bounds.order_strides, of_partials, strict=False):
        strides = axis.source, *between, *_after_grouping(problem, axis.strides)
        axes.append(Axis(axis.extent // width, tuple([stride * width for stride in strides])))
        width = 1
    return axes


def _reach(problem: SegmentProblem, bounds: Bounds, segments: Axis) -> int:
    """The largest offset in a tensor or in the bounds."""
    axes = [*_kept_axes(problem, bounds, 1), segments]
    length = problem.along.extent
    return max(
        last_offset(axes, SOURCE) + length * problem.along.source,
        last_offset(axes, BOUNDS) + segments.extent * bounds.step,
        last_offset(axes, ORDER) + length * (PAIR_BYTES if problem.grouping is Grouping.INDEX else 1),
        *[last_offset(axes, operand) for operand in range(BASE, OUTPUTS + len(problem.program.output_bytes))],
    )
