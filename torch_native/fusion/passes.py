"""An island made ready to run: its forward call, and its backward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor

from torch_native.dispatch.arguments import Args, Kwargs
from torch_native.dispatch.call import Call, prepare_direct
from torch_native.dispatch.gradients import keeps_route_under_modes
from torch_native.dispatch.nodes import Gradients, Node, Saved
from torch_native.dispatch.pullbacks import Pullback
from torch_native.dispatch.replay import Entry, Way
from torch_native.errors import Declined, NotOurs
from torch_native.fusion.islands import Island, value_of
from torch_native.fusion.programs import Programs
from torch_native.fusion.tracing import gradients_of
from torch_native.runtime import devices
from torch_native.torch_private import expression_of, is_watched, without_dispatch_modes, without_torch_function


class Passes(Pullback):
    """`warn` takes the reason why a call is not fused."""

    def __init__(self, name: str, island: Island, programs: Programs, warn: Callable[[str], None]) -> None:
        super().__init__(f"{name}_backward", len(island.tensors))
        self.forward_name = name
        self.graph = island.module.forward
        self.programs = programs
        self.warn = warn
        self.scalars = [programs.numbers.pass_on(expression_of(value_of(node))) for node in island.scalars]
        self.differentiable = [at for at, tangent in enumerate(programs.traced.tangents) if tangent]
        self.autocast = partial(torch.autocast, "cuda", torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled())

    def launch(self, tensors: Sequence[Tensor], numbers: Sequence[float]) -> Sequence[Tensor]:
        return cast("Sequence[Tensor]", _FORWARD.call((self, tensors, numbers), {}))

    def forward_call(self, tensors: Sequence[Tensor], numbers: Sequence[float]) -> Call:
        """The results come first among its outputs. The others are for the backward pass."""
        call = self.programs.forward(tensors, numbers)
        result_count = len(self.programs.results)
        call = call._replace(name=self.forward_name, results=range(result_count))
        if not self.differentiable:
            return call
        is_saved_by_torch = self.programs.traced.saved_by_torch
        saved = [Saved(tensor, not is_saved) for tensor, is_saved in zip(tensors, is_saved_by_torch, strict=True)]
        statistics = range(result_count, len(call.executable.allocations))
        inputs = [tensor if own else None for tensor, own in zip(tensors, self.programs.gradients, strict=True)]
        return call._replace(node=Node(self, inputs, self.differentiable, saved, statistics, numbers))

    def backward_call(self, gradients: Gradients, saved: Sequence[Tensor], numbers: Sequence[float]) -> Call:
        count = self.input_count
        return self.programs.backward(saved[:count], saved[count:], self._for_each_result(gradients), numbers)

    def through_autograd(self, gradients: Gradients, saved: Sequence[Tensor], numbers: Sequence[float]) -> Gradients:
        """The graph runs again. It holds what the function read in the forward pass, whatever has changed since."""
        keeps_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            tensors = [each.view_as(each) for each in saved[: self.input_count]]  # a hook on an input is not to run
            with self.autocast():
                results = self.unfused(tensors, numbers)
        return gradients_of(results, self._for_each_result(gradients), tensors, create_graph=keeps_graph)

    def unfused(self, tensors: Sequence[Tensor], numbers: Sequence[float]) -> Sequence[Tensor]:
        scalars = [self.programs.numbers.value_of(each, numbers) for each in self.scalars]
        return cast(Sequence[Tensor], self.graph(*tensors, *scalars))

    def _for_each_result(self, gradients: Gradients) -> Gradients:
        given = dict(zip(self.differentiable, gradients, strict=True))
        return [given.get(at) for at in range(len(self.programs.results))]


def is_on_our_device(tensor: Tensor) -> bool:
    return tensor.is_cuda or (tensor.is_cpu and devices.interpreting > 0)


def _decide(args: Args, kwargs: Kwargs) -> object:
    if is_watched() and keeps_route_under_modes(args, kwargs):
        with without_dispatch_modes():
            return _FORWARD.call(args, kwargs)
    passes, tensors, numbers = cast("tuple[Passes, Sequence[Tensor], Sequence[float]]", args)
    with without_torch_function():
        if is_watched() or not any(map(is_on_our_device, tensors)):
            raise NotOurs
        try:
            return prepare_direct(passes.forward_call, (tensors, numbers), {})
        except Declined as refusal:
            passes.warn(refusal.reported)
            raise


_FORWARD = Entry("fuse", Way.DIRECT, _decide, Passes.unfused, returns_list=True)
