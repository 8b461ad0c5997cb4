"""Launch policy for windows. One thread folds a whole window in order, so no choice here changes a bit."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from torch_native.ir.axes import Axis, stride_bits, volume
from torch_native.ir.configs.window import LINE_TAPS, Slide, WindowTiling
from torch_native.ir.integers import ceil_div, floor_power_of_two, log2
from torch_native.ir.limits import VECTOR_BYTES
from torch_native.ir.problems import WindowProblem
from torch_native.ir.symbols import gcd, pinned
from torch_native.planning.tuning import Card
from torch_native.planning.tuning.window import WindowTuning


def has_planes_first(problem: WindowProblem, tensor: int) -> bool:
    """Whether this tensor is in channels_last."""
    inner, _ = problem.planes
    _, width = problem.dims
    return inner.extent > 1 and inner.strides[tensor] < width.along.strides[tensor]


def tile_windows(problem: WindowProblem, card: Card) -> WindowTiling:
    tuning = card.tuning.windows
    height, _ = problem.dims
    tiling = _widened(problem, _least_patch(problem, tuning), tuning)
    down, _ = tiling.slides
    if down.advance and height.along.extent > 1:
        return _heightened(problem, tiling, tuning)
    return _broadened(problem, tiling, card)


def _least_patch(problem: WindowProblem, tuning: WindowTuning) -> WindowTiling:
    """One step of each slide, if the registers hold its taps. Lines that come in pieces are loaded one by one."""
    height, width = problem.dims
    across = width.slide or Slide.by_span(pinned(min(width.taps, LINE_TAPS)))
    has_pieces = width.taps > LINE_TAPS
    some_lines = Slide.by_span(1 if has_pieces else pinned(min(height.taps, tuning.span_taps // len(across.taps))))
    down = height.slide if height.slide and not has_pieces else some_lines
    planes_first = has_planes_first(problem, problem.target)
    planes = pinned(_aligned_planes(problem, tuning)) if planes_first else 1

    tiling = WindowTiling((down, across), planes_first, planes, 1)
    while _loaded_words(problem, tiling) > tuning.loaded_words:
        if tiling.width == 1:
            return tiling.with_slide(0, some_lines)
        tiling = tiling._replace(width=tiling.width // 2)
    return tiling


def _widened(problem: WindowProblem, tiling: WindowTiling, tuning: WindowTuning) -> WindowTiling:
    """Outputs that would take many stores get a thread each. At a stride of 1, a thread takes a pair that takes one."""
    _, width = problem.dims
    _, across = tiling.slides
    if len(across.windows) > 2 and _stores_apart(problem, tiling):
        return tiling.with_slide(1, Slide.by_span(pinned(width.taps)))
    if tiling.planes_first or len(across.windows) > 1 or across.advance != 1:
        return tiling
    paired = tiling.with_slide(1, across.repeated(2))
    leaves_room = 2 * _loaded_words(problem, paired) <= tuning.loaded_words
    return paired if leaves_room and not _stores_apart(problem, paired) else tiling


def _heightened(problem: WindowProblem, tiling: WindowTiling, tuning: WindowTuning) -> WindowTiling:
    """With more lines, while they share loads or a span, or a thread would move too little."""
    height, _ = problem.dims
    down, across = tiling.slides
    if _stores_apart(problem, tiling):
        return tiling
    is_tall = tiling.values == 1 and len(down.taps) > down.advance and height.along.extent >= tuning.tall_lines
    for doublings in range(log2(2 * tuning.lines if is_tall else tuning.lines)):
        higher = tiling.with_slide(0, down.repeated(2 << doublings))
        words = _loaded_words(problem, higher)
        if higher.values > tuning.values or words > tuning.loaded_words:
            break
        shares_loads = words <= 2 * tuning.shared_loads * _loaded_words(problem, tiling)
        gains = shares_loads or _moved_bytes(problem, tiling) < tuning.busy_bytes
        if across.advance and (higher.outputs > tuning.outputs or not gains):
            break
        tiling = higher
    return tiling


def _broadened(problem: WindowProblem, tiling: WindowTiling, card: Card) -> WindowTiling:
    """With several planes, which share the arithmetic of their taps."""
    tuning = card.tuning.windows
    _, outer = problem.planes
    most = min(tuning.breadth, tuning.values // tiling.values, tuning.broad_words // _loaded_words(problem, tiling))
    broad = tiling._replace(breadth=floor_power_of_two(most))
    if broad.breadth == 1 or outer.extent < broad.breadth:
        return tiling
    threads = volume([*problem.planes, *[dim.along for dim in problem.dims]]) // broad.values
    return broad if threads >= tuning.threads_per_sm * card.caps.sm_count else tiling


def _loaded_words(problem: WindowProblem, tiling: WindowTiling) -> int:
    taps = prod([len(slide.taps) for slide in tiling.slides])
    return taps * sum([ceil_div(tiling.width * item, 4) for item in problem.items[: problem.target]])


def _moved_bytes(problem: WindowProblem, tiling: WindowTiling) -> int:
    """A thread's share of the inputs, and its results."""
    elements = tiling.width * prod([slide.advance or 1 for slide in tiling.slides])
    return elements * sum(problem.items[: problem.target]) + tiling.values * sum(problem.program.output_bytes)


def _stores_apart(problem: WindowProblem, tiling: WindowTiling) -> bool:
    """Whether a line of a patch takes several stores of single elements, which each fill a part of their sectors."""
    return tiling.width == 1 and stored_together(problem, tiling) < len(tiling.slides[1].windows)


def _aligned_planes(problem: WindowProblem, tuning: WindowTuning) -> int:
    """The most neighbouring planes that are an aligned access in every tensor."""
    inner, outer = problem.planes
    others = [outer, *[dim.along for dim in problem.dims]]
    counts = [inner.extent, ceil_div(tuning.vector_bytes, problem.program.element_bytes)]
    for tensor, item in enumerate(problem.items):
        if inner.strides[tensor] != item:
            return 1
        counts.append(_alignment(problem, others, tensor) // item)
    return gcd(*counts)


def stored_together(problem: WindowProblem, tiling: WindowTiling) -> int:
    """The most neighbouring outputs in a line of a patch that are an aligned access in every output."""
    height, width = problem.dims
    columns = len(tiling.slides[1].windows)
    if tiling.planes_first:
        return 1
    counts = [columns & -columns, width.along.extent]
    for tensor, item in list(enumerate(problem.items))[problem.target :]:
        if width.along.strides[tensor] != item:
            return 1
        alignment = _alignment(problem, [height.along, *problem.planes], tensor)
        if alignment < VECTOR_BYTES:
            counts.append(alignment // item)
    return gcd(*counts)


def _alignment(problem: WindowProblem, axes: Sequence[Axis], tensor: int) -> int:
    """In bytes, of each position along these axes."""
    return gcd(VECTOR_BYTES, problem.misalignments[tensor] | stride_bits(axes, tensor))
