"""What an op declares. Its function, its registration, its override, `explain` and `precompile` all read this."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from torch_native.dispatch.arguments import Args, Kwargs, autocast_dtype
from torch_native.dispatch.call import Call, Prepare, prepare_direct
from torch_native.dispatch.overloads import Overload

Examples = Callable[[torch.dtype], Iterable[tuple[Args, Kwargs]]]

ALIASES = {"axis": "dim", "keepdims": "keepdim", "x": "input", "a": "input"}


class Route(Enum):
    """Where a direct call goes if a tracer, a transform or a mode has to see it."""

    REGISTERED = auto()  # to one of its overloads
    LOWERED = auto()  # to its first part, of which it returns some results. Its function says which, and with what.
    THROUGH_TORCH = auto()  # to torch's function, whose ops are turned back into ours. A compiler gets torch's alone.
    TORCH = auto()  # to torch's function, since it writes to inputs that no schema marks. It is not registered.


class Selection(Enum):
    """When `enable()` includes it."""

    BY_DEFAULT = auto()
    ON_REQUEST = auto()


class DefaultDtype(Enum):
    """What decides the result's dtype where `dtype` is not given, beside the input."""

    INPUT_ALONE = auto()
    OUT = auto()
    AUTOCAST = auto()  # CUDA's makes it float32
    OUT_OR_AUTOCAST = auto()


class Lowered(NamedTuple):
    """A call of torch's function, as the arguments of the op beneath it."""

    arguments: Args
    results: tuple[int, ...] = (0,)  # those of that op which it returns


class Backward(NamedTuple):
    """How to get the gradients of a call: `function(gradient, *arguments)`, with a mask last if there are several."""

    function: Callable[..., object]
    arguments: Args  # its tensors are saved
    targets: tuple[int, ...] = (0,)  # the positions of the call's arguments that the results are the gradients of


class Derivative(NamedTuple):
    """Only an op's first result has a gradient. Any others are what its backward pass needs."""

    backward: Callable[..., Backward]  # takes a call's results, and then its arguments
    # From those arguments to the ones that the backward pass reads, although torch's own op would not save them.
    unsaved: Callable[..., Iterable[Tensor | None]] = lambda *args: ()


@dataclass(eq=False)
class Op:
    """`routing.declare` takes these fields, and decorates the function that prepares a call."""

    reference: Callable[..., object]  # torch's function, which has the same arguments
    overloads: Sequence[Overload] = ()
    examples: Examples = lambda dtype: ()  # common calls on meta tensors, whose kernels `precompile` compiles
    name: str = ""  # by default that of the function
    parts: Sequence[Callable[..., object]] = ()  # the functions of the ops beneath it, which `enable()` takes with it
    route: Route = Route.REGISTERED
    selection: Selection = Selection.BY_DEFAULT
    default_dtype: DefaultDtype = DefaultDtype.INPUT_ALONE
    result_type: Callable[..., object] = tuple  # that holds several tensors
    to_schema: Callable[..., tuple[Args, Kwargs]] | None = None  # Python's arguments to an overload's, if they differ
    derivative: Derivative | None = None  # without one, ATen's rule holds

    prepare: Prepare = field(init=False)
    lower: Callable[..., Lowered] = field(init=False)  # if its route is LOWERED
    target: Op = field(init=False)  # the op that it is lowered to, or else itself
    function: Callable[..., object] = field(init=False)  # that calls it
    aliases: dict[str, str] = field(init=False)  # numpy's spellings, but for those that are its own keywords

    @property
    def returns_list(self) -> bool:
        """Whether its one result is a list of tensors, however many."""
        return any(overload.returns_list for overload in self.overloads)

    def spell_out(self, args: Args, kwargs: Kwargs) -> Kwargs:
        """The keywords with numpy's spellings replaced, and with what autocast implies."""
        if kwargs:
            renamed = {self.aliases.get(name, name): value for name, value in kwargs.items()}
            kwargs = renamed if len(renamed) == len(kwargs) else kwargs
        if not torch.is_autocast_enabled() or kwargs.get("dtype") is not None or kwargs.get("out") is not None:
            return kwargs
        dtype = autocast_dtype(args[0] if args else kwargs.get("input"))
        follows_autocast = self.default_dtype in (DefaultDtype.AUTOCAST, DefaultDtype.OUT_OR_AUTOCAST)
        return {**kwargs, "dtype": dtype} if dtype and follows_autocast else kwargs

    def prepare_direct(self, args: Args, kwargs: Kwargs) -> Call:
        return prepare_direct(self.prepare, args, self.spell_out(args, kwargs))


OPS: dict[str, Op] = {}  # those with a public function, by its name
DECLARED: dict[Callable[..., object], Op] = {}  # all, by their functions


def find_op(op: str | Callable[..., object]) -> Op:
    """An op by its name, its function, torch's function, or the ATen op beneath it."""
    name = op if isinstance(op, str) else getattr(op, "__name__", "")
    if found := OPS.get(name):
        return found
    for candidate in with_parts(OPS.values()):
        if name == candidate.name or any(name == overload.packet for overload in candidate.overloads):
            return candidate
    raise ValueError(f"{op!r} is not one of the ops: {', '.join(OPS)}")


def with_parts(ops: Iterable[Op]) -> list[Op]:
    """Each op, after those beneath it."""
    found: list[Op] = []
    for op in ops:
        found += [DECLARED[part] for part in op.parts]
        found.append(op)
    return list(dict.fromkeys(found))
