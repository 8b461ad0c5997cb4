"""What the dispatcher knows of an op: one record for each of ATen's overloads that it serves."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

import torch
from torch import Tensor

from torch_native.dispatch.arguments import Kwargs
from torch_native.dispatch.call import Prepare
from torch_native.torch_private import OpOverload, schema_of


class Takeover(Enum):
    """Where `enable()` takes a call of the overload over."""

    NEVER = auto()  # ATen makes it of ops that are taken over, or has no such op
    KERNEL = auto()
    KERNEL_WHEN_READY = auto()  # it has ATen's bits, so ATen may serve a call until it has its kernel and its plan
    COMPOSITE = auto()  # above autograd, since ATen's op is made of others
    AUTOCAST = auto()  # above CUDA autocast, before that casts the arguments. Our op gets a contiguous input.

    def dispatch_keys(self, device: str) -> list[str]:
        if self is Takeover.COMPOSITE:
            return [device, f"Autograd{device}"]
        if self is Takeover.AUTOCAST:
            return ["AutocastCUDA"] if device == "CUDA" else []
        return [] if self is Takeover.NEVER else [device]


class Callers(Enum):
    """Who calls the overload."""

    USERS = auto()
    # Torch does too, inside its own ops and very often. So a call that goes to ATen is not reported, and no error in
    # strict mode. And only C++ takes it over, since Python would slow those ops.
    TORCH_TOO = auto()


@dataclass(eq=False)
class Overload:
    """It is registered in `torch.ops.torch_native`, under ATen's name."""

    name: str  # as torch.library spells it, such as "sum.dim_IntList"
    takeover: Takeover = Takeover.KERNEL
    callers: Callers = Callers.USERS
    # Arguments and results of its own, which may add to ATen's. Then the op's `reference` has them too.
    schema: str = ""
    functional: Callable[..., Tensor] | None = None  # if it works in place: the new value of its first argument
    prepare_override: Prepare | None = None  # if `enable()` gives other strides than the op does, or takes fewer calls

    packet: str = field(init=False)  # the name that all overloads of an op share
    variant: str = field(init=False)
    aten: OpOverload | None = field(init=False)
    outs: tuple[str, ...] = field(init=False)  # the names of its `out` arguments
    returns_list: bool = field(init=False)

    def __post_init__(self) -> None:
        self.packet, _, variant = self.name.partition(".")
        self.variant = variant or "default"
        is_ours_alone = self.takeover is Takeover.NEVER and self.schema
        self.aten = None if is_ours_alone else getattr(getattr(torch.ops.aten, self.packet), self.variant)
        arguments = schema_of(self.aten).arguments if self.aten else []
        results = schema_of(self.aten).returns if self.aten else []
        self.outs = tuple(argument.name for argument in arguments if argument.is_out)
        self.returns_list = any(isinstance(result.type, torch.ListType) for result in results)

    def with_out(self, kwargs: Kwargs) -> Kwargs:
        """Its keywords as torch's function takes them, with several outputs in one `out`."""
        if len(self.outs) < 2:
            return kwargs
        others = {name: value for name, value in kwargs.items() if name not in self.outs}
        return others | {"out": tuple(kwargs[name] for name in self.outs)}


def overloads(*names: str, takeover: Takeover = Takeover.KERNEL) -> list[Overload]:
    return [Overload(name, takeover) for name in names]
