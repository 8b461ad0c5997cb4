"""The nodes of ops that declare a derivative, so that their backward passes are ours too."""

from __future__ import annotations

import inspect
from collections.abc import Hashable, Iterator, Sequence
from enum import Enum, auto
from functools import cache
from typing import NamedTuple, cast

import torch
from torch import Tensor

from torch_native.dispatch.arguments import Args, Kwargs, tensors_of
from torch_native.dispatch.call import Call
from torch_native.dispatch.declaration import DECLARED, Op, Route
from torch_native.dispatch.nodes import Gradients, Node, Saved, SavedOutput, with_node
from torch_native.dispatch.pullbacks import Pullback
from torch_native.dispatch.replay import DETOUR, Detour
from torch_native.torch_private import has_only_plain_modes, hidden_from_dynamo, is_checkpointed, schema_of


class _Output(NamedTuple):
    """Stands for an output of the forward call, which does not exist yet."""

    number: int


class _Gap(Enum):
    """In the arguments of a backward op, for what each node has of its own."""

    INPUT = auto()
    OUTPUT = auto()
    NUMBER = auto()


class _OpPullback(Pullback):
    """`template` has the backward op's arguments between the gradient and the mask."""

    def __init__(self, op: Op, template: Hashable, saved_inputs: int, mask: tuple[bool, ...]) -> None:
        super().__init__(op.name, len(mask))
        self.op = op
        self.template = template
        self.saved_inputs = saved_inputs
        self.mask = mask

    def backward_call(self, gradients: Gradients, saved: Sequence[Tensor], numbers: Sequence[float]) -> Call:
        return self.op.prepare(*self._arguments(gradients, saved, numbers))

    def through_autograd(self, gradients: Gradients, saved: Sequence[Tensor], numbers: Sequence[float]) -> Gradients:
        found = self.op.function(*self._arguments(gradients, saved, numbers))
        results = [found] if isinstance(found, Tensor) else cast(Gradients, found)
        return [result if is_wanted else None for result, is_wanted in zip(results, self.mask, strict=True)]

    def _arguments(self, gradients: Gradients, saved: Sequence[Tensor], numbers: Sequence[float]) -> Args:
        fillers: dict[_Gap, Iterator[object]] = {
            _Gap.INPUT: iter(saved),
            _Gap.OUTPUT: iter(saved[self.saved_inputs :]),
            _Gap.NUMBER: iter(numbers),
        }
        between = cast(Args, _filled(self.template, fillers))
        return (*gradients, *between, list(self.mask)) if len(self.mask) > 1 else (*gradients, *between)


_pullback = cache(_OpPullback)  # a record does not keep its pullback alive


class _Taken:
    """What has been taken out of some arguments."""

    def __init__(self) -> None:
        self.inputs: list[Tensor] = []
        self.outputs: list[_Output] = []
        self.numbers: list[float] = []

    def template_of(self, argument: object) -> Hashable:
        if argument is None or isinstance(argument, bool | str | torch.dtype):
            return argument
        if isinstance(argument, Tensor):
            self.inputs.append(argument)
            return _Gap.INPUT
        if isinstance(argument, _Output):
            self.outputs.append(argument)
            return _Gap.OUTPUT
        if isinstance(argument, list | tuple):
            return tuple(map(self.template_of, argument))
        self.numbers.append(cast(float, argument))
        return _Gap.NUMBER


def _filled(template: object, fillers: dict[_Gap, Iterator[object]]) -> object:
    if isinstance(template, tuple):
        return tuple([_filled(item, fillers) for item in template])
    return next(fillers[template]) if isinstance(template, _Gap) else template


def _node_of(op: Op, args: Args, output_count: int) -> Node:
    assert op.derivative
    results = list(map(_Output, range(output_count)))
    function, arguments, targets = op.derivative.backward(results if len(results) > 1 else results[0], *args)
    taken = _Taken()
    template = taken.template_of(arguments)
    unsaved = set(map(id, op.derivative.unsaved(*args)))
    inputs = [_if_wanted(args[target]) if target < len(args) else None for target in targets]
    mask = tuple([each is not None for each in inputs])
    return Node(
        pullback=_pullback(DECLARED[function], template, len(taken.inputs), mask),
        inputs=inputs,
        outputs=[0],
        saved_inputs=[Saved(each, id(each) in unsaved) for each in taken.inputs],
        saved_outputs=[SavedOutput(each.number) for each in taken.outputs],
        numbers=taken.numbers,
    )


def _if_wanted(argument: object) -> Tensor | None:
    return argument if isinstance(argument, Tensor) and argument.requires_grad else None


def needs_gradients(args: Args, kwargs: Kwargs) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_of(args, kwargs))


def decide_unwatched(op: Op, args: Args, kwargs: Kwargs) -> Call | Detour:
    """For a call that autograd has yet to see, and that no tracer or transform expects to."""
    call = op.prepare_direct(args, kwargs)
    if not needs_gradients(args, kwargs):
        return call
    if not op.target.derivative or kwargs.get("out") is not None:  # autograd refuses an `out`
        return DETOUR
    arguments = _arguments_of_target(op, args, op.spell_out(args, kwargs))
    return call._replace(node=_node_of(op.target, arguments, len(call.executable.allocations)))


def _arguments_of_target(op: Op, args: Args, kwargs: Kwargs) -> Args:
    if op.route is Route.LOWERED:
        return op.lower(*args, **kwargs).arguments
    bound = inspect.signature(op.prepare).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.args


def keeps_route_under_modes(args: Args, kwargs: Kwargs) -> bool:
    """For a watched call. Both runs of a checkpoint have to save the same tensors, but a mode may watch only one."""
    return needs_gradients(args, kwargs) and is_checkpointed() and has_only_plain_modes()


@hidden_from_dynamo
def differentiate(op: Op, *args: object) -> tuple[Tensor, ...]:
    """Calls a registered op that declares its derivative, on tensors of any kind."""
    registered = getattr(torch.ops.torch_native, op.overloads[0].packet).default
    node = _node_of(op, args, len(schema_of(registered).returns))
    return with_node(node, lambda *own: tensors_of([op.function(*own)], {}), *args)


def expected_node(op: Op, call: Call, args: Args) -> Node | None:
    """The `Sequel` of an op beneath autograd. Its first argument tells whether the call is part of training."""
    if not op.derivative or not args or not cast(Tensor, args[0]).requires_grad:
        return None
    return _node_of(op, args, len(call.returned))
