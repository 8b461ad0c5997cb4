"""Launch policy for windows. One thread folds a whole window in order, so no choice here changes a bit."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from torch_native.ir.axes import Axis, stride_bits, volume
from torch_native.ir.configs.window import WindowTiling
from torch_native.ir.integers import ceil_div, floor_power_of_two
from torch_native.ir.limits import VECTOR_BYTES
from torch_native.ir.problems import WindowProblem
from torch_native.ir.symbols import gcd, pinned
from torch_native.planning.tuning import Card, WindowTuning


def has_planes_first(problem: WindowProblem, tensor: int) -> bool:
    """Whether this tensor is in channels_last."""
    inner, _ = problem.planes
    _, width = problem.dims
    return inner.extent > 1 and inner.strides[tensor] < width.along.strides[tensor]


def tile_windows(problem: WindowProblem, card: Card) -> WindowTiling:
    tuning = card.tuning.windows
    patch = tuple([2 if dim.shares_taps else 1 for dim in problem.dims])
    taps = _taps(problem, tuning)
    planes_first = has_planes_first(problem, problem.target)
    inputs = problem.items[: problem.target]
    most_planes = tuning.accumulator_words // (prod(patch) * problem.program.field_words)

    width = 1
    if planes_first:
        most_loaded = 4 * tuning.loaded_words // (prod(taps) * sum(inputs))
        width = pinned(min(_aligned_planes(problem, tuning), floor_power_of_two(min(most_planes, most_loaded))))

    loaded_words = prod(taps) * sum([ceil_div(width * item, 4) for item in inputs])
    stored_bytes = prod(patch) * width * sum(problem.program.output_bytes)
    breadth = min(tuning.breadth, most_planes // width, tuning.loaded_words // loaded_words)
    if 4 * loaded_words + stored_bytes >= tuning.busy_bytes and width > 1:
        breadth = 1
    breadth = floor_power_of_two(breadth)
    threads = volume([*problem.planes, *[dim.along for dim in problem.dims]]) // (prod(patch) * width * breadth)
    _, outer = problem.planes
    if breadth > 1 and (outer.extent < breadth or threads < tuning.threads_per_sm * card.caps.sm_count):
        breadth = 1
    return WindowTiling(patch, taps, planes_first, width, breadth)


def _taps(problem: WindowProblem, tuning: WindowTuning) -> tuple[int, int]:
    """Whole lines of a window, or a part of one. Either keeps the taps in order."""
    height, width = problem.dims
    if width.taps > tuning.taps:
        return 1, tuning.wide_taps
    return pinned(min(height.taps, tuning.taps // width.taps)), pinned(width.taps)


def _aligned_planes(problem: WindowProblem, tuning: WindowTuning) -> int:
    """The most neighbouring planes that are an aligned access in every tensor."""
    inner, outer = problem.planes
    others = [outer, *[dim.along for dim in problem.dims]]
    counts = [inner.extent, VECTOR_BYTES // problem.program.element_bytes]
    for tensor, item in enumerate(problem.items):
        if inner.strides[tensor] != item:
            return 1
        alignment = _alignment(problem, others, tensor)
        counts.append((tuning.vector_bytes if alignment == VECTOR_BYTES else alignment) // item)
    return gcd(*counts)


def stores_pairs(problem: WindowProblem, tiling: WindowTiling) -> bool:
    height, width = problem.dims
    if tiling.patch[1] == 1 or tiling.planes_first or width.along.extent % 2:
        return False
    others = [height.along, *problem.planes]
    outputs = list(enumerate(problem.items))[problem.target :]
    return all(
        width.along.strides[tensor] == item and _alignment(problem, others, tensor) > item for tensor, item in outputs
    )


def _alignment(problem: WindowProblem, axes: Sequence[Axis], tensor: int) -> int:
    """In bytes, of each position along these axes."""
    return gcd(VECTOR_BYTES, problem.misalignments[tensor] | stride_bits(axes, tensor))
