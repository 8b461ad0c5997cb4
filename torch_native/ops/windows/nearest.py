"""Nearest upsampling."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from torch_native.dispatch.arguments import Args, Kwargs, autocast_dtype
from torch_native.dispatch.call import Call
from torch_native.dispatch.declaration import Route
from torch_native.dispatch.overloads import overloads
from torch_native.dispatch.routing import declare
from torch_native.errors import Declined, Unfused
from torch_native.ir.formats import FLOATS
from torch_native.ir.monoids import Sum
from torch_native.ir.reduction import Reduction
from torch_native.ir.symbols import pinned
from torch_native.ir.values import Value
from torch_native.ops.arguments import as_indices, as_real
from torch_native.ops.examples import feature_maps
from torch_native.ops.layouts import Layout, dim_order_for
from torch_native.ops.windows.problem import Gather, Sizes, plan_gather, planes_of, require_floats, sizes_of
from torch_native.ops.windows.spans import Nearest
from torch_native.planning.cache import planned
from torch_native.runtime.executable import Executable

Factors = tuple[float | None, ...]

_CENTRES = {"nearest": 0.0, "nearest-exact": 0.5}


class OnlyTap(Reduction):
    def identity(self) -> float:
        return 0

    def combine(self, nothing: Value, tap: Value) -> Value:
        return tap


def _plan(
    x: Layout, lengths: Sequence[int], size: Sequence[int], factors: Factors, mode: str, is_backward: bool
) -> Executable:
    """The sizes and the factors are for one dim or for two."""
    rank = len(size)
    if len(x.shape) != 4:
        raise Declined("the input is not a batch")
    if is_backward or x.format.dtype != torch.uint8:
        require_floats(x)
    dims = [(1, 1, None), *zip(lengths, size, factors, strict=True)][-2:]
    spans = [Nearest.of(*dim, _CENTRES[mode]) for dim in dims]
    order = dim_order_for(x) if rank == 2 else range(3, -1, -1)
    return plan_gather(Gather(Sum() if is_backward else OnlyTap(), spans, order, is_backward), [x], (), rank)


def _forward_call(input: Tensor, size: tuple[int, ...], factors: Factors, mode: str) -> Call:
    x = planes_of(input, len(size))
    return Call(planned(_plan, x, tuple(x.shape[-len(size) :]), size, factors, mode, False), [input])


def _backward_examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for x in feature_maps(dtype):
        if x.size(-1) % 2 == 0:
            yield (x, x.shape[2:], (*x.shape[:2], x.size(2) // 2, x.size(3) // 2)), {}


def _declare_parts(name: str, mode: str, rank: int) -> list[Callable[..., object]]:
    """ATen's two ops. The factors that they take last may be left out."""

    def checked(size: Sequence[int], factors: Factors) -> tuple[tuple[int, ...], Factors]:
        if len(size) != rank:
            raise Declined("the size does not fit the dims")
        return as_indices(size), (*factors, None, None)[:rank]

    @declare(getattr(torch.ops.aten, name), overloads(name), name=name)
    def _forward(input: Tensor, size: Sequence[int], *factors: float | None) -> Call:
        return _forward_call(input, *checked(size, factors), mode)

    backward = f"{name}_backward"
    examples = _backward_examples if (mode, rank) == ("nearest", 2) else lambda dtype: ()

    @declare(getattr(torch.ops.aten, backward), overloads(backward), examples, name=backward)
    def _backward(gradient: Tensor, size: Sequence[int], shape: Sequence[int], *factors: float | None) -> Call:
        layout = planes_of(gradient, rank)
        if len(shape) != rank + 2 or tuple(shape[:2]) != tuple(layout.shape[:2]):
            raise Declined("the gradient does not fit the input")
        return Call(planned(_plan, layout, as_indices(shape[2:]), *checked(size, factors), mode, True), [gradient])

    return [_forward, _backward]


_PARTS = [
    *_declare_parts("upsample_nearest1d", "nearest", 1),
    *_declare_parts("upsample_nearest2d", "nearest", 2),
    *_declare_parts("_upsample_nearest_exact1d", "nearest-exact", 1),
    *_declare_parts("_upsample_nearest_exact2d", "nearest-exact", 2),
]


def _scaled(length: int, factor: float) -> int:
    """A whole factor leaves a symbol unpinned."""
    return length * int(factor) if factor.is_integer() else int(length * factor)


def _examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for x in feature_maps(dtype):
        yield (x,), {"scale_factor": 2}


@declare(functional.interpolate, examples=_examples, parts=_PARTS, route=Route.THROUGH_TORCH)
def interpolate(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Call:
    """`torch.nn.functional.interpolate`, for the two nearest modes on lines and planes."""
    if mode not in _CENTRES or not isinstance(input, Tensor) or input.dim() not in (3, 4):
        raise Unfused("it has a kernel only for the nearest element of a line or a plane")
    if input.dtype in FLOATS and autocast_dtype(input) not in (None, input.dtype):
        raise Unfused("autocast may cast the input")
    rank = input.dim() - 2
    given = scale_factor if size is None else size
    has_both = size is not None and (scale_factor is not None or recompute_scale_factor)
    if align_corners is not None or antialias or has_both or (isinstance(given, list | tuple) and len(given) != rank):
        raise Declined("its options do not fit each other")
    if size is not None:
        return _forward_call(input, sizes_of(size, rank), (None,) * rank, mode)

    by_dim = scale_factor if isinstance(scale_factor, list | tuple) else [scale_factor] * rank
    factors = tuple([as_real(pinned(each)) for each in by_dim])
    if not all(0 < each < 2**31 for each in factors):
        raise Declined("a scale factor is out of range")
    scaled = tuple(map(_scaled, input.shape[2:], factors))
    return _forward_call(input, scaled, (None,) * rank if recompute_scale_factor else factors, mode)
