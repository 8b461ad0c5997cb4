"""Runs Dynamo's graph on fake tensors, to learn what each of its steps does."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple, cast

import torch
from torch import Tensor, fx

from torch_native.dispatch.arguments import Kwargs, tensors_of
from torch_native.errors import Declined
from torch_native.fusion.dynamo_private import (
    backend_fake_mode,
    has_no_effect,
    has_unknown_sizes,
    running_on_fakes,
    switches_a_mode,
)
from torch_native.fusion.islands.likeness import Likeness
from torch_native.fusion.islands.recorder import Recorder
from torch_native.fusion.islands.rewrites import rewrite, rewrite_surveyed
from torch_native.fusion.islands.steps import Modes, Step
from torch_native.fusion.sources import line_of, name_of_call, value_of
from torch_native.ir.domain import CHANNELS_LAST
from torch_native.torch_private import (
    SYMBOLIC_TYPES,
    hint_of,
    noting_saved_tensors,
    shares_storage,
)


class Survey(NamedTuple):
    inputs: dict[Step, fx.Node]  # the graph's tensors, with their placeholders
    steps: list[Step]
    outputs: object  # steps and numbers
    device_type: str  # that the kernels run on

    @property
    def returned(self) -> list[Step]:
        return Step("outputs", args=(self.outputs,)).operands


def is_input(node: fx.Node) -> bool:
    """Dynamo passes a float as a tensor, and calls `item`."""
    is_item = node.op == "call_method" and node.target == "item"
    return node.op == "placeholder" or (is_item and node.all_input_nodes[0].op == "placeholder")


def survey_of(graph: fx.Graph, device_type: str) -> Survey:
    """It has to run inside a backend of Dynamo's."""
    surveyor = _Surveyor(device_type)
    before = Modes.now(device_type)
    with ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(before.has_grad))
        stack.callback(surveyor.leave_autocasts)
        stack.enter_context(noting_saved_tensors([]))
        stack.enter_context(running_on_fakes(backend_fake_mode()))
        for node in graph.nodes:
            surveyor.visit(node)
        if Modes.now(device_type) != before:
            raise Declined("it leaves autograd or autocast switched")
    outputs = fx.map_arg(graph.output_node().args[0], surveyor.argument_for)
    return Survey(surveyor.inputs, surveyor.steps, outputs, device_type)


class _Surveyor:
    def __init__(self, device_type: str) -> None:
        self.device_type = device_type
        self.inputs: dict[Step, fx.Node] = {}
        self.weights: set[Step] = set()
        self.steps: list[Step] = []
        self.arguments: dict[fx.Node, object] = {}  # what stands for each node: a step, or numbers
        self.fakes: dict[Step, object] = {}
        self.autocasts: list[torch.autocast] = []  # that are open

    def argument_for(self, node: fx.Node) -> fx.node.Argument:
        return cast(fx.node.Argument, self.arguments[node])

    def visit(self, node: fx.Node) -> None:
        value = value_of(node)
        if node.op == "output" or has_no_effect(node.target):
            return
        if has_unknown_sizes(value):
            raise Declined(f"it reads a number out of a tensor, with `{name_of_call(node)}`")
        if _is_numbers(value):
            self.arguments[node] = value
        elif node.op == "placeholder":
            self._add_input(node, value)
        elif switches_a_mode(node.target):
            self._switch(node)
        elif node.op not in ("call_function", "call_method"):
            raise Declined("it uses an autograd.Function, a checkpoint or the like")
        elif value is None and node.target is not operator.setitem:  # it is there for an effect that we cannot see
            raise Declined(f"it calls `{name_of_call(node)}`")
        else:
            self._add_step(node, self._step_for(node))

    def leave_autocasts(self) -> None:
        """Those that the survey has ended inside of."""
        while self.autocasts:
            self.autocasts.pop().__exit__(None, None, None)

    def _switch(self, node: fx.Node) -> None:
        arguments = fx.map_arg(node.args, self.argument_for)
        entered = self.arguments[node] = node.target(*arguments)  # type: ignore[operator]
        self.autocasts = [each for each in self.autocasts if each not in arguments]
        if isinstance(entered, torch.autocast):
            self.autocasts.append(entered)

    def _add_input(self, node: fx.Node, value: object) -> None:
        if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_quantized:
            raise Declined(f"it takes a {type(value).__name__} that is not a dense tensor")
        step = Step(node.name, tensors=[Likeness.of(value)])
        fake = step.likeness.empty()
        if not value.is_leaf:
            with torch.enable_grad():
                fake = cast(Tensor, _NoLeaf.apply(fake))
        if isinstance(value, torch.nn.Parameter) or (value.is_leaf and value.requires_grad):
            self.weights.add(step)
        self.inputs[step] = node
        self.arguments[node] = step
        self.fakes[step] = fake

    def _step_for(self, node: fx.Node) -> Step:
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.argument_for)
        step = Step(name_of_call(node), node.target, args, dict(kwargs), Modes.now(self.device_type), line_of(node))
        step.args, step.kwargs = step.bound(lambda each: _fixed(each, is_exponent=step.name in ("pow", "pow_", "ipow")))
        rewrite(step)
        return step

    def _add_step(self, node: fx.Node, step: Step) -> None:
        operands = {each: tensors_of([self.fakes[each]], {}) for each in step.operands}
        before = [each.requires_grad for own in operands.values() for each in own]
        fake_args, fake_kwargs = step.bound(lambda each: self.fakes[each] if isinstance(each, Step) else each)
        with (recorder := Recorder()):
            value = step.call(*fake_args, **fake_kwargs)

        def holders_of(tensors: Sequence[Tensor]) -> list[Step]:
            return [each for each, own in operands.items() if any(shares_storage(a, b) for a in own for b in tensors)]

        after = [each.requires_grad for own in operands.values() for each in own]
        if holders_of(recorder.reshaped) or (before != after and not recorder.written):
            raise Declined(f"it changes a tensor's shape or its place in autograd, with `{step.name}`")
        same = next((each for each in step.operands if self.fakes[each] is value), None)
        if "dropout" in step.name and recorder.ops == [torch.ops.aten.clone.default]:  # only fakes are copied
            self.arguments[node] = step.operands[0]
            return
        if same and not recorder.ops and not _has_to_run(step, same):  # such as a cast to the dtype that it has
            self.arguments[node] = same
            return

        results = tensors_of([value], {})
        step.ops = recorder.ops
        if step.is_torchs:
            self._pull_out_casts(step, recorder, results[0])
        step.tensors = list(map(Likeness.of, results))
        step.is_tensor = isinstance(value, Tensor)
        step.writes = list(dict.fromkeys(each.allocation for each in holders_of(recorder.written)))
        step.updates = holders_of(recorder.updated)
        if viewed := holders_of(results):
            is_item = not viewed[0].is_tensor and not viewed[0].memory
            step.memory = None if is_item else viewed[0].allocation
        rewrite_surveyed(step, self.device_type)
        self.steps.append(step)
        self.arguments[node] = same if same and step.writes else step
        self.fakes[step] = value
        if same and step.writes == [same] and self._is_unseen(same, step):
            self._succeed(same, step)

    def _pull_out_casts(self, step: Step, recorder: Recorder, result: Tensor) -> None:
        """Autocast's, from a matrix product, so that an island can take them. It has a cache for those of weights.

        A convolution would then copy its input into the format of its result, so the cast does that too.
        """
        assert step.modes
        dtype = step.modes.autocast_dtype
        casts: dict[object, Step] = {}
        for operand in step.operands if step.modes.has_autocast else ():
            fake = self.fakes[operand]
            if operand not in self.weights and recorder.only_cast_of(fake) is dtype:
                options = _format_of(result) if step.is_convolution and operand is step.operands[0] else {}
                own = casts[id(operand)] = Step("autocast", "to", (operand, dtype), options, step.modes, step.line)
                own.ops = [torch.ops.aten._to_copy.default]
                self.fakes[own] = own.call(fake, dtype, **options)
                own.tensors = [Likeness.of(cast(Tensor, self.fakes[own]))]
                self.steps.insert(self._place_for_cast(own), own)
        step.args, step.kwargs = step.bound(lambda each: casts.get(id(each), each))

    def _place_for_cast(self, new: Step) -> int:
        """Beside an earlier one of the same tensor, so that one kernel makes both, unless a write lies between."""
        for position, step in reversed(list(enumerate(self.steps))):
            if step.writes or step.updates:
                break
            if (step.name, step.args, step.kwargs, step.modes) == (new.name, new.args, new.kwargs, new.modes):
                return position + 1
        return len(self.steps)

    def _is_unseen(self, written: Step, writer: Step) -> bool:
        """Whether a tensor is the function's own, with no view."""
        has_view = any(each.memory is written for each in self.steps if each is not writer)
        return written not in self.inputs and not has_view and written.likeness.is_dense

    def _succeed(self, written: Step, writer: Step) -> None:
        """From here on, the step that has written to a tensor stands for it."""
        writer.overwrites = written
        writer.writes = []
        writer.memory = None
        with torch.enable_grad():
            self.fakes[writer] = cast(Tensor, self.fakes[written]).clone()
        self.arguments = {node: writer if each is written else each for node, each in self.arguments.items()}


class _NoLeaf(torch.autograd.Function):
    """A tensor like its argument, that may be written to."""

    @staticmethod
    def forward(ctx: object, leaf: Tensor) -> Tensor:
        return leaf.new_empty_strided(leaf.shape, leaf.stride())


def _has_to_run(step: Step, operand: Step) -> bool:
    """One that gave its operand back. Attention and convolutions may give other strides than their fakes have."""
    return step.name.endswith("_") or (step.name == "contiguous" and operand.allocation.is_torchs)


def _format_of(result: Tensor) -> Kwargs:
    """As an argument of `to`, if it is channels_last."""
    like = Likeness.of(result)
    is_channels_last = like.order == CHANNELS_LAST[4] and all(hint_of(extent) > 1 for extent in like.shape[1:])
    return {"memory_format": torch.channels_last} if is_channels_last else {}


def _is_numbers(value: object) -> bool:
    """One, or a shape."""
    items = value if isinstance(value, tuple) else [value]
    return all(isinstance(item, (int, float, *SYMBOLIC_TYPES)) for item in items)


def _fixed(argument: object, is_exponent: bool) -> object:
    """An exponent decides the steps of a program, so a capture holds for one alone. Converting adds the guard."""
    if isinstance(argument, torch.SymBool):
        return bool(argument)
    if is_exponent and isinstance(argument, torch.SymInt):
        return int(argument)
    return float(argument) if is_exponent and isinstance(argument, torch.SymFloat) else argument
