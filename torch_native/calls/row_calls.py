"""What all row programs share: a formula and tensors in, a problem out."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from math import prod
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_native.calls.declaration import Call
from torch_native.calls.tensors import Layout, as_index, card_for, dense_strides, describe, wrap_dim
from torch_native.drivers.cache import planned
from torch_native.drivers.row_programs import plan_rows
from torch_native.errors import Declined
from torch_native.expressions import formats, rows
from torch_native.expressions.formats import COMPLEX, FLOATS, READABLE, Format
from torch_native.expressions.reduction import is_parameter, parameter, parameter_words
from torch_native.plans.axes import Axis, merge, volume
from torch_native.plans.plan import Plan
from torch_native.plans.problems import RowProblem
from torch_native.plans.row_programs import Input, Kind, RowProgram
from torch_native.runtime.executable import Allocation, Executable

Formula = Callable[..., Any]  # from `Value`s, by keyword, to that of each result


class Operand(NamedTuple):
    kind: Kind
    tensor: Tensor | None  # if it is None, the formula's default holds
    dtype: torch.dtype | None = None  # its elements are cast to this first


class Float64(float):
    """A number that keeps its precision even if no tensor has as much."""


class Result(NamedTuple):
    kind: Kind
    dtype: torch.dtype
    shape: Sequence[int]
    strides: Sequence[int] | None = None  # by default it is contiguous
    updates: Tensor | None = None  # an input that it is stored in


class Channels(NamedTuple):
    """The rows of a norm over channels, whose input is taken as (batch, groups, channels of a group, ...).

    Of the other tensors, a vector has an element for each channel, and a per-row matrix one for each sample and group.
    """

    groups: int
    dims: tuple[int, ...]  # of that shape, which a row spans
    joined: tuple[int, ...] | None  # along which rows share their reductions, and keep their bits in any batch

    def shape(self, first: Layout) -> tuple[int, ...]:
        return first.shape[0], self.groups, first.shape[1] // self.groups, *first.shape[2:]

    def strides(self, tensor: Layout | Allocation, item: int, kind: Kind, shape: Sequence[int]) -> list[int]:
        own = tensor.strides
        if kind is Kind.FULL:
            own = own[0], own[1] * shape[2], *own[1:]
        elif len(own) == 1:
            own = 0, own[0] * shape[2], own[0]
        return [stride * item for stride in own] + [0] * (len(shape) - len(own))


def row_call(
    formula: Formula, dims: Sequence[int] | Channels, results: Sequence[Result | None], **arguments: Any
) -> Call:
    """A formula over the rows that `dims` span in the first argument, which is a full `Operand`.

    Any other argument is an `Operand` too, an int or a float to be passed at run time, or else is compiled in. A
    result that is None is not computed. Those that update an input come last, and are not returned.
    """
    operands = {name: each for name, each in arguments.items() if isinstance(each, Operand) and each.tensor is not None}
    numbers = {name: each for name, each in arguments.items() if is_parameter(each)}
    options = [
        (name, each) for name, each in arguments.items() if not isinstance(each, Operand) and name not in numbers
    ]
    layouts = tuple([describe(operand.tensor) for operand in operands.values()])  # type: ignore[arg-type]
    roles = zip(operands.items(), layouts, strict=True)
    signature = _Signature(
        formula,
        tuple(
            [(name, kind, layout.format, dtype or layout.format.dtype) for (name, (kind, _, dtype)), layout in roles]
        ),
        tuple([(name, _kind_of(number)) for name, number in numbers.items()]),
        tuple(options),
        tuple([result and (result.kind, result.dtype) for result in results]),
        frozenset(
            at for at, result in enumerate(results) if result and 0 in result.shape and isinstance(dims, Channels)
        ),
    )
    allocations = tuple([_allocation(result) for result in results if result])
    numbering, updated = iter(range(len(results))), [result.updates for result in results if result]
    return Call(
        planned(_plan, signature, dims if isinstance(dims, Channels) else tuple(dims), layouts, allocations),
        [operand.tensor for operand in operands.values()],  # type: ignore[misc]
        updated if any(each is not None for each in updated) else None,
        scalars=parameter_words(list(numbers.values()), signature.precision),
        results=[result and next(numbering) for result in results if not result or result.updates is None],
    )


def floating_dtype(*tensors: Any) -> torch.dtype:
    """The dtype that all of these have. The first is not None."""
    dtypes = {describe(tensor).format.dtype for tensor in tensors[:1] + tuple(x for x in tensors[1:] if x is not None)}
    if len(dtypes) > 1 or not dtypes <= FLOATS:
        raise Declined(f"there is no kernel for {' with '.join(sorted(map(str, dtypes)))}")
    return dtypes.pop()


def autocast_dtype(input: Any) -> torch.dtype | None:
    """float32, if CUDA autocast would cast this input to it."""
    is_cast = torch.is_autocast_enabled() and isinstance(input, Tensor) and input.is_cuda and input.is_floating_point()
    return torch.float32 if is_cast and input.dtype != torch.float64 else None


def cast_to(dtype: torch.dtype | None, *tensors: Tensor | None) -> list[Tensor]:
    """Those that autocast would cast to this dtype, if there is one. Torch then saves the copies in their place."""
    return [each for each in tensors if dtype and each is not None and each.dtype != dtype]


def one_dim(input: Tensor, dim: Any) -> tuple[int, ...]:
    """A 0-d tensor is one row with no dims."""
    rank = len(describe(input).shape)
    wrapped = wrap_dim(as_index(dim), rank or 1)
    return (wrapped,) if rank else ()


def last_dims(input: Tensor, shape: Any, *per_column: Tensor | None) -> range:
    """Those that a norm's `normalized_shape` stands for."""
    if not isinstance(shape, list | tuple) or not shape:
        raise Declined("the normalized shape is not a list of at least one extent")
    shape, whole = tuple(map(as_index, shape)), describe(input).shape
    if whole[-len(shape) :] != shape or any(describe(each).shape != shape for each in per_column if each is not None):
        raise Declined(f"a tensor does not have the normalized shape {list(shape)}")
    return range(len(whole) - len(shape), len(whole))


def as_real(number: Any) -> float:
    if not isinstance(number, Real):
        raise Declined(f"{type(number).__name__} is not a real number")
    return float(number)


def gradient_results(gradient: Tensor, mask: Sequence[bool], x: Tensor, *per_column: Any) -> list[Result | None]:
    """The gradients of a norm's input and of its weights, where the mask asks for them."""
    floating_dtype(gradient)
    kinds = [Kind.FULL] + [Kind.COLUMN] * len(per_column)
    if gradient.shape != x.shape or len(mask) != len(kinds):
        raise Declined("the gradient or the mask does not fit the input")
    wanted = zip(mask, kinds, (x, *per_column), strict=True)
    return [Result(kind, floating_dtype(like), like.shape) if is_on else None for is_on, kind, like in wanted]


def per_row_shape(shape: Sequence[int], dims: Sequence[int]) -> list[int]:
    return [1 if dim in dims else extent for dim, extent in enumerate(shape)]


class _Signature(NamedTuple):
    """All that a program depends on."""

    formula: Formula
    tensors: tuple[tuple[str, Kind, Format, torch.dtype], ...]  # each is read as that dtype
    numbers: tuple[tuple[str, type], ...]
    options: tuple[tuple[str, Hashable], ...]
    results: tuple[tuple[Kind, torch.dtype] | None, ...]
    placeholders: frozenset[int]  # the results that a norm over channels has to return empty

    @property
    def precision(self) -> torch.dtype:
        """That of float parameters."""
        reads_float64 = any(dtype == torch.float64 for *_, dtype in self.tensors)
        return torch.float64 if reads_float64 or any(kind is Float64 for _, kind in self.numbers) else torch.float32


def _kind_of(number: float) -> type:
    return int if isinstance(number, int) else Float64 if isinstance(number, Float64) else float


def _allocation(result: Result) -> Allocation:
    return Allocation(tuple(result.shape), tuple(result.strides or dense_strides(result.shape)), result.dtype)


@lru_cache(maxsize=1024)
def _program(signature: _Signature) -> RowProgram:
    arguments: dict[str, Any] = dict(signature.options)
    for number, (name, _, source, dtype) in enumerate(signature.tensors):
        if source.dtype not in READABLE - COMPLEX:
            raise Declined(f"there is no kernel that reads {source.dtype}")
        arguments[name] = formats.read(source, dtype, number)
    for number, (name, kind) in enumerate(signature.numbers):
        arguments[name] = parameter(number, kind, signature.precision)
    values = signature.formula(**arguments)
    values = values if isinstance(values, tuple | list) else [values]
    values = [None if at in signature.placeholders else value for at, value in enumerate(values)]
    outputs = [rows.Output(*result, value) for result, value in zip(signature.results, values, strict=True) if result]
    inputs = [Input(kind, source.dtype.itemsize) for _, kind, source, _ in signature.tensors]
    return rows.trace(inputs, len(signature.numbers), outputs)


def _strides(
    tensor: Layout | Allocation, item: int, kind: Kind, shape: Sequence[int], dims: Sequence[int]
) -> list[int]:
    """A tensor's strides along each dim of the full shape, in bytes. Its own dims of extent 1 do not count."""
    spanned = {Kind.FULL: range(len(shape)), Kind.ROW: set(range(len(shape))) - set(dims), Kind.COLUMN: dims}.get(
        kind, ()
    )
    long = [dim for dim in sorted(spanned) if shape[dim] != 1]
    extents = [shape[dim] for dim in long]
    strides = [stride for extent, stride in zip(tensor.shape, tensor.strides, strict=True) if extent != 1]
    own = [extent for extent in tensor.shape if extent != 1]
    aligned = list(zip(range(len(shape) - len(tensor.shape), len(shape)), tensor.shape, strict=True))
    if own == extents:
        pass
    elif len(tensor.shape) <= len(shape) and all(n == 1 or (dim in long and n == shape[dim]) for dim, n in aligned):
        long = [dim for dim, extent in aligned if extent != 1]  # it is broadcast
    elif prod(own) == prod(extents) and strides == list(dense_strides(own)):
        strides = list(dense_strides(extents))  # it is another view of the same rows
    else:
        raise Declined(f"a tensor of shape {list(tensor.shape)} is not {kind.value} beside one of {list(shape)}")
    found = dict(zip(long, strides, strict=True))
    return [found.get(dim, 0) * item for dim in range(len(shape))]


def _plan(
    signature: _Signature,
    view: tuple[int, ...] | Channels,
    layouts: tuple[Layout, ...],
    allocations: tuple[Allocation, ...],
) -> Executable:
    card, shape, device = card_for(*layouts), layouts[0].shape, layouts[0].device
    kinds = [kind for _, kind, _, _ in signature.tensors] + [result[0] for result in signature.results if result]
    items = [layout.format.dtype.itemsize for layout in layouts] + [each.dtype.itemsize for each in allocations]
    tensors: list[Any] = [*layouts, *allocations]
    if isinstance(view, Channels):
        shape, dims, joined, strides_of = view.shape(layouts[0]), view.dims, view.joined, view.strides
    else:
        dims, joined, strides_of = view, None, partial(_strides, dims=view)
    strides = list(map(partial(strides_of, shape=shape), tensors, items, kinds))
    if all(0 in allocation.shape for allocation in allocations):
        return Executable(Plan(()), device, card.caps, allocations)

    def axes(chosen: Sequence[int]) -> tuple[Axis, ...]:
        found = [Axis(shape[dim], strides[0][dim], tuple([own[dim] for own in strides])) for dim in reversed(chosen)]
        if any(not axis.extent for axis in found):
            return (Axis(0, 0, (0,) * len(strides)),)
        return merge(found) or (Axis(1, 0, (0,) * len(strides)),)

    misalignments = tuple([layout.misalignment for layout in layouts]) + (0,) * len(allocations)
    together, kept = axes(joined or ()), axes([dim for dim in range(len(shape)) if dim not in (*dims, *(joined or ()))])
    row_axes = tuple([axis for axis in together + kept if axis.extent != 1]) or kept
    problem = RowProblem(
        _program(signature), row_axes, axes(dims), misalignments, 0 if joined is None else volume(together)
    )
    return Executable(plan_rows(problem, card), device, card.caps, allocations)
