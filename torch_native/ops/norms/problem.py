"""What all row programs share: a formula, a domain and tensors in, a problem out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from torch_native.dispatch.call import Call
from torch_native.errors import Declined
from torch_native.ir import formats
from torch_native.ir.domain import Dims, Domain, dense_strides
from torch_native.ir.formats import COMPLEX, READABLE, Format
from torch_native.ir.parameters import is_parameter, parameter, parameter_words
from torch_native.ir.plan import Plan
from torch_native.ir.problems import RowProblem
from torch_native.ir.row_programs import Input, Kind, RowProgram
from torch_native.ir.row_tracer import Output, trace_rows
from torch_native.ir.values import Value
from torch_native.ops.layouts import Layout, card_for, describe
from torch_native.planning.cache import planned
from torch_native.planning.rows.driver import plan_rows
from torch_native.runtime.executable import Allocation, Executable

Formula = Callable[..., Value | Sequence[Value | None]]  # from `Value`s, by keyword, to that of each result


class Operand(NamedTuple):
    tensor: Tensor | None  # if it is None, the formula's default holds
    dims: Dims  # of the domain, which its elements run along
    dtype: torch.dtype | None = None  # they are cast to this first


class Result(NamedTuple):
    dims: Dims | None  # None for a result with no elements, which only stands in a place that torch's op has
    dtype: torch.dtype
    shape: Sequence[int]
    strides: Sequence[int] | None = None  # by default it is contiguous
    updates: Tensor | None = None  # an input that it is stored in


class Float64(NamedTuple):
    """A number that keeps its precision even if no tensor has as much."""

    value: float


def row_call(formula: Formula, domain: Domain, results: Sequence[Result | None], **arguments: object) -> Call:
    """A formula over the rows of a domain. Its first argument is a full `Operand`.

    Any other argument is an `Operand` too, an int or a float to be passed at run time, or else is compiled in. A
    result that is None is not computed. Those that update an input come last, and are not returned.
    """
    inputs = []
    placed: list[tuple[Layout, Dims]] = []
    reads = []
    numbers: list[float] = []
    number_types: list[tuple[str, type]] = []
    options = []
    for name, argument in arguments.items():
        if isinstance(argument, Operand):
            if argument.tensor is not None:
                layout = describe(argument.tensor)
                inputs.append(argument.tensor)
                placed.append((layout, argument.dims))
                reads.append(_Read(name, domain.kind_of(argument.dims), layout.format, argument.dtype))
        elif isinstance(argument, Float64):
            numbers.append(argument.value)
            number_types.append((name, Float64))
        elif is_parameter(argument):
            numbers.append(argument)
            number_types.append((name, int if isinstance(argument, int) else float))
        else:
            options.append((name, argument))

    writes: list[_Write | None] = []
    allocations: list[tuple[Allocation, Dims | None]] = []
    updated = []
    returned: list[int | None] = []
    for result in results:
        if result is None:
            writes.append(None)
            returned.append(None)
            continue
        if result.updates is None:
            returned.append(len(allocations))
        updated.append(result.updates)
        writes.append(_Write(None if result.dims is None else domain.kind_of(result.dims), result.dtype))
        strides = result.strides or dense_strides(result.shape)
        allocations.append((Allocation(tuple(result.shape), tuple(strides), result.dtype), result.dims))

    signature = _Signature(formula, tuple(reads), tuple(number_types), tuple(options), tuple(writes))
    return Call(
        planned(_plan, signature, domain, tuple(placed), tuple(allocations)),
        inputs,
        updated if any(each is not None for each in updated) else None,
        scalars=parameter_words(numbers, signature.precision) if numbers else (),
        results=returned,
    )


class _Read(NamedTuple):
    name: str
    kind: Kind
    source: Format
    cast_to: torch.dtype | None

    @property
    def dtype(self) -> torch.dtype:
        return self.cast_to or self.source.dtype


class _Write(NamedTuple):
    kind: Kind | None  # None if it has no elements
    dtype: torch.dtype


class _Signature(NamedTuple):
    """All that a program depends on."""

    formula: Formula
    reads: tuple[_Read, ...]
    numbers: tuple[tuple[str, type], ...]
    options: tuple[tuple[str, object], ...]
    writes: tuple[_Write | None, ...]

    @property
    def precision(self) -> torch.dtype:
        """That of float parameters."""
        reads_float64 = any(read.dtype == torch.float64 for read in self.reads)
        return torch.float64 if reads_float64 or any(kind is Float64 for _, kind in self.numbers) else torch.float32


@lru_cache(maxsize=1024)
def _program(signature: _Signature) -> RowProgram:
    arguments = dict(signature.options)
    for number, read in enumerate(signature.reads):
        if read.source.dtype not in READABLE - COMPLEX:
            raise Declined(f"there is no kernel that reads {read.source.dtype}")
        arguments[read.name] = formats.read(read.source, read.dtype, number)
    for number, (name, kind) in enumerate(signature.numbers):
        arguments[name] = parameter(number, kind, signature.precision)
    returned = signature.formula(**arguments)
    values = [returned] if isinstance(returned, Value) else returned

    outputs = []
    for write, value in zip(signature.writes, values, strict=True):
        if write:
            outputs.append(Output(write.kind, write.dtype, value) if write.kind and value is not None else None)
    inputs = [Input(read.kind, read.source.dtype.itemsize) for read in signature.reads]
    return trace_rows(inputs, len(signature.numbers), outputs)


def _plan(
    signature: _Signature,
    domain: Domain,
    inputs: tuple[tuple[Layout, Dims], ...],
    outputs: tuple[tuple[Allocation, Dims | None], ...],
) -> Executable:
    layouts = [layout for layout, _ in inputs]
    allocations = [allocation for allocation, _ in outputs]
    card = card_for(*layouts)
    strides = [domain.strides_of(each.shape, each.strides, each.format.dtype.itemsize, dims) for each, dims in inputs]
    for (shape, own, dtype), dims in outputs:
        strides.append([0] * len(domain.shape) if dims is None else domain.strides_of(shape, own, dtype.itemsize, dims))
    if all(0 in allocation.shape for allocation in allocations):
        return Executable(Plan(()), layouts[0].device, card.caps, allocations)

    rows = domain.axes(domain.kept, strides)
    joined = domain.volume(domain.joined) if domain.joined else 0
    if joined > 1:  # they are neighbours among the rows
        rows = domain.axes(domain.joined, strides) + tuple([axis for axis in rows if axis.extent != 1])
    misalignments = tuple([layout.misalignment for layout in layouts]) + (0,) * len(allocations)
    problem = RowProblem(_program(signature), rows, domain.axes(domain.per_column, strides), misalignments, joined)
    return Executable(plan_rows(problem, card), layouts[0].device, card.caps, allocations, problem=problem)
