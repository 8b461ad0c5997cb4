"""What all scans share: a tensor and a dim in, a problem out."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from itertools import product, zip_longest
from math import prod

import torch
from torch import Tensor

from torch_native.dispatch.arguments import Args, Kwargs
from torch_native.dispatch.call import Call
from torch_native.ir.definitions import definition_of, parameters_of
from torch_native.ir.domain import dense_strides
from torch_native.ir.parameters import parameter_words
from torch_native.ir.plan import Plan
from torch_native.ir.problems import ScanProblem
from torch_native.ops.along import axes_along, extent_along
from torch_native.ops.arguments import as_index, wrap_dim
from torch_native.ops.examples import batches, matrices
from torch_native.ops.layouts import Layout, card_for
from torch_native.ops.outputs import Out, allocation_for
from torch_native.ops.reductions.problem import Elements, RecipeFor, planned_call, program_of
from torch_native.planning.scan.driver import plan_scan
from torch_native.runtime.executable import Executable


def scan_call(
    recipe_for: RecipeFor,
    input: Tensor,
    dim: int,
    out: Out,
    *options: Hashable,
    reverse: bool = False,
    is_exact: bool = False,
) -> Call:
    """The options are part of the plan's key. A scan `is_exact` if it rounds nothing."""
    return planned_call(_plan, input, out, recipe_for, as_index(dim), reverse, is_exact, *options)


def scan_examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for x, dim in (*product(matrices(dtype), (0, 1)), *product(batches(dtype), (1,))):
        yield (x, dim), {}


def _plan(
    layout: Layout,
    outs: Sequence[Layout],
    recipe_for: RecipeFor,
    dim: int,
    reverse: bool,
    is_exact: bool,
    *options: Hashable,
) -> Executable:
    card = card_for(layout, *outs)
    shape = tuple(layout.shape)
    dim = wrap_dim(dim, len(shape) or 1)
    length = extent_along(layout, dim)
    elements = Elements(layout.format.dtype, length, prod(shape), outs[0].format.dtype if outs else None)
    reduction, dtype, warning = recipe_for(elements, *options)
    out_formats = tuple([out.format for out in outs])
    program, dtypes = program_of(definition_of(reduction), layout.format, dtype, length >= 2**31, out_formats)
    allocations = [allocation_for(out, shape, dense_strides(shape), each) for out, each in zip_longest(outs, dtypes)]
    if not elements.outputs:
        return Executable(Plan(()), layout.device, card.caps, allocations, (), warning)

    along, kept = axes_along(layout, allocations, dim)
    of_outputs = [out.misalignment for out in outs] or [0] * len(allocations)
    problem = ScanProblem(program, along, kept, (layout.misalignment, *of_outputs), reverse, is_exact)
    scalars = parameter_words(parameters_of(reduction), dtype) if program.parameters else ()
    return Executable(plan_scan(problem, card), layout.device, card.caps, allocations, scalars, warning, problem)
