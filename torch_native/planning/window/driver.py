"""The window driver: one launch. A large input in another format than the outputs is copied into theirs first."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from torch_native.ir.axes import Axis, last_offset, packed_strides, volume
from torch_native.ir.configs.window import Slide, WindowConfig
from torch_native.ir.integers import ceil_div
from torch_native.ir.limits import MAX_REGISTERS
from torch_native.ir.plan import Draft, Launch, Plan, check_grid
from torch_native.ir.problems import WindowDim, WindowProblem
from torch_native.planning.copy.driver import Located, add_copy
from torch_native.planning.tuning import Card
from torch_native.planning.window.tiling import has_planes_first, stored_together, tile_windows


class _Dim(NamedTuple):
    """As `ir/configs/window.py` describes it."""

    strides: tuple[int, ...]
    patches: int
    extent: int
    length: int
    dilation: int
    rounds: int

    @classmethod
    def of(cls, dim: WindowDim, slide: Slide) -> _Dim:
        extent, strides = dim.along
        rounds = 1 if slide.advance else ceil_div(dim.taps, len(slide.taps))
        return cls(strides, ceil_div(extent, len(slide.windows)), extent, dim.length, dim.dilation, rounds)


def plan_windows(problem: WindowProblem, card: Card) -> Plan:
    operands = list(range(len(problem.items)))
    parameters = range(len(operands), len(operands) + problem.parameters)
    draft = Draft(parameters.stop)
    for tensor in range(problem.target):
        if _is_staged(problem, tensor, card):
            problem, operands[tensor] = _add_staging(draft, problem, tensor, card)

    tiling = tile_windows(problem, card)
    inner, outer = problem.planes
    vectors = Axis(inner.extent // tiling.width, tuple([stride * tiling.width for stride in inner.strides]))
    dims = list(map(_Dim.of, problem.dims, tiling.slides))
    positions = vectors.extent * ceil_div(outer.extent, tiling.breadth) * prod([dim.patches for dim in dims])
    threads = card.tuning.windows.threads
    blocks = ceil_div(positions, threads)
    check_grid(blocks)
    reach = max([last_offset(_axes(problem, tensor), tensor) for tensor in range(len(operands))])
    config = WindowConfig(
        program=problem.program,
        spans=problem.spans,
        parameters=problem.parameters,
        saved_bytes=problem.saved_bytes,
        tiling=tiling,
        loops=any(dim.rounds > 1 for dim in dims),
        stored_together=stored_together(problem, tiling),
        index64=reach >= card.tuning.index32_limit,
        registers=MAX_REGISTERS,
    )
    integers = config.schema.flatten(
        addresses=operands,
        parameters=parameters,
        positions=positions,
        threads=threads,
        inner=vectors,
        outer=outer,
        dims=dims,
    )
    draft.add(Launch(config, blocks, threads, 1, 0, False, integers))
    return draft.plan(batch_invariant=True)


def _axes(problem: WindowProblem, tensor: int) -> list[Axis]:
    """The width, the height and the planes, with the extents that they have in this tensor."""
    is_input = tensor < problem.target
    along = [dim.along._replace(extent=dim.length) if is_input else dim.along for dim in reversed(problem.dims)]
    return [*along, *problem.planes]


def _is_staged(problem: WindowProblem, tensor: int, card: Card) -> bool:
    """Whether each thread would touch a sector for one element of a large tensor."""
    if has_planes_first(problem, tensor) == has_planes_first(problem, problem.target):
        return False
    axes = _axes(problem, tensor)
    is_broadcast = any(axis.extent > 1 and not axis.strides[tensor] for axis in axes)
    return not is_broadcast and volume(axes) >= card.tuning.staged_elements


def _add_staging(draft: Draft, problem: WindowProblem, tensor: int, card: Card) -> tuple[WindowProblem, int]:
    """Returns the problem on the copy, and the operand that holds that."""
    item = problem.items[tensor]
    axes = _axes(problem, tensor)
    width, height, inner, outer = axes
    if has_planes_first(problem, problem.target):
        of_inner, of_width, of_height, of_outer = packed_strides([inner, width, height, outer], item)
    else:
        of_width, of_height, of_inner, of_outer = packed_strides(axes, item)
    source = Located(tensor, [axis.strides[tensor] for axis in axes], problem.misalignments[tensor])
    copy = Located(draft.add_scratch(volume(axes) * item), [of_width, of_height, of_inner, of_outer])
    add_copy(draft, card, source, copy, [axis.extent for axis in axes], item)

    def replaced(values: tuple[int, ...], value: int) -> tuple[int, ...]:
        return *values[:tensor], value, *values[tensor + 1 :]

    def moved(axis: Axis, stride: int) -> Axis:
        return Axis(axis.extent, replaced(axis.strides, stride))

    by_dim = zip(problem.dims, (of_height, of_width), strict=True)
    staged = problem._replace(
        dims=tuple([dim._replace(along=moved(dim.along, stride)) for dim, stride in by_dim]),
        planes=(moved(inner, of_inner), moved(outer, of_outer)),
        misalignments=replaced(problem.misalignments, 0),
    )
    return staged, copy.operand
