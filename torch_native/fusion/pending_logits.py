"""Logits that have not been computed, and will not be unless something other than their loss needs them."""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from torch_native.dispatch.arguments import Args, Kwargs
from torch_native.fusion.linear_loss import Adjustment, Layer, adjusted
from torch_native.torch_private import tree_map_only, without_torch_function

_ADJUSTMENTS = ("div", "mul", "tanh", "float", "contiguous")
_QUESTIONS = (Tensor.size, Tensor.dim, *[getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device")])


class PendingLogits(Tensor):
    """It has their shape, dtype and device. A scale or a softcap is noted, and any other call computes them first."""

    layer: Layer
    adjustments: tuple[Adjustment, ...]
    computed: Tensor | None

    @classmethod
    def of(cls, layer: Layer, adjustments: tuple[Adjustment, ...] = ()) -> PendingLogits:
        with torch.no_grad():
            first = adjusted(functional.linear(layer.x.flatten(0, -2)[:0], layer.weight[:1]), adjustments)
        pending = first.new_empty(()).expand(*layer.x.shape[:-1], len(layer.weight)).as_subclass(cls)
        pending.layer = layer
        pending.adjustments = adjustments
        pending.computed = None
        return pending

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., object], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if function in _QUESTIONS:
            with without_torch_function():
                return function(*args, **kwargs or {})
        is_adjustment = function.__name__ in _ADJUSTMENTS and all(type(each) in (int, float) for each in args[1:])
        if is_adjustment and not kwargs and isinstance(first := args[0], cls) and first.computed is None:
            numbers = cast("tuple[float, ...]", args[1:])
            return cls.of(first.layer, (*first.adjustments, (function.__name__, numbers)))
        args, kwargs = tree_map_only(cls, cls._compute, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _compute(self) -> Tensor:
        if self.computed is None:
            self.computed = adjusted(functional.linear(*self.layer), self.adjustments)
        return self.computed
