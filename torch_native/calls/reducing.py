"""What all reductions share: dims and shapes in, a problem out."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_native.calls.declaration import Args, Call, Kwargs
from torch_native.calls.examples import batches, matrices
from torch_native.calls.outputs import Overlapping, allocation_for, overlaps, overlaps_any
from torch_native.calls.tensors import Layout, as_index, as_indices, card_for, dense_strides, describe, wrap_dim
from torch_native.drivers.cache import planned
from torch_native.drivers.lists import Member, plan_list
from torch_native.drivers.reduce import plan_reduction
from torch_native.errors import Declined, Unfused
from torch_native.expressions.formats import READABLE, WRITABLE, Format
from torch_native.expressions.reduction import (
    Definition,
    Reduction,
    Tracer,
    definition_of,
    parameter_words,
    parameters_of,
)
from torch_native.plans.axes import Axis, merge
from torch_native.plans.plan import Plan
from torch_native.plans.problems import ReduceProblem
from torch_native.plans.programs import Program
from torch_native.runtime.executable import Allocation, Executable

Dims = int | Sequence[int] | None
MAX_DIMS = 64  # torch's own bound for reductions
_PYTHON_TYPES = {float: torch.float64, int: torch.int64, bool: torch.bool, complex: torch.complex128}


class Elements(NamedTuple):
    """What is to be reduced."""

    dtype: torch.dtype
    count: int  # type: ignore[assignment]  # behind each output
    outputs: int
    out_dtype: torch.dtype | None  # if the call has an `out`


class Recipe(NamedTuple):
    """What an op makes of its arguments."""

    reduction: Reduction
    dtype: torch.dtype  # elements are cast to this first
    warning: str = ""


Rule = Callable[..., Recipe]  # takes the `Elements` and the op's options, and may raise `Declined`


def as_dtype(dtype: Any) -> torch.dtype | None:
    """A `dtype=` argument."""
    if dtype is None or isinstance(dtype, torch.dtype):
        return dtype
    if not isinstance(dtype, type) or dtype not in _PYTHON_TYPES:
        raise Declined(f"{dtype!r} is not a dtype")
    return _PYTHON_TYPES[dtype]


def as_dims(dim: Dims) -> tuple[int, ...]:
    """No dim at all means all."""
    if type(dim) is int:
        return (dim,)
    return () if dim is None else as_indices(dim)


def as_one_dim(dim: int | None) -> int | None:
    """For an op that takes no list of dims."""
    return None if dim is None else as_index(dim)


def reduction_call(rule: Rule, input: Tensor, dim: Dims, keepdim: bool, out: Any, *options: Hashable) -> Call:
    """`out` is None, a tensor, or a tuple of them. The options are part of the plan's key."""
    if type(keepdim) is not bool:
        raise Declined("keepdim is not a bool")
    outs = None if out is None else tuple(out) if isinstance(out, list | tuple) and len(out) > 1 else (out,)
    executable = planned(
        _plan, rule, describe(input), as_dims(dim), keepdim, outs and tuple(map(describe, outs)), *options
    )
    if outs:
        resized = executable.allocations
        if len(outs) > 1 and overlaps(outs[0], resized[0], outs[1], resized[1]):
            raise Overlapping("the outputs overlap")
        if overlaps_any(outs, resized, (input,)):  # torch allows it; this is the one case in which an input is copied
            return reduction_call(rule, input.clone(), dim, keepdim, out, *options)
    return Call(executable, (input,), outs)


def reduction_examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for x, dim in (*product(matrices(dtype), (0, 1)), *product(batches(dtype), (1, (0, 2)))):
        yield (x,), {"dim": dim}


@lru_cache(maxsize=1024)
def _split_dims(dims: tuple[int, ...], rank: int) -> tuple[list[int], list[int]]:
    """The kept dims, and the reduced ones from the last. A 0-d tensor counts as having one."""
    if rank > MAX_DIMS:
        raise Declined("there are too many dims")
    wrapped = {wrap_dim(dim, rank or 1) for dim in dims or range(rank)}
    if len(wrapped) < len(dims):
        raise Declined(f"a dim is repeated in {dims}")
    return [at for at in range(rank) if at not in wrapped], [at for at in reversed(range(rank)) if at in wrapped]


@lru_cache(maxsize=1024)
def _program(
    definition: Definition, source: Format, dtype: torch.dtype, long_index: bool, outs: tuple[Format, ...] | None
) -> tuple[Program, tuple[torch.dtype, ...]]:
    if source.dtype not in READABLE or (dtype != source.dtype and dtype not in WRITABLE):
        raise Declined(f"there is no kernel that reads {source.dtype} as {dtype}")
    tracer = Tracer(definition, dtype, long_index)
    targets = outs or [Format(output) for output in tracer.outputs]
    if tuple(target.dtype for target in targets) != tracer.outputs:
        raise Declined("`out` does not have the dtype of the result")
    return tracer.program(source, targets), tracer.outputs


def _plan(
    rule: Rule, layout: Layout, dims: tuple[int, ...], keepdim: bool, outs: Sequence[Layout] | None, *options: Hashable
) -> Executable:
    card, shape = card_for(layout, *outs or ()), layout.shape
    kept_dims, reduced_dims = _split_dims(dims, len(shape))
    count = prod([shape[at] for at in reduced_dims])
    out_shape = tuple([1 if at in reduced_dims else shape[at] for at in (range(len(shape)) if keepdim else kept_dims)])

    elements = Elements(layout.format.dtype, count, prod(out_shape), outs[0].format.dtype if outs else None)
    reduction, dtype, warning = rule(elements, *options)
    out_formats = tuple([out.format for out in outs]) if outs else None
    program, dtypes = _program(definition_of(reduction), layout.format, dtype, count >= 2**31, out_formats)
    dense = dense_strides(out_shape)
    allocations = [allocation_for(outs[at] if outs else None, out_shape, dense, each) for at, each in enumerate(dtypes)]
    if not elements.outputs:
        return Executable(Plan(()), layout.device, card.caps, allocations, (), warning)

    item = elements.dtype.itemsize if count else 0  # an input with no elements is not read, whatever its strides
    kept, reduced, index_stride = [], [], int(program.indexed)
    for position, at in enumerate(kept_dims):
        targets = tuple([each.strides[at if keepdim else position] * each.dtype.itemsize for each in allocations])
        kept.append(Axis(shape[at], layout.strides[at] * item, targets))
    for at in reduced_dims:
        reduced.append(Axis(shape[at], layout.strides[at] * item, (), index_stride))
        index_stride *= shape[at]
    problem = ReduceProblem(
        program=program,
        kept=merge(kept) or (Axis(1, 0, program.output_bytes),),
        reduced=merge(reduced) if count > 1 else (Axis(count, 0),),
        misalignment=layout.misalignment,
        outputs_aligned=not outs or not any(out.misalignment for out in outs),
        count=count,
    )
    scalars = parameter_words(parameters_of(reduction), dtype) if program.parameters else ()
    return Executable(plan_reduction(problem, card), layout.device, card.caps, allocations, scalars, warning)


def list_reduction_call(rule: Rule, tensors: Sequence[Tensor], *options: Hashable) -> Call:
    """Reduces each tensor whole, to one output. The reduction takes no index."""
    if not isinstance(tensors, list | tuple) or not tensors:
        raise Declined("there is no list of tensors")
    return Call(planned(_plan_list, rule, options, *map(describe, tensors)), tensors)


def _plan_list(rule: Rule, options: tuple[Hashable, ...], *layouts: Layout) -> Executable:
    if len({layout.device for layout in layouts}) > 1:
        raise Unfused("the tensors are on several devices")
    members, allocations, scalars, first_scalar = [], [], list[int](), 2 * len(layouts)
    known: dict[Hashable, tuple[Program, torch.dtype, range]] = {}
    for position, (shape, strides, source, _, misalignment, _) in enumerate(layouts):
        count, item = prod(shape), source.dtype.itemsize
        if (key := (source, min(count, 2))) not in known:
            reduction, dtype, _ = rule(Elements(source.dtype, count, 1, None), *options)
            program, (result,) = _program(definition_of(reduction), source, dtype, False, None)
            start = first_scalar + len(scalars)
            scalars += parameter_words(parameters_of(reduction), dtype)
            known[key] = program, result, range(start, first_scalar + len(scalars))
        program, result, parameters = known[key]
        axes = merge(map(Axis, shape, [stride * item for stride in strides])) if count > 1 else (Axis(count, item),)
        problem = ReduceProblem(program, (Axis(1, 0, program.output_bytes),), axes, misalignment, True, count)
        members.append(Member(problem, position, len(layouts) + position, parameters))
        allocations.append(Allocation((), (), result))
    card = card_for(layouts[0])
    return Executable(
        plan_list(members, first_scalar + len(scalars), card), layouts[0].device, card.caps, allocations, scalars
    )
