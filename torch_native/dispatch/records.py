"""A decision in the form that `cpp/records.h` replays. What depends on the sizes is a list of integers."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple, cast

import torch
from torch import Tensor

from torch_native.dispatch import nodes
from torch_native.dispatch.call import Call
from torch_native.ir.configs.parameters import HEADER
from torch_native.ir.plan import Config
from torch_native.ir.schema import WORD_BYTES
from torch_native.ir.symbols import float_bits
from torch_native.runtime.devices import INTERPRETER, Device


class Output(NamedTuple):
    rank: int
    dtype: torch.dtype
    given: int | None  # its position among the call's tensors, unless it is allocated


class Launch(NamedTuple):
    config: Config

    @property
    def block_words(self) -> int:
        return self.config.schema.size // WORD_BYTES

    @property
    def operand_words(self) -> Sequence[int]:
        return self.config.schema.operand_words


class SavedAt(NamedTuple):
    position: int  # among the call's tensors, or among its outputs
    is_snapshot: bool


class NodeLayout(NamedTuple):
    """A `Node` with positions in place of its tensors. Its numbers are among the record's integers."""

    pullback: nodes.PullbackLike
    inputs: tuple[int | None, ...]
    outputs: tuple[int, ...]
    saved_inputs: tuple[SavedAt, ...]
    saved_outputs: tuple[SavedAt, ...]
    are_floats: tuple[bool, ...]  # for each number
    aliased_outputs: tuple[int, ...]
    aliased_inputs: tuple[int, ...]  # positions among the call's tensors

    @property
    def backward(self) -> nodes.Serve:
        return self.pullback.entry.compiled


class Decision(NamedTuple):
    """To run a plan, to refuse, or to take the detour."""

    refusal: str | None = None  # the reason, if the call goes to torch
    is_detour: bool = False  # Python serves the call, but need not decide that again
    is_kept: bool = True  # false if it holds for one call only
    is_put_off: bool = False  # it holds for the family's next calls too, for a moment
    device: Device = INTERPRETER
    inputs: tuple[int, ...] = ()  # positions among the call's tensors
    outputs: tuple[Output, ...] = ()
    scalars: int = 0  # how many
    views: tuple[int, ...] = ()  # the operand that each lies in
    scratch: int = 0
    launches: tuple[Launch, ...] = ()
    results: tuple[int | None, ...] = ()  # as a `Call` has them
    node: NodeLayout | None = None


class Record(NamedTuple):
    decision: Decision
    # Each output's shape and strides, the scalars, the offsets of the views, the sizes of the scratch, each launch's
    # header and block, and the node's numbers.
    integers: Sequence[int] = ()
    codes: str = ""  # with which `struct` packs those into words


def record_of(call: Call, tensors: Sequence[Tensor]) -> Record | None:
    """`tensors` are the call's arguments, all distinct. None if it warns, or if it reads another tensor."""
    executable = call.executable
    plan = executable.plan
    positions = {id(tensor): position for position, tensor in enumerate(tensors)}
    if executable.warning or not call.repeatable or any(id(each) not in positions for each in call.inputs):
        return None

    outputs = []
    integers: list[int] = []
    for given, (shape, strides, dtype) in zip_longest(call.outputs or (), executable.allocations):
        if given is not None and given.shape != shape and given.numel():  # resizing it warns
            return None
        outputs.append(Output(len(shape), dtype, None if given is None else positions[id(given)]))
        integers += shape
        integers += strides
    scalars = call.scalars or executable.scalars
    integers += scalars
    integers += [view.offset for view in plan.views]
    integers += plan.scratch
    codes = "Q" * len(integers)
    for launch in plan.launches:
        integers += launch.header + launch.integers
        codes += HEADER.codes + launch.config.schema.codes
    for number in call.node.numbers if call.node else ():
        integers.append(float_bits(number, WORD_BYTES) if isinstance(number, float) else cast(int, number))
        codes += "Q" if isinstance(number, float) else "q"

    decision = Decision(
        device=executable.device,
        inputs=tuple([positions[id(each)] for each in call.inputs]),
        outputs=tuple(outputs),
        scalars=len(scalars),
        views=tuple([view.operand for view in plan.views]),
        scratch=len(plan.scratch),
        launches=tuple([Launch(launch.config) for launch in plan.launches]),
        results=tuple(call.returned),
        node=_layout_of(call.node, positions) if call.node else None,
    )
    return Record(decision, integers, codes)


def _layout_of(node: nodes.Node, positions: dict[int, int]) -> NodeLayout:
    """`positions` are those of the call's tensors, by their ids."""
    return NodeLayout(
        pullback=node.pullback,
        inputs=tuple([None if each is None else positions[id(each)] for each in node.inputs]),
        outputs=tuple(node.outputs),
        saved_inputs=tuple([SavedAt(positions[id(each.tensor)], each.is_snapshot) for each in node.saved_inputs]),
        saved_outputs=tuple([SavedAt(*each) for each in node.saved_outputs]),
        are_floats=tuple([isinstance(number, float) for number in node.numbers]),
        aliased_outputs=tuple(node.aliased_outputs),
        aliased_inputs=tuple([positions[id(node.inputs[at])] for at in node.aliased_inputs]),
    )
