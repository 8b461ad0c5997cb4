"""A function's results and gradients, and their errors against the same function in float64."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from bench.suites.case import tensors_of

Function = Callable[..., object]


def both_ways(function: Function, tangents: Sequence[Tensor], arguments: Sequence[Tensor]) -> list[Tensor]:
    """The results, and then the gradients if there are tangents."""
    arguments = [each.detach().requires_grad_(each.requires_grad) for each in arguments]
    results = tensors_of(function(*arguments))
    leaves = [each for each in arguments if each.requires_grad]
    gradients = torch.autograd.grad(results, leaves, list(tangents)) if tangents else ()
    return [*[each.detach() for each in results], *gradients]


class _InFloat64(TorchFunctionMode):
    """Casts leave a tensor as it is. A dropout has the mask that it would have in this dtype."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def __torch_function__(
        self, function: Function, types: object, args: Sequence[object] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if function in (Tensor.float, Tensor.to):
            return args[0]
        if function is functional.dropout:
            x = cast(Tensor, args[0])
            probability = cast(float, kwargs["p"])
            return x * (functional.dropout(torch.ones_like(x, dtype=self.dtype), probability) > 0) / (1 - probability)
        return function(*args, **kwargs)


def errors(functions: Sequence[Function], tangents: Sequence[Tensor], arguments: Sequence[Tensor]) -> list[list[float]]:
    """For each function, the relative error of each result and gradient. The first is the reference in float64."""

    def outcome(function: Function, tangents: Sequence[Tensor], arguments: Sequence[Tensor]) -> list[Tensor]:
        torch.manual_seed(0)
        return both_ways(function, tangents, [each.clone() for each in arguments])

    wide = [each.double() if each.is_floating_point() else each for each in arguments]
    wide_tangents = [each.double() for each in tangents]
    with _InFloat64(arguments[0].dtype):
        exact = outcome(functions[0], wide_tangents, wide)
    found = []
    for function in functions:
        pairs = zip(outcome(function, tangents, arguments), exact, strict=True)
        found.append([((own.double() - wanted).norm() / wanted.norm()).item() for own, wanted in pairs])
    return found
