"""The backward pass of a node. It is replayed like any other call."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import ClassVar, cast

import torch
from torch import Tensor

from torch_native.dispatch.arguments import Args, Keyed, Kwargs
from torch_native.dispatch.call import Call, prepare_direct
from torch_native.dispatch.nodes import Gradients
from torch_native.dispatch.replay import Entry, Way
from torch_native.errors import Declined
from torch_native.torch_private import is_watched, without_torch_function


class Pullback(Keyed, ABC):
    """From the gradients of a node's outputs, its saved tensors and its numbers, to the gradients of its inputs."""

    entry: ClassVar[Entry]

    def __init__(self, name: str, input_count: int) -> None:
        super().__init__()
        self.name = name
        self.input_count = input_count

    @abstractmethod
    def backward_call(self, gradients: Gradients, saved: Sequence[Tensor], numbers: Sequence[float]) -> Call: ...

    @abstractmethod
    def through_autograd(self, gradients: Gradients, saved: Sequence[Tensor], numbers: Sequence[float]) -> Gradients:
        """For a second derivative, a tracer, or a gradient that the kernels cannot read."""


def _decide(args: Args, kwargs: Kwargs) -> Call | Gradients:
    pullback, gradients, saved, numbers = cast("tuple[Pullback, Gradients, Sequence[Tensor], Sequence[float]]", args)
    if all(gradient is None for gradient in gradients):
        return (None,) * pullback.input_count
    if not torch.is_grad_enabled() and not is_watched():
        with without_torch_function(), suppress(Declined):
            return prepare_direct(pullback.backward_call, (gradients, saved, numbers), {})._replace(name=pullback.name)
    return tuple(pullback.through_autograd(gradients, saved, numbers))


Pullback.entry = Entry("backward", Way.NODE, _decide, reference=lambda *args: (), returns_list=True)
