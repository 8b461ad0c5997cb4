"""The steps of Dynamo's graph: the user's own calls, each with the modes that it runs in."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, fx

from torch_native.dispatch.arguments import Args, Kwargs
from torch_native.fusion.islands.likeness import Likeness
from torch_native.fusion.sources import Line
from torch_native.torch_private import OpOverload

_TORCHS = re.compile("mm$|mv$|convolution|attention|embedding|pool|rnn|lift_fresh")
_WITHOUT_KERNEL = re.compile("empty|_unsafe_view|scalar_tensor")


class Modes(NamedTuple):
    has_grad: bool
    device_type: str  # that autocast is about
    has_autocast: bool
    autocast_dtype: torch.dtype

    @classmethod
    def now(cls, device_type: str) -> Modes:
        own = "cpu" if device_type == "cpu" else "cuda"
        return cls(torch.is_grad_enabled(), own, torch.is_autocast_enabled(own), torch.get_autocast_dtype(own))

    @contextmanager
    def entered(self) -> Iterator[None]:
        if self == Modes.now(self.device_type):
            yield
            return
        autocast = torch.autocast(self.device_type, self.autocast_dtype, self.has_autocast)
        with torch.set_grad_enabled(self.has_grad), autocast:
            yield


@dataclass(eq=False)
class Step:
    """Its arguments are other steps, constants and torch's symbols. One with no target is an input of the graph."""

    name: str
    target: Callable[..., object] | str | None = None  # a string names a method
    args: Args = ()
    kwargs: Kwargs = field(default_factory=dict)
    modes: Modes | None = None
    line: Line = field(default_factory=Line)
    tensors: list[Likeness] = field(default_factory=list)  # that it returns
    is_tensor: bool = True  # and not a tuple of them, or nothing
    ops: list[OpOverload] = field(default_factory=list)  # that reach the dispatcher
    # Memory is named by the step that allocated it.
    memory: Step | None = None  # that its result lies in, if that is not new
    writes: list[Step] = field(default_factory=list)
    updates: list[Step] = field(default_factory=list)  # running statistics
    # The operand that it writes to and returns, if no view can see that. Its result then counts as a new tensor.
    overwrites: Step | None = None

    def __repr__(self) -> str:
        return self.name

    @property
    def likeness(self) -> Likeness:
        return self.tensors[0]

    @property
    def allocation(self) -> Step:
        return self.memory or self

    @property
    def is_view(self) -> bool:
        return self.memory is not None and not self.writes

    @property
    def is_torchs(self) -> bool:
        """By design, as a matrix product or a pool is."""
        return any(_TORCHS.search(op.overloadpacket.__name__) for op in self.ops)

    @property
    def is_convolution(self) -> bool:
        return any("convolution" in op.overloadpacket.__name__ for op in self.ops)

    @property
    def changed(self) -> list[Step]:
        """All whose memory it writes to."""
        return [*self.writes, *self.updates, *filter(None, [self.overwrites])]

    @property
    def kernel_count(self) -> int:
        """Of the function as written, if each of ATen's ops has one."""
        return sum(not op.is_view and not _WITHOUT_KERNEL.search(op.overloadpacket.__name__) for op in self.ops)

    @property
    def arguments(self) -> list[object]:
        found: list[object] = []
        fx.node.map_aggregate((self.args, self.kwargs), found.append)  # type: ignore[type-var]
        return found

    @property
    def operands(self) -> list[Step]:
        return list(dict.fromkeys(each for each in self.arguments if isinstance(each, Step)))

    def bound(self, value_of: Callable[[object], object]) -> tuple[Args, Kwargs]:
        """Its arguments, each through a function."""
        return fx.node.map_aggregate((self.args, self.kwargs), value_of)  # type: ignore[type-var, arg-type]

    def call(self, *args: object, **kwargs: object) -> object:
        function = getattr(Tensor, self.target) if isinstance(self.target, str) else self.target
        assert function
        return function(*args, **kwargs)
