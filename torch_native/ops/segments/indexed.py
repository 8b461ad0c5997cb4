"""`index_add`, `index_reduce`, `scatter_add` and `scatter_reduce`: segments, once the index is sorted."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from torch_native.dispatch.arguments import Args, Kwargs
from torch_native.dispatch.call import Call
from torch_native.dispatch.declaration import OPS, Examples
from torch_native.dispatch.overloads import Overload
from torch_native.dispatch.routing import declare
from torch_native.errors import Declined, Overlapping, Unfused
from torch_native.ir.formats import FLOATS
from torch_native.ir.problems import Grouping
from torch_native.ir.reduction import Reduction
from torch_native.ops.arguments import as_index, wrap_dim
from torch_native.ops.examples import ragged
from torch_native.ops.layouts import Layout, card_for, describe
from torch_native.ops.outputs import overlaps, overlaps_any
from torch_native.ops.reductions.extremes import ORDERED
from torch_native.ops.segments.named import OntoBase, ScaledOntoBase, checked_name
from torch_native.ops.segments.problem import Segments, plan_reduced
from torch_native.planning.cache import planned
from torch_native.planning.sort.driver import is_worth_a_sort
from torch_native.runtime.executable import Executable


class _Update(NamedTuple):
    name: str = "sum"
    includes_base: bool = True
    alpha: float = 1

    def reduction(self, dtype: torch.dtype) -> Reduction:
        is_float = dtype in FLOATS
        if (
            dtype not in ORDERED
            or (dtype == torch.bool and self != _Update())
            or (self.name == "mean" and not is_float)
        ):
            raise Unfused(f"it has no {self.name} of {dtype}")
        if self.alpha == 1:
            return OntoBase(self.name, self.includes_base)
        if is_float:
            return ScaledOntoBase(self.name, self.includes_base, self.alpha * 1.0)
        if not isinstance(self.alpha, int) or not torch.iinfo(dtype).min <= self.alpha <= torch.iinfo(dtype).max:
            raise Unfused("alpha is not a value of the dtype")
        return ScaledOntoBase(self.name, self.includes_base, int(self.alpha))


def _adding(alpha: object) -> _Update:
    if not isinstance(alpha, int | float):
        raise Unfused("alpha is neither an int nor a float")
    return _Update(alpha=alpha)


def _reducing(name: object, include_self: object) -> _Update:
    if type(include_self) is not bool:
        raise Declined("include_self is not a bool")
    return _Update(checked_name(name), include_self)


def _reducing_slices(name: object, include_self: object) -> _Update:
    if name not in ("prod", "mean", "amax", "amin"):
        raise Declined(f"there is no index_reduce with {name!r}")
    return _reducing(name, include_self)


def _with_a_dim(layout: Layout) -> Layout:
    return layout if layout.shape else layout._replace(shape=(1,), strides=(1,))


def _without(shape: tuple[int, ...], dim: int) -> tuple[int, ...]:
    return *shape[:dim], *shape[dim + 1 :]


# These two take the base, the dim, the index and the source. They return what is read, and its segments.
Arrange = Callable[[Layout, int, Layout, Layout], tuple[Layout, Segments]]


def _by_slices(base: Layout, dim: int, index: Layout, source: Layout) -> tuple[Layout, Segments]:
    """Each slice of the source has an index."""
    if len(source.shape) != len(base.shape) or len(index.shape) > 1:
        raise Declined("the source or the index has too many dims or too few")
    base, index, source = map(_with_a_dim, (base, index, source))
    if _without(source.shape, dim) != _without(base.shape, dim) or source.shape[dim] != index.shape[0]:
        raise Declined("the source does not fit the input and the index")
    return source, Segments.along(Grouping.INDEX, index, dim, len(base.shape), base.shape[dim])


def _by_elements(base: Layout, dim: int, index: Layout, source: Layout) -> tuple[Layout, Segments]:
    """Each element has an index. Columns along which that is expanded share one sort."""
    base, index, source = map(_with_a_dim, (base, index, source))
    if 0 in index.shape:
        raise Unfused("there is nothing to scatter")
    if not len(base.shape) == len(index.shape) == len(source.shape):
        raise Declined("the input, the index and the source differ in their dims")
    if any(own > extent for own, extent in zip(index.shape, source.shape, strict=True)):
        raise Declined("the index is larger than the source")
    if _without(index.shape, dim) != _without(base.shape, dim):
        raise Unfused("the index does not cover the other dims of the input")
    return source._replace(shape=tuple(index.shape)), Segments(Grouping.INDEX, index, dim, base.shape[dim])


def _plan(
    arrange: Arrange,
    base: Layout,
    dim: int,
    index: Layout,
    source: Layout,
    out: Layout | None,
    in_place: bool,
    *update: object,
) -> Executable:
    """It takes the fields of an `_Update` one by one, so that the plan cache tells an int from a float."""
    if source.format.dtype != base.format.dtype:
        raise Unfused("the source has another dtype")  # which autocast may mend
    if 0 in base.shape:
        raise Unfused("there is nothing to update")
    if out and not base.shape and out.shape:
        raise Unfused("`out` has to lose its dims")
    read, segments = arrange(base, wrap_dim(dim, len(base.shape) or 1), index, source)
    reduction = _Update._make(update).reduction(base.format.dtype)
    executable = plan_reduced(reduction, read, segments, _with_a_dim(base), out and _with_a_dim(out), in_place)
    if not base.shape:
        executable.allocations = [each._replace(shape=(), strides=()) for each in executable.allocations]
    return executable


def _call(
    arrange: Arrange, input: Tensor, dim: int, index: Tensor, source: Tensor, update: _Update, out: Tensor | None
) -> Call:
    """An `out` that is the input is updated in place."""
    layouts = describe(input), as_index(dim), describe(index), describe(source)
    executable = planned(_plan, arrange, *layouts, None if out is None else describe(out), out is input, *update)
    if out is None:
        return Call(executable, [source, index, input])
    if overlaps_any([out], executable.allocations, (source, index)):
        raise Overlapping("the result overlaps the source or the index")
    if out is not input and overlaps(out, executable.allocations[0], input):
        return _call(arrange, input.clone(), dim, index, source, update, out)
    return Call(executable, [source, index, input], [out])


def _under_enable(
    name: str, input: Tensor, dim: int, index: Tensor, source: Tensor, *args: object, **kwargs: object
) -> Call:
    layout = describe(index)
    keys = prod([extent for extent, stride in zip(layout.shape, layout.strides, strict=True) if stride])
    elements = (index if name.startswith("scatter") else source).numel()
    is_scattered_sum = name.startswith("scatter") and args in ((), ("sum",), ("mean",))
    pays = is_worth_a_sort(keys, elements, source.itemsize, is_scattered_sum, card_for(layout))
    if not pays and not torch.are_deterministic_algorithms_enabled():
        raise Unfused("ATen's atomics are faster")
    return OPS[name].prepare(input, dim, index, source, *args, **kwargs)


def _registered(name: str, *args: object, **kwargs: object) -> Tensor:
    result: Tensor = getattr(torch.ops.torch_native, name)(*args, **kwargs)
    return result


def _overloads(name: str, *variants: str) -> list[Overload]:
    functional = partial(_registered, name.removesuffix("_")) if name.endswith("_") else None
    under_enable = partial(_under_enable, name)
    return [Overload(name + each, functional=functional, prepare_override=under_enable) for each in variants]


def _index_examples(*reduce: str) -> Examples:
    def examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
        for source, index, count in ragged(dtype):
            yield (source.new_empty(count, source.size(1)), 0, index, source, *reduce), {}

    return examples


# A scatter with an expanded index has the kernels of these examples too.
@declare(Tensor.index_add_, _overloads("index_add_", ""), _index_examples())
def index_add_(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Call:
    """`Tensor.index_add_`. Slices that no index names are neither read nor written."""
    return _call(_by_slices, input, dim, index, source, _adding(alpha), input)


@declare(torch.index_add, _overloads("index_add", "", ".out"), _index_examples(), parts=[index_add_])
def index_add(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1, out: Tensor | None = None
) -> Call:
    """`torch.index_add`, with no atomics."""
    return _call(_by_slices, input, dim, index, source, _adding(alpha), out)


@declare(Tensor.index_reduce_, _overloads("index_reduce_", ""), _index_examples("amax"))
def index_reduce_(
    input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Call:
    """`Tensor.index_reduce_`."""
    return _call(_by_slices, input, dim, index, source, _reducing_slices(reduce, include_self), input)


@declare(torch.index_reduce, _overloads("index_reduce", "", ".out"), _index_examples("amax"), parts=[index_reduce_])
def index_reduce(
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
    out: Tensor | None = None,
) -> Call:
    """`torch.index_reduce`, with no atomics."""
    return _call(_by_slices, input, dim, index, source, _reducing_slices(reduce, include_self), out)


@declare(Tensor.scatter_add_, _overloads("scatter_add_", ""))
def scatter_add_(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Call:
    """`Tensor.scatter_add_`."""
    return _call(_by_elements, input, dim, index, src, _Update(), input)


@declare(torch.scatter_add, _overloads("scatter_add", "", ".out"), parts=[scatter_add_])
def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor, *, out: Tensor | None = None) -> Call:
    """`torch.scatter_add`, with no atomics. It is fast where the index is expanded along the rows."""
    return _call(_by_elements, input, dim, index, src, _Update(), out)


@declare(Tensor.scatter_reduce_, _overloads("scatter_reduce_", ".two"))
def scatter_reduce_(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Call:
    """`Tensor.scatter_reduce_`."""
    return _call(_by_elements, input, dim, index, src, _reducing(reduce, include_self), input)


@declare(torch.scatter_reduce, _overloads("scatter_reduce", ".two", ".two_out"), parts=[scatter_reduce_])
def scatter_reduce(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
    out: Tensor | None = None,
) -> Call:
    """`torch.scatter_reduce`, with no atomics."""
    return _call(_by_elements, input, dim, index, src, _reducing(reduce, include_self), out)
