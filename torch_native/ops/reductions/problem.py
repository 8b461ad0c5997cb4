"""What all reductions share: a tensor and its dims in, a problem out."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import product, zip_longest
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from torch_native.dispatch.arguments import Args, Kwargs
from torch_native.dispatch.call import Call
from torch_native.errors import Declined, Unfused
from torch_native.ir.axes import Axis, merge, volume
from torch_native.ir.definitions import Definition, definition_of, parameters_of
from torch_native.ir.domain import Dims, Domain, dense_strides
from torch_native.ir.formats import READABLE, WRITABLE, Format
from torch_native.ir.parameters import parameter_words
from torch_native.ir.plan import Plan
from torch_native.ir.problems import ReduceProblem, one_output
from torch_native.ir.programs import Program
from torch_native.ir.reduction import Reduction
from torch_native.ir.tracer import Tracer
from torch_native.ops.arguments import DimArgument, as_dims, wrap_dim
from torch_native.ops.examples import batches, matrices
from torch_native.ops.layouts import Layout, card_for, describe
from torch_native.ops.outputs import Out, allocation_for, outs_of, overlaps_any, require_apart
from torch_native.planning.cache import planned
from torch_native.planning.reduce.driver import plan_reduction
from torch_native.planning.reduce.lists import Member, plan_list
from torch_native.runtime.executable import Allocation, Executable

MAX_DIMS = 64  # torch's own bound for reductions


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


RecipeFor = Callable[..., Recipe]  # takes the `Elements` and the op's options, and may raise `Declined`


def reduction_call(
    recipe_for: RecipeFor, input: Tensor, dim: DimArgument, keepdim: bool, out: Out, *options: Hashable
) -> Call:
    """The options are part of the plan's key."""
    if type(keepdim) is not bool:
        raise Declined("keepdim is not a bool")
    return planned_call(_plan, input, out, recipe_for, as_dims(dim), keepdim, *options)


def planned_call(plan: Callable[..., Executable], input: Tensor, out: Out, *options: Hashable) -> Call:
    """For an op of one input. `plan` takes its layout, those of the outs, and the options."""
    if out is None:
        return Call(planned(plan, describe(input), (), *options), (input,))

    outs = outs_of(out)
    executable = planned(plan, describe(input), tuple(map(describe, outs)), *options)
    resized = executable.allocations
    require_apart(outs, resized)
    if overlaps_any(outs, resized, (input,)):  # torch allows it; this is the one case in which an input is copied
        return planned_call(plan, input.clone(), out, *options)
    return Call(executable, (input,), outs)


def reduction_examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for x, dim in (*product(matrices(dtype), (0, 1)), *product(batches(dtype), (1, (0, 2)))):
        yield (x,), {"dim": dim}


@lru_cache(maxsize=1024)
def _reduced_dims(dims: tuple[int, ...], rank: int) -> Dims:
    """A 0-d tensor takes a dim, but has none to reduce."""
    if rank > MAX_DIMS:
        raise Declined("there are too many dims")
    wrapped = {wrap_dim(dim, rank or 1) for dim in dims or range(rank)}
    if len(wrapped) < len(dims):
        raise Declined(f"a dim is repeated in {dims}")
    return tuple(dim for dim in range(rank) if dim in wrapped)


@lru_cache(maxsize=1024)
def program_of(
    definition: Definition, source: Format, dtype: torch.dtype, long_index: bool, outs: tuple[Format, ...]
) -> tuple[Program, tuple[torch.dtype, ...]]:
    """With the dtypes of its outputs."""
    if source.dtype not in READABLE or (dtype != source.dtype and dtype not in WRITABLE):
        raise Declined(f"there is no kernel that reads {source.dtype} as {dtype}")
    tracer = Tracer(definition.instance(), dtype, long_index)
    targets = outs or [Format(output) for output in tracer.outputs]
    if tuple(target.dtype for target in targets) != tracer.outputs:
        raise Declined("`out` does not have the dtype of the result")
    return tracer.program(source, targets), tracer.outputs


def _plan(
    layout: Layout,
    outs: Sequence[Layout],
    recipe_for: RecipeFor,
    dims: tuple[int, ...],
    keepdim: bool,
    *options: Hashable,
) -> Executable:
    card = card_for(layout, *outs)
    reduced = _reduced_dims(dims, len(layout.shape))
    domain = Domain.of(layout.shape, reduced)
    if keepdim:
        shape = tuple([1 if dim in reduced else extent for dim, extent in enumerate(layout.shape)])
    else:
        shape = tuple([extent for dim, extent in enumerate(layout.shape) if dim not in reduced])

    count = domain.volume(reduced)
    elements = Elements(layout.format.dtype, count, prod(shape), outs[0].format.dtype if outs else None)
    reduction, dtype, warning = recipe_for(elements, *options)
    out_formats = tuple([out.format for out in outs]) if outs else ()
    program, dtypes = program_of(definition_of(reduction), layout.format, dtype, count >= 2**31, out_formats)
    dense = dense_strides(shape)
    allocations = [allocation_for(out, shape, dense, each) for out, each in zip_longest(outs, dtypes)]
    if not elements.outputs:
        return Executable(Plan(()), layout.device, card.caps, allocations, (), warning)

    outputs_aligned = not outs or not any(out.misalignment for out in outs)
    problem = _problem(program, domain, layout, allocations, outputs_aligned)
    scalars = parameter_words(parameters_of(reduction), dtype) if program.parameters else ()
    return Executable(plan_reduction(problem, card), layout.device, card.caps, allocations, scalars, warning, problem)


def _problem(
    program: Program, domain: Domain, layout: Layout, outputs: Sequence[Allocation], outputs_aligned: bool
) -> ReduceProblem:
    item = 0 if 0 in layout.shape else program.element_bytes  # an empty input is not read, whatever its strides
    source = domain.strides_of(layout.shape, layout.strides, item, domain.full)
    index = dense_strides(domain.shape, domain.per_column[::-1]) if program.indexed else [0] * len(source)
    reduced = domain.axes(domain.per_column, [source, index])

    targets = [domain.strides_of(shape, strides, dtype.itemsize, domain.kept) for shape, strides, dtype in outputs]
    kept = domain.axes(domain.kept[::-1], [source, *targets])  # of two with equal strides, the first is the inner
    if kept[0].extent == 1:
        kept = one_output(program)
    return ReduceProblem(program, kept, reduced, layout.misalignment, outputs_aligned, volume(reduced))


def list_reduction_call(recipe_for: RecipeFor, tensors: Sequence[Tensor], *options: Hashable) -> Call:
    """Reduces each tensor whole, to one output. The reduction takes no index."""
    if not isinstance(tensors, list | tuple) or not tensors:
        raise Declined("there is no list of tensors")
    return Call(planned(_plan_list, recipe_for, options, *map(describe, tensors)), tensors)


class _Variant(NamedTuple):
    """What the tensors of a list share if they have one format, and the same number of elements or several."""

    program: Program
    kept: tuple[Axis, ...]
    result: Allocation
    parameters: range  # their positions among the call's operands


def _plan_list(recipe_for: RecipeFor, options: tuple[Hashable, ...], *layouts: Layout) -> Executable:
    if len({layout.device for layout in layouts}) > 1:
        raise Unfused("the tensors are on several devices")
    first_scalar = 2 * len(layouts)
    scalars: list[int] = []

    @cache
    def variant(source: Format, count: int) -> _Variant:
        reduction, dtype, _ = recipe_for(Elements(source.dtype, count, 1, None), *options)
        program, (result,) = program_of(definition_of(reduction), source, dtype, False, ())
        start = first_scalar + len(scalars)
        scalars.extend(parameter_words(parameters_of(reduction), dtype))
        return _Variant(
            program, one_output(program), Allocation((), (), result), range(start, first_scalar + len(scalars))
        )

    members = []
    allocations = []
    for position, layout in enumerate(layouts):
        count = prod(layout.shape)
        program, kept, result, parameters = variant(layout.format, min(count, 2))
        item = program.element_bytes
        axes = [Axis(extent, (stride * item, 0)) for extent, stride in zip(layout.shape, layout.strides, strict=True)]
        reduced = merge(axes) if count > 1 else (Axis(count, (item, 0)),)
        problem = ReduceProblem(program, kept, reduced, layout.misalignment, True, count)
        members.append(Member(problem, position, len(layouts) + position, parameters))
        allocations.append(result)
    card = card_for(layouts[0])
    plan = plan_list(members, first_scalar + len(scalars), card)
    return Executable(plan, layouts[0].device, card.caps, allocations, scalars)
