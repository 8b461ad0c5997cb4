"""`amax`, `amin`, `aminmax`, `argmax`, `argmin`, `max` and `min`."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_native.dispatch.arguments import Args, Kwargs
from torch_native.dispatch.call import Call
from torch_native.dispatch.overloads import overloads
from torch_native.dispatch.routing import declare
from torch_native.errors import Declined, Unfused
from torch_native.ir.formats import FLOATS, SIGNED
from torch_native.ir.functions import isnan, maximum, minimum
from torch_native.ir.monoids import Max, Min, Pair, range_of
from torch_native.ir.reduction import Reduction
from torch_native.ir.values import Value, where
from torch_native.ops.arguments import DimArgument, as_index, as_one_dim
from torch_native.ops.outputs import Out
from torch_native.ops.reductions.problem import Elements, Recipe, reduction_call, reduction_examples

ORDERED = FLOATS | SIGNED | {torch.uint8, torch.bool}


class MinMax(Reduction):
    @property
    def fields(self) -> tuple[torch.dtype, ...]:
        return self.compute_dtype, self.compute_dtype

    @property
    def outputs(self) -> tuple[torch.dtype, ...]:
        return self.dtype, self.dtype

    def identity(self) -> tuple[float, float]:
        lowest, highest = range_of(self.compute_dtype)
        return highest, lowest

    def load(self, x: Value) -> Pair:
        return x, x

    def combine(self, a: Pair, b: Pair) -> Pair:
        return minimum(a[0], b[0]), maximum(a[1], b[1])


@dataclass
class ArgExtreme(Reduction):
    """The extreme so far, and the first index that has its bits."""

    largest: bool

    @property
    def fields(self) -> tuple[torch.dtype, ...]:
        return self.compute_dtype, self.index_dtype

    @property
    def outputs(self) -> tuple[torch.dtype, ...]:
        return (torch.int64,)

    def identity(self) -> tuple[float, float]:
        lowest, highest = range_of(self.compute_dtype)
        _, last_index = range_of(self.index_dtype)
        return lowest if self.largest else highest, last_index

    def load(self, x: Value, index: Value) -> Pair:
        # Equal values must have equal bits. Adding turns -0.0 into 0.0, and in float32 every NaN into one.
        return where(isnan(x), math.nan, x + 0) if x.dtype == torch.float64 else x + 0, index

    def combine(self, a: Pair, b: Pair) -> Pair:
        best = (maximum if self.largest else minimum)(a[0], b[0])
        bits = torch.int64 if best.dtype.itemsize == 8 else torch.int32
        a_has_it = a[0].view(bits) == best.view(bits)
        b_has_it = b[0].view(bits) == best.view(bits)
        return best, where(a_has_it & (~b_has_it | (a[1] < b[1])), a[1], b[1])

    def project(self, best: Pair) -> Value | Pair:
        _, index = best
        return index


class ExtremeElement(ArgExtreme):
    """The element at that index too. Keeping the sign of a zero takes more comparisons."""

    @property
    def outputs(self) -> tuple[torch.dtype, ...]:
        return self.dtype, torch.int64

    def load(self, x: Value, index: Value) -> Pair:
        return x, index

    def combine(self, a: Pair, b: Pair) -> Pair:
        def outdoes(later: Value, earlier: Value) -> Value:
            return ~(later <= earlier if self.largest else later >= earlier) & ~isnan(earlier)

        # Inside a thread the order is known when compiling, so only one of these is computed.
        keeps_a = where(a[1] < b[1], ~outdoes(b[0], a[0]), outdoes(a[0], b[0]))
        return where(keeps_a, a[0], b[0]), where(keeps_a, a[1], b[1])

    def project(self, best: Pair) -> Pair:
        return best


def _extreme(elements: Elements, kind: type[Reduction], *options: bool) -> Recipe:
    reduction = kind(*options)
    if not elements.count:
        raise Declined("an empty dim has no extreme")
    if elements.dtype not in ORDERED or (elements.dtype == torch.bool and kind is ArgExtreme):
        raise Declined(f"{elements.dtype} has no order here")
    return Recipe(reduction, elements.dtype)


@declare(torch.amax, overloads("amax", "amax.out"), reduction_examples)
def amax(input: Tensor, dim: DimArgument = (), keepdim: bool = False, *, out: Tensor | None = None) -> Call:
    """`torch.amax`."""
    return reduction_call(_extreme, input, dim, keepdim, out, Max)


@declare(torch.amin, overloads("amin", "amin.out"), reduction_examples)
def amin(input: Tensor, dim: DimArgument = (), keepdim: bool = False, *, out: Tensor | None = None) -> Call:
    """`torch.amin`."""
    return reduction_call(_extreme, input, dim, keepdim, out, Min)


@declare(torch.aminmax, overloads("aminmax", "aminmax.out"), reduction_examples, result_type=torch.return_types.aminmax)
def aminmax(
    input: Tensor, *, dim: int | None = None, keepdim: bool = False, out: tuple[Tensor, Tensor] | None = None
) -> Call:
    """`torch.aminmax`, in one pass."""
    return reduction_call(_extreme, input, as_one_dim(dim), keepdim, out, MinMax)


@declare(torch.argmax, overloads("argmax", "argmax.out"), reduction_examples)
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False, *, out: Tensor | None = None) -> Call:
    """`torch.argmax`: the index of the first NaN, or else of the first maximum."""
    return reduction_call(_extreme, input, as_one_dim(dim), keepdim, out, ArgExtreme, True)


@declare(torch.argmin, overloads("argmin", "argmin.out"), reduction_examples)
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False, *, out: Tensor | None = None) -> Call:
    """`torch.argmin`: the index of the first NaN, or else of the first minimum."""
    return reduction_call(_extreme, input, as_one_dim(dim), keepdim, out, ArgExtreme, False)


def _whole_or_along(
    input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False, other: Tensor | None = None
) -> tuple[Args, Kwargs]:
    """The arguments of `max` or `min`, as an overload takes them."""
    if isinstance(dim, Tensor) or other is not None:
        raise Unfused("it compares two tensors")
    if dim is None and keepdim:
        raise Declined("it has keepdim, but no dim")
    return (input,) if dim is None else (input, dim, keepdim), {}


def _call(
    largest: bool, input: Tensor, dim: int | Tensor | None, keepdim: bool, other: Tensor | None, out: Out
) -> Call:
    _whole_or_along(input, dim, keepdim, other)
    if dim is None:
        return reduction_call(_extreme, input, None, keepdim, out, Max if largest else Min)
    return reduction_call(_extreme, input, as_index(dim), keepdim, out, ExtremeElement, largest)


@declare(
    torch.max,
    overloads("max", "max.dim", "max.dim_max", "max.unary_out"),
    reduction_examples,
    result_type=torch.return_types.max,
    to_schema=_whole_or_along,
)
def max(
    input: Tensor,
    dim: int | Tensor | None = None,
    keepdim: bool = False,
    *,
    other: Tensor | None = None,
    out: Out = None,
) -> Call:
    """`torch.max`, of everything or along a dim with the indices. That of two tensors is torch's."""
    return _call(True, input, dim, keepdim, other, out)


@declare(
    torch.min,
    overloads("min", "min.dim", "min.dim_min", "min.unary_out"),
    reduction_examples,
    result_type=torch.return_types.min,
    to_schema=_whole_or_along,
)
def min(
    input: Tensor,
    dim: int | Tensor | None = None,
    keepdim: bool = False,
    *,
    other: Tensor | None = None,
    out: Out = None,
) -> Call:
    """`torch.min`, of everything or along a dim with the indices. That of two tensors is torch's."""
    return _call(False, input, dim, keepdim, other, out)
