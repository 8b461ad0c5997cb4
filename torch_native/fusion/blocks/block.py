"""A module that is captured whole if it can be. If not, it runs as written, and its parts get their turn."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from types import MethodType
from typing import cast

import torch
from torch import fx, nn
from torch.compiler import is_dynamo_compiling

from torch_native.dispatch.arguments import Args, Kwargs, tensors_of
from torch_native.dispatch.strict import object_if_strict
from torch_native.errors import Declined, Unfused
from torch_native.fusion.blocks import caches
from torch_native.fusion.blocks.detours import Detour, detour_of
from torch_native.fusion.capture import Capture, Compilation, Summary
from torch_native.fusion.captures import Captures, is_worth_a_capture, run_watched
from torch_native.fusion.dynamo_private import Memory
from torch_native.torch_private import has_hooks, is_in_a_backward_pass, is_watched

_RANK_OF_WINDOWS = 6  # a batch, channels, and two dims each for the height and the width


class Family(Captures):
    """Modules that are built alike share their captures, since the guards look at structure and not at identity.

    A size is a symbol only once it has changed, since a block traces five times as fast with constants.
    """

    def __init__(self, name: str) -> None:
        super().__init__(_as_written, partial(_backend, name), Memory(False, caches.INDICES))
        self.name = name
        self.windowed: torch.Size | None = None  # the shape of a sample that it has cut into windows

    def add(self, args: Args, kwargs: Kwargs) -> Capture:
        """With symbols for the sizes of an image, torch's algebra takes half a minute over a window attention."""
        sample = tensors_of(args, kwargs)[0].shape[1:]
        if self.windowed not in (None, sample):
            raise Unfused("it cuts images of changing sizes into windows, which is slow to trace")
        new = super().add(args, kwargs)
        if new.summary.rank >= _RANK_OF_WINDOWS:
            self.windowed = sample
        return new

    def __reduce__(self) -> tuple[object, Args]:
        return Family, (self.name,)


def _backend(name: str, module: fx.GraphModule, inputs: Sequence[object]) -> Compilation:
    from torch_native.fusion.backend import Lowering  # which imports sympy

    return Lowering(name, must_gain=True).lower(module, inputs).compilation()


class Block(Detour):
    def __init__(self, kind: type[nn.Module], family: Family, layer_index: int | None) -> None:
        super().__init__(kind)
        self.family = family
        self.layer_index = layer_index
        self.latest: Capture | None = None
        self.hooked: Unfused | None = None  # if its latest call has found a hook on one of its parts
        self.outcome: Summary | str | None = None  # of its latest call: what was fused, or why it ran as written
        family.extra += 1  # it may have a constant of its own, such as its rate of stochastic depth

    def __reduce__(self) -> tuple[object, Args]:
        return Block, (self.kind, self.family, self.layer_index)

    def run(self, module: nn.Module, args: Args, kwargs: Kwargs) -> object:
        if "forward" in vars(module) and _has_a_wrapper(module):
            _get_inside_the_wrapper(module)
            return module.forward(*args, **kwargs)
        return self.run_forward(module, args, kwargs)

    def run_forward(self, module: nn.Module, args: Args, kwargs: Kwargs) -> object:
        """In the place of its class's `forward`."""
        if is_watched():
            fused = partial(self.run_forward, module, args, kwargs)
            return run_watched(fused, partial(_as_written, module, *args, **kwargs))
        arguments = (module, *args)
        with caches.SeenFromLayer(self.layer_index, args, kwargs) as view:
            found = view.refusal or self._capture_for(module, arguments, kwargs)
            if isinstance(found, Capture) and not found.refusal:
                return self._run_captured(found, arguments, kwargs)
        if isinstance(found, Capture):
            return self._run_as_written(cast(Declined, found.refusal), module, args, kwargs)
        as_written = partial(self._run_as_written, found, module, args, kwargs)
        return self.family.give_up(str(found), arguments, kwargs, as_written) if found.reported else as_written()

    def _capture_for(self, module: nn.Module, arguments: Args, kwargs: Kwargs) -> Capture | Declined:
        """A hook expects to see tensors that have their own nodes in autograd's graph, so none is captured."""
        if self.hooked and is_in_a_backward_pass():  # a checkpoint's second run has to save what its first has
            return self.hooked
        self.hooked = None
        if known := self.family.find(arguments, kwargs, self.latest):
            return known
        if not tensors_of(arguments, kwargs) or not is_worth_a_capture(arguments, kwargs):
            return Unfused("it has no input on a GPU, or a mode is watching")
        for name, part in module.named_modules():
            if name and (has_hooks(part) or _has_a_wrapper(part)):
                self.hooked = Unfused(f"its `{name}` has a hook")
                return self.hooked
        try:
            return self.family.add(arguments, kwargs)
        except Declined as refusal:
            return type(refusal)(*refusal.args)

    def _run_captured(self, capture: Capture, arguments: Args, kwargs: Kwargs) -> object:
        self.latest = capture
        self.outcome = capture.summary
        result = capture.run(_as_written, arguments, kwargs)
        for leftover in capture.summary.leftovers:
            leftover.object_if_strict()
        return result

    def _run_as_written(self, refusal: Declined, module: nn.Module, args: Args, kwargs: Kwargs) -> object:
        """Strict mode objects only if it has no parts that could be fused."""
        result = _as_written(module, *args, **kwargs)
        self.outcome = str(refusal)
        if refusal.reported and not any(map(detour_of, module.children())):
            object_if_strict(self.family.name, refusal.reported)
        return result


def _as_written(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    return type(module).forward(module, *args, **kwargs)


def forward(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    """For a wrapper to call. By this name, a pickle of the bound method loads as the class's own."""
    block = None if is_dynamo_compiling() else detour_of(module)
    return block.run_forward(module, args, kwargs) if isinstance(block, Block) else _as_written(module, *args, **kwargs)


def _is_forward_of(module: nn.Module, value: object) -> bool:
    return type(value) is MethodType and value.__self__ is module and value.__func__ in (type(module).forward, forward)


def _has_a_wrapper(module: nn.Module) -> bool:
    """In the place of its `forward`. One that has gone leaves the bound method there, which this clears away."""
    if _is_forward_of(module, vars(module).get("forward")):
        vars(module).pop("forward", None)
    return "forward" in vars(module)


def _get_inside_the_wrapper(module: nn.Module) -> None:
    """Accelerate, for one, keeps the `forward` that it wraps in another attribute of the module."""
    for name, value in list(vars(module).items()):
        if _is_forward_of(module, value):
            vars(module)[name] = MethodType(forward, module)
