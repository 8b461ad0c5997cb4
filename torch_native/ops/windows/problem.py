"""What all ops on windows share: planes and their spans in, a problem out."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import lru_cache
from itertools import count
from math import prod
from typing import NamedTuple, cast, get_type_hints

import torch
from torch import Tensor

from torch_native.dispatch.call import Call
from torch_native.errors import Declined, Overlapping, Unfused
from torch_native.ir import formats
from torch_native.ir.axes import Axis, axes_of, merge
from torch_native.ir.definitions import Definition, definition_of, parameters_of
from torch_native.ir.domain import dense_strides
from torch_native.ir.formats import FLOATS, Format
from torch_native.ir.parameters import parameter, parameter_words
from torch_native.ir.plan import Plan
from torch_native.ir.problems import WindowDim, WindowProblem
from torch_native.ir.programs import Function, Program
from torch_native.ir.reduction import Reduction
from torch_native.ir.tracer import Tracer
from torch_native.ir.values import Value, argument, record
from torch_native.ops.arguments import as_indices
from torch_native.ops.layouts import Layout, byte_strides, card_for, describe
from torch_native.ops.outputs import allocation_for, overlaps_any, require_apart
from torch_native.ops.windows.spans import Spans
from torch_native.planning.window.driver import plan_windows
from torch_native.runtime.executable import Allocation, Executable

Sizes = int | Sequence[int]  # one number stands for the same in each dim
Coordinates = Sequence[Value]  # along the height and the width

_MOST_EXTENT = 1 << 30  # kernels have coordinates in 32 bits, with room for a window


class Gather(NamedTuple):
    """What an op makes of its arguments.

    The reduction's `load` may take the `tap` and the `output`, which are coordinates, the `spans`, and the element that
    is `saved` in a second input. Its `project` may take the `output` and the `spans`.
    """

    reduction: Reduction
    spans: Sequence[Spans]  # of the forward pass, along the height and the width
    order: Sequence[int]  # of the outputs' dims in memory, innermost first
    is_backward: bool = False


def sizes_of(given: object, rank: int) -> tuple[int, ...]:
    sizes = as_indices(given)
    if len(sizes) not in (1, rank):
        raise Declined(f"a size is neither one number nor {rank}")
    return sizes * (rank // len(sizes))


def planes_of(tensor: Tensor, rank: int = 2) -> Layout:
    """Of an input whose last so many dims have windows. A line is a plane of height 1."""
    layout = describe(tensor)
    shape = tuple(layout.shape)
    strides = tuple(layout.strides)
    if len(shape) - rank not in (1, 2) or 0 in shape[-1 - rank :]:
        raise Declined("the input is neither a sample nor a batch, or its samples are empty")
    if rank == 2:
        return layout
    return layout._replace(
        shape=(*shape[:-1], 1, shape[-1]), strides=(*strides[:-1], shape[-1] * strides[-1], strides[-1])
    )


def require_floats(layout: Layout) -> None:
    if layout.format.dtype not in FLOATS:
        raise Declined(f"there is no pooling of {layout.format.dtype}")


def window_call(executable: Executable, inputs: Sequence[Tensor], outs: Sequence[Tensor] = ()) -> Call:
    resized = executable.allocations
    require_apart(outs, resized)
    if outs and overlaps_any(outs, resized, inputs):
        raise Overlapping("`out` overlaps another tensor")
    return Call(executable, inputs, outs or None)


def plan_gather(gather: Gather, inputs: Sequence[Layout], outs: Sequence[Layout] = (), rank: int = 2) -> Executable:
    """All inputs have one shape. With a `rank` of 1, the outputs are lines."""
    source = inputs[0]
    card = card_for(*inputs, *outs)
    lengths = [each.length for each in gather.spans]
    pooled = [each.outputs for each in gather.spans]
    read, written = (pooled, lengths) if gather.is_backward else (lengths, pooled)
    planes = tuple(source.shape[:-2])
    if any(tuple(each.shape) != (*planes, *read) for each in inputs):
        raise Declined("the gradient or the indices do not have the shape of the output")
    integers = [abs(number) for each in gather.spans for number in each if isinstance(number, int)]
    if max(integers) >= _MOST_EXTENT:
        raise Unfused("a dim or a window is too long")

    products = [prod(lengths), *[(each.length + 1) * (each.outputs + 1) for each in gather.spans]]
    traced = _trace(
        definition_of(gather.reduction),
        cast(Hashable, type(gather.spans[0])),
        gather.is_backward,
        max(products) >= _MOST_EXTENT,
        tuple([each.format for each in inputs]),
        tuple([out.format for out in outs]),
    )
    shape = (*planes, *written)
    dense = dense_strides(shape, gather.order)
    given: Sequence[Layout | None] = outs or [None] * len(traced.dtypes)
    outputs = [allocation_for(out, shape, dense, dtype) for out, dtype in zip(given, traced.dtypes, strict=True)]
    allocations = outputs if rank == 2 else list(map(_as_lines, outputs))
    if 0 in shape:
        return Executable(Plan(()), source.device, card.caps, allocations)

    numbers = [*parameters_of(gather.reduction), *[number for each in gather.spans for number in each]]
    *of_planes, height, width = axes_of(shape, *byte_strides(inputs, outputs))
    dims = []
    for along, length, spans in zip((height, width), read, gather.spans, strict=True):
        taps = spans.covering_taps() if gather.is_backward else spans.window_taps()
        dims.append(WindowDim(along, length, taps.dilation, taps.most, taps.slide))
    problem = WindowProblem(
        program=traced.program,
        spans=traced.spans,
        parameters=len(numbers),
        dims=tuple(dims),
        planes=_two_axes(of_planes, width, len(inputs)),
        saved_bytes=inputs[1].format.dtype.itemsize if len(inputs) > 1 else 0,
        misalignments=tuple([each.misalignment if each else 0 for each in (*inputs, *given)]),
    )
    scalars = parameter_words(numbers, source.format.dtype)
    return Executable(plan_windows(problem, card), source.device, card.caps, allocations, scalars)


def _as_lines(planes: Allocation) -> Allocation:
    shape, strides, dtype = planes
    return Allocation((*shape[:-2], shape[-1]), (*strides[:-2], strides[-1]), dtype)


def _two_axes(planes: Sequence[Axis], width: Axis, target: int) -> tuple[Axis, Axis]:
    """The inner and the outer. A single axis is the inner one only if it lies inside the width."""
    unit = Axis(1, (0,) * len(width.strides))
    axes = merge(planes, by=target) or (unit,)
    if len(axes) == 2:
        return axes[0], axes[1]
    return (axes[0], unit) if axes[0].strides[target] < width.strides[target] else (unit, axes[0])


class _Traced(NamedTuple):
    program: Program
    spans: tuple[Function, ...]
    dtypes: tuple[torch.dtype, ...]  # of the outputs


@lru_cache(maxsize=256)
def _trace(
    definition: Definition,
    kind: type[Spans],
    is_backward: bool,
    long_index: bool,
    inputs: tuple[Format, ...],
    outs: tuple[Format, ...],
) -> _Traced:
    dtype = inputs[0].dtype
    tracer = Tracer(definition.instance(), dtype, long_index)
    index_dtype = tracer.reduction.index_dtype
    targets = outs or [Format(output) for output in tracer.outputs]
    if tuple([target.dtype for target in targets]) != tracer.outputs:
        raise Declined("`out` does not have the dtype of the result")
    numbers = count(tracer.parameters)

    def placeholder(field: type) -> Value:
        value = cast(Value, parameter(next(numbers), field, dtype))
        return value.to(torch.float32 if field is float else index_dtype)

    def coordinates(name: str) -> Coordinates:
        return [argument(name, dim).to(index_dtype) for dim in range(2)]

    spans = [kind._make(map(placeholder, get_type_hints(kind).values())) for _ in range(2)]
    saved = formats.read(inputs[-1], inputs[-1].dtype, "saved")
    program = tracer.program(
        inputs[0], targets, tap=coordinates("tap"), output=coordinates("output"), spans=spans, saved=saved
    )
    output, _ = coordinates("output")
    bounds = [each.covering(output) if is_backward else each.window(output) for each in spans]
    return _Traced(program, tuple([record([each.to(torch.int32) for each in span]) for span in bounds]), tracer.outputs)
