"""What all reductions share: dims and shapes in, a problem out."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_native.drivers.axes import Axis, merge
from torch_native.drivers.cache import planned
from torch_native.drivers.reduce import plan_reduction
from torch_native.drivers.tiling import Problem
from torch_native.expressions.formats import READABLE, WRITABLE, Format
from torch_native.expressions.reduction import Definition, Reduction, Tracer, definition_of, parameter_words
from torch_native.kernels.programs import Program
from torch_native.ops.tensors import (
    Declined,
    DimOutOfRange,
    Layout,
    allocation_for,
    as_index,
    caps_for,
    dense_strides,
    describe,
    describe_outs,
    overlaps,
)
from torch_native.plan import Plan
from torch_native.runtime.executable import Call, Executable

Dims = int | Sequence[int] | None
MAX_DIMS = 64  # torch's own bound for reductions


class Recipe(NamedTuple):
    """What an op makes of its arguments."""

    reduction: Reduction
    dtype: torch.dtype  # elements are cast to this first
    warning: str = ""


# Takes the input's dtype, the count of elements behind each output, the dtype of `out` or None, and the op's options.
Rule = Callable[..., Recipe]


def reduction_call(
    rule: Rule, input: Tensor, dim: Dims, keepdim: bool, outs: Sequence[Tensor] | None, *options: Hashable
) -> Call:
    if type(dim) is not int and dim is not None:
        dim = tuple(map(as_index, dim)) if isinstance(dim, list | tuple) else as_index(dim)
    addresses: list[int] = []
    layout = describe(input, addresses)
    out_layouts = outs and describe_outs(outs)
    if outs and overlaps(outs, (input,)):  # torch allows this, and it is the one case in which an input is copied
        return reduction_call(rule, input.clone(), dim, keepdim, outs, *options)
    return planned(_plan, rule, layout, dim, keepdim, out_layouts, *options), (input,), addresses, outs, None


@lru_cache(maxsize=1024)
def _split_dims(dim: int | tuple[int, ...] | None, rank: int) -> tuple[list[int], list[int]]:
    """The kept dims, and the reduced ones from the last. No dim or none at all means all; a 0-d tensor has one."""
    bound, dims = rank or 1, (dim,) if isinstance(dim, int) else dim or range(rank)
    wrapped = [each % bound for each in dims if -bound <= each < bound]
    if len(wrapped) < len(dims):
        raise DimOutOfRange(f"dim {dim} is out of range for a tensor of {rank} dims")
    if len(set(wrapped)) < len(dims):
        raise Declined(f"a dim is repeated in {dim}")
    return [at for at in range(rank) if at not in wrapped], [at for at in reversed(range(rank)) if at in wrapped]


@lru_cache(maxsize=1024)
def _program(
    reduction: Definition,
    source: tuple[Any, ...],
    dtype: torch.dtype,
    long_index: bool,
    outs: tuple[Any, ...] | None,
) -> tuple[Program, tuple[torch.dtype, ...]]:
    if source[0] not in READABLE or (dtype != source[0] and dtype not in WRITABLE):
        raise Declined(f"there is no kernel that reads {source[0]} as {dtype}")
    tracer = Tracer(reduction, dtype, long_index)
    targets = [Format(*out) for out in outs] if outs else [Format(output) for output in tracer.outputs]
    if tuple(target.dtype for target in targets) != tracer.outputs:
        raise Declined("`out` does not have the dtype of the result")
    return tracer.program(Format(*source), targets), tracer.outputs


def _plan(
    rule: Rule, layout: Layout, dim: Dims, keepdim: bool, outs: Sequence[Layout] | None, *options: Hashable
) -> Executable:
    caps = caps_for(layout, *outs or ())
    shape, strides, source, device, misalignment = layout
    if type(keepdim) is not bool or len(shape) > MAX_DIMS:
        raise Declined("keepdim is not a bool, or there are too many dims")
    (kept_dims, reduced_dims), item = _split_dims(dim, len(shape)), source[0].itemsize
    count = 1
    for at in reduced_dims:
        count *= shape[at]

    reduction, dtype, warning = rule(source[0], count, outs[0][2][0] if outs else None, *options)
    out_formats = tuple([out[2] for out in outs]) if outs else None
    program, dtypes = _program(definition_of(reduction), source, dtype, count >= 2**31, out_formats)

    kept: list[Axis] = [(shape[at], strides[at] * item) for at in kept_dims]
    out_dims = range(len(shape)) if keepdim else kept_dims
    out_shape = tuple([1 if at in reduced_dims else shape[at] for at in out_dims])
    allocations = []
    for number, out_dtype in enumerate(dtypes):
        allocation = allocation_for(outs[number] if outs else None, out_shape, dense_strides(out_shape), out_dtype)
        allocations.append(allocation)
        for position, at in enumerate(kept_dims):
            kept[position] += (allocation.strides[at if keepdim else position] * out_dtype.itemsize,)
    if 0 in out_shape:
        return Executable(Plan(()), device, allocations, (), warning)

    reduced, index_stride = [], int(program.indexed)
    for at in reduced_dims:
        reduced.append((shape[at], strides[at] * item, index_stride))
        index_stride *= shape[at]
    problem = Problem(
        program,
        merge(kept) or ((1, 0, *program.output_bytes),),
        merge(reduced) if count > 1 else ((count, 0, 0),),
        misalignment,
        not outs or not any(out[4] for out in outs),
        count,
    )
    scalars = parameter_words(reduction, dtype) if program.parameters else ()
    return Executable(plan_reduction(problem, caps), device, allocations, scalars, warning)
