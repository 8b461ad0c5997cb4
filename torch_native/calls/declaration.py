"""What an op declares, and what it makes of a call."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_native.calls.tensors import PLAIN_TYPES, tensors_of
from torch_native.errors import Declined
from torch_native.runtime.executable import Executable
from torch_native.torch_private import schema_of

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Examples = Callable[[torch.dtype], Iterable[tuple[Args, Kwargs]]]

_ALIASES = {"axis": "dim", "keepdims": "keepdim", "x": "input", "a": "input"}


class Level(Enum):
    """Where `enable()` takes a call over. A value has the prefixes of the dispatch keys that this takes."""

    KERNEL = ("",)
    COMPOSITE = ("", "Autograd")  # above autograd, since ATen's op is made of others
    AUTOCAST = ("Autocast",)  # above CUDA autocast, before it casts the arguments


class Call(NamedTuple):
    """A call that is ready to run. Preparing one changes nothing."""

    executable: Executable
    inputs: Sequence[Tensor]  # that the kernels read
    outputs: Sequence[Tensor | None] | None = None  # to write, with None for any or all that are to be allocated
    scalars: Sequence[int] | None = None  # None for the executable's own
    repeatable: bool = True  # false if it rests on the contents of a tensor
    results: Sequence[int | None] | None = None  # the outputs to return, or None in place of one; by default all
    program: object = None  # what `explain` prints of a traced function

    @property
    def versioned(self) -> list[Tensor]:
        """The outputs whose versions rise. As in ATen, that of an input which is updated does not."""
        return [each for each in self.outputs or () if each is not None and not any(each is x for x in self.inputs)]

    @property
    def returned(self) -> Sequence[int | None]:
        return self.results or list(range(len(self.executable.allocations)))


class Backward(NamedTuple):
    """How to get the gradients of a call: `function(gradient, *arguments)`, with a mask last if there are several."""

    function: Callable[..., Any]
    arguments: Args  # its tensors are saved
    targets: tuple[int, ...] = (0,)  # the positions of the call's arguments that the results are the gradients of


class Lowered(NamedTuple):
    """A call of torch's function, as the arguments of the op beneath it."""

    arguments: Args
    warning: str = ""
    copies_input: bool = False  # a call that takes the detour makes the first argument contiguous


class Overload(NamedTuple):
    """One of ATen's."""

    aten: Any
    name: str  # as torch.library spells it, such as "sum.dim_IntList"
    outs: tuple[str, ...]  # the names of its `out` arguments

    def with_out(self, kwargs: Kwargs) -> Kwargs:
        """Its keywords as torch's function takes them, with several outputs in one `out`."""
        if len(self.outs) < 2:
            return kwargs
        others = {name: value for name, value in kwargs.items() if name not in self.outs}
        return others | {"out": tuple(kwargs[name] for name in self.outs)}


@dataclass(eq=False)
class Op:
    """An op's declaration. Its function, its registration, its override, `explain` and `precompile` read this."""

    prepare: Callable[..., Call]  # has the signature of torch's function, and may raise `Declined`
    reference: Callable[..., Any]  # torch's function
    # Common calls on meta tensors of a dtype, whose kernels `precompile` compiles.
    examples: Examples = lambda dtype: ()
    aten: str = ""  # ATen's name for it, if that differs
    variants: Sequence[str] = ("default", "out")  # ATen's overloads that it serves
    pair: Callable[[Sequence[Tensor]], Any] = tuple  # the type of a result with two tensors
    returns_list: bool = False  # its one result is a list of tensors, however many
    to_schema: Callable[..., tuple[Args, Kwargs]] | None = None  # Python's arguments to an overload's, if they differ
    functional: Callable[..., Tensor] | None = None  # for an in-place op: the new value of its first argument
    autocasts: bool = False  # CUDA autocast makes `dtype` default to float32
    out_sets_dtype: bool = False  # `dtype` defaults to that of `out`
    exact: bool = False  # it has ATen's bits, so the override may leave a call to ATen without changing a result
    overrides: bool = True  # `enable()` includes it by default
    intercepts: bool = True  # if not, `enable()` takes over only its parts
    # Torch calls it inside its own ops. So a dispatched call that goes to ATen is no error, and Dynamo gets torch's op.
    quiet: bool = False
    is_for_aten: Callable[..., bool] | None = None  # whether the override leaves a call to ATen, which is as fast on it
    prepare_override: Callable[..., Call] | None = None  # if the override's results have other strides than ours
    # It writes to inputs that its schema does not mark. So it is not registered, and tracers get torch's function.
    updates_inputs: bool = False
    name: str = ""  # by default that of `prepare`
    # Its own schema, which may add arguments to ATen's. Then `reference` has it too, and does the same in torch's ops.
    schema: str = ""
    # From a call's results and arguments to its backward pass. Without it, ATen's rule holds.
    backward: Callable[..., Backward] | None = None
    parts: Sequence[Op] = ()  # the ops beneath it; a `front` calls the first
    lower: Callable[..., Lowered] | None = None  # from its arguments to that one's
    level: Level = Level.KERNEL
    # From a call's arguments to those that its backward pass reads, although torch's own op would not save them.
    unsaved: Callable[..., Iterable[Tensor | None]] = lambda *args: ()

    function: Callable[..., Any] = field(init=False)  # that calls it
    aten_name: str = field(init=False)
    overloads: list[Overload] = field(init=False)
    outs: tuple[str, ...] = field(init=False)  # ATen's names for the tensors in `out`

    def __post_init__(self) -> None:
        self.name = self.name or self.prepare.__name__
        self.aten_name, self.overloads = self.aten or self.name, []
        for variant in self.variants:
            aten = getattr(getattr(torch.ops.aten, self.aten_name), variant)
            outs = tuple(argument.name for argument in schema_of(aten).arguments if argument.is_out)
            self.overloads.append(Overload(aten, f"{self.aten_name}.{variant}".removesuffix(".default"), outs))
        self.outs = max((overload.outs for overload in self.overloads), key=len, default=())

    def spell_out(self, args: Args, kwargs: Kwargs) -> Kwargs:
        """The keywords with numpy's spellings replaced, and with what autocast implies."""
        if kwargs:
            renamed = {_ALIASES.get(name, name): value for name, value in kwargs.items()}
            kwargs = renamed if len(renamed) == len(kwargs) else kwargs
        if self.autocasts and torch.is_autocast_enabled() and kwargs.get("dtype") is None and kwargs.get("out") is None:
            x = args[0] if args else kwargs.get("input")
            if isinstance(x, Tensor) and x.is_cuda and x.is_floating_point() and x.dtype != torch.float64:
                return {**kwargs, "dtype": torch.float32}
        return kwargs

    def prepare_direct(self, args: Args, kwargs: Kwargs) -> Call:
        """`prepare`, for arguments that torch has not parsed or dispatched."""
        for tensor in tensors_of(args, kwargs):
            if type(tensor) not in PLAIN_TYPES:
                raise Declined(f"{type(tensor).__name__} is not a plain tensor")
        kwargs = self.spell_out(args, kwargs)
        try:
            call = self.prepare(*args, **kwargs)
        except TypeError:
            try:
                inspect.signature(self.prepare).bind(*args, **kwargs)
            except TypeError as mismatch:
                raise Declined(f"its arguments do not fit: {mismatch}") from None
            raise
        if any(map(Tensor.is_inference, call.versioned)) and not torch.is_inference_mode_enabled():
            raise Declined("an inference tensor is changed outside inference mode")
        return call


OPS: dict[str, Op] = {}  # the drop-ins
UNLISTED: dict[str, Op] = {}  # ops that torch has no counterpart of


def find_op(op: str | Callable[..., Any]) -> Op:
    """An op by its name, its function, torch's function, or the ATen op beneath it."""
    name = op if isinstance(op, str) else getattr(op, "__name__", "")
    if found := OPS.get(name) or UNLISTED.get(name):
        return found
    for candidate in with_parts(OPS.values()):
        if name in (candidate.name, candidate.aten_name):
            return candidate
    raise ValueError(f"{op!r} is not one of the ops: {', '.join(OPS)}")


def with_parts(ops: Iterable[Op]) -> list[Op]:
    """Each op, after those beneath it."""
    return list(dict.fromkeys(each for op in ops for each in (*op.parts, op)))
