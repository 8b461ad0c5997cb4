"""The segment driver: the bounds, then a launch for the tails of each level, and one for all heads."""

from __future__ import annotations

from collections.abc import Sequence

from torch_native.ir.axes import SOURCE, Axis, last_offset, packed_strides, volume
from torch_native.ir.configs.segments import BASE, BOUNDS, ORDER, OUTPUTS, SegmentConfig, SegmentTiling
from torch_native.ir.configs.sort import PAIR_BYTES
from torch_native.ir.integers import ceil_div, search_rounds
from torch_native.ir.limits import MAX_REGISTERS
from torch_native.ir.plan import Draft, Launch, Plan, check_grid
from torch_native.ir.problems import GROUPING, Grouping, SegmentProblem
from torch_native.planning.segments.bounds import Bounds, add_bounds
from torch_native.planning.segments.tiling import tile_heads, tile_segments
from torch_native.planning.tuning import Card


def plan_segments(problem: SegmentProblem, card: Card) -> Plan:
    tensors = len(problem.items)
    parameters = range(tensors, tensors + problem.program.parameters)
    draft = Draft(parameters.stop)
    bounds = add_bounds(draft, problem, card)
    tiling = tile_segments(problem, card)

    slots = []  # of each level after the first
    above = problem.along.extent - 1
    while (above := above // tiling.chunk) > 0:
        slots.append(above)
    slot_step = volume(problem.kept) * problem.program.partial_bytes
    partials = draft.add_scratch(sum(slots) * slot_step) if slots else SOURCE

    kept = _kept_axes(problem, bounds, tiling.width)
    segments = Axis(problem.segments.extent, (0, 0, 0, 0, *_after_grouping(problem, problem.segments.strides)))
    segment_axis = sum(axis.strides[-1] < problem.segments.strides[-1] for axis in problem.kept)
    addresses = [SOURCE, bounds.operand, bounds.order, partials, *_after_grouping(problem, range(tensors))]
    reach = _reach(problem, bounds, [*kept, segments], tiling)
    config = SegmentConfig(
        program=problem.program,
        tiling=tiling,
        takes_tails=True,
        reads_partials=False,
        bound_bytes=bounds.item,
        has_offsets=problem.grouping is Grouping.OFFSETS,
        is_sorted=problem.grouping is Grouping.INDEX,
        base_bytes=0,
        in_place=False,
        segment_axis=segment_axis,
        rank=len(kept) + 1,
        index64=max(reach, sum(slots) * slot_step) >= card.tuning.index32_limit,
        registers=MAX_REGISTERS,
    )

    def add_launch(config: SegmentConfig, counted: Axis, level: int) -> None:
        axes = [*kept[:segment_axis], counted, *kept[segment_axis:]]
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
            search_rounds=search_rounds(segments.extent),
        )
        draft.add(Launch(config, blocks, threads, 1, 0, True, integers))

    for level, count in enumerate(slots):
        add_launch(config._replace(reads_partials=level > 0), Axis(count, (0,) * len(addresses)), level)
    of_heads = config._replace(
        tiling=tile_heads(problem, tiling, card),
        takes_tails=False,
        reads_partials=bool(slots),
        base_bytes=problem.items[GROUPING + 1] if problem.has_base else 0,
        in_place=problem.in_place,
    )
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


def _reach(problem: SegmentProblem, bounds: Bounds, axes: Sequence[Axis], tiling: SegmentTiling) -> int:
    """The largest offset or position."""
    length = problem.along.extent
    return max(
        last_offset(axes, SOURCE) + length * problem.along.source,
        last_offset(axes, BOUNDS) + problem.segments.extent * bounds.step,
        last_offset(axes, ORDER) + length * (PAIR_BYTES if problem.grouping is Grouping.INDEX else 1),
        *[last_offset(axes, operand) for operand in range(BASE, OUTPUTS + len(problem.program.output_bytes))],
        max(volume(axes), volume(problem.kept) * length // tiling.chunk) * tiling.lanes,
    )
