"""An island: steps that become one call each way."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, cast

import sympy
import torch
from torch import Tensor

from torch_native.fusion import dropout
from torch_native.fusion.islands.likeness import Likeness
from torch_native.fusion.islands.rewrites import out_of_place
from torch_native.fusion.islands.steps import Step
from torch_native.torch_private import SYMBOLIC_TYPES, Extent, expression_of

AfterStep = Callable[[int, object], object]  # from a step's position and its value, to the value that later steps get


class Draw:
    """A dropout's share of the generator's stream. It is taken where the step stands, whenever its island runs."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.seed: Extent = sympy.Symbol(f"seed{id(step)}", integer=True)
        self.offset: Extent = sympy.Symbol(f"offset{id(step)}", integer=True)
        self.threads = dropout.threads_on(step.likeness.device)
        self.state = Likeness((2,), (1,), torch.int64, step.likeness.device, requires_grad=False)


class Alias(NamedTuple):
    """One of an island's results or inputs, as a later step or island gets it. See `handovers.py`."""

    source: Step
    user: Step | Island


class Bias(NamedTuple):
    """One that a matrix product adds, and whose gradient the island after it sums."""

    bias: Step
    product: Step


class _Biased(torch.autograd.Function):
    """A product that has had its bias added, apart from autograd's graph."""

    @staticmethod
    def forward(ctx: object, product: Tensor, bias: Tensor) -> Tensor:
        return product.detach()

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> tuple[Tensor, Tensor]:
        rows = tuple(range(gradient.dim() - 1))
        return gradient, gradient.sum(rows, dtype=gradient.dtype)


@dataclass(eq=False)
class Island:
    """It takes its inputs, and then the state of each draw. It returns its results, and then its aliases."""

    steps: list[Step]
    results: list[Step]
    draws: list[Draw]
    aliases: list[Alias] = field(default_factory=list)  # those of results come first
    biases: list[Bias] = field(default_factory=list)

    @cached_property
    def operands(self) -> list[Step]:
        """What its steps read from memory."""
        return list(dict.fromkeys(each for step in self.steps for each in step.operands if each not in self.steps))

    @cached_property
    def inputs(self) -> list[Step]:
        return list(dict.fromkeys([*self.operands, *[each.bias for each in self.biases]]))

    @property
    def returned(self) -> list[Step]:
        return [*self.results, *[alias.source for alias in self.aliases]]

    @cached_property
    def signature(self) -> Hashable:
        """What two islands agree in if they do the same, each to its own inputs."""
        numbers = {step: number for number, step in enumerate([*self.inputs, *self.steps])}

        def token(argument: object) -> int | str:
            if isinstance(argument, Step):
                return numbers[argument]
            return f"{type(argument)} {expression_of(argument)!r}"

        inputs = [(step.likeness.signature, step.is_convolution, self._first_to_share(step)) for step in self.inputs]
        steps = [(step.target, repr(step.bound(token)), step.modes, bool(step.overwrites)) for step in self.steps]
        returned = [(token(step), step.likeness.signature) for step in self.returned]
        biases = [tuple(map(token, each)) for each in self.biases]
        return tuple(inputs), tuple(steps), tuple(returned), tuple(biases)

    def _first_to_share(self, step: Step) -> int:
        """The position of the first input that lies in the same memory."""
        return [each.allocation for each in self.inputs].index(step.allocation)

    @cached_property
    def takes(self) -> list[Likeness]:
        return [step.likeness for step in self.inputs] + [draw.state for draw in self.draws]

    @cached_property
    def scalars(self) -> list[object]:
        """The symbols among its steps' arguments."""
        found = [each for step in self.steps for each in step.arguments if isinstance(each, SYMBOLIC_TYPES)]
        return list({id(each): each for each in found}.values())

    @property
    def has_symbols(self) -> bool:
        return bool(self.scalars) or any(like.has_symbols for like in self.takes)

    @property
    def kernel_count(self) -> int:
        """Of the forward pass as written."""
        return sum(step.kernel_count for step in self.steps)

    @property
    def saves_a_kernel(self) -> bool:
        return self.kernel_count + len(self.aliases) + len(self.biases) > 1

    @property
    def replaceable_results(self) -> range:
        """Those that later steps may get from elsewhere, as none of them writes to a result."""
        return range(0 if any(step.writes for step in self.steps) else len(self.results))

    def run(
        self, tensors: Sequence[Tensor], scalars: Sequence[object], after_step: AfterStep = lambda at, value: value
    ) -> list[Tensor]:
        """On torch's ops. Its results are what their steps gave, whatever `after_step` has made of that."""
        values: dict[int, object] = dict(zip(map(id, self.inputs), tensors, strict=False))
        values |= zip(map(id, self.scalars), scalars, strict=True)
        results = {step: values[id(step)] for step in self.inputs}
        for bias, product in self.biases:
            values[id(product)] = _Biased.apply(results[product], results[bias])
        for position, step in enumerate(self.steps):
            results[step] = _result_of(out_of_place(step), values)
            values[id(step)] = after_step(position, results[step])
        return [cast(Tensor, results[step]) for step in self.returned]


def _result_of(step: Step, values: dict[int, object]) -> object:
    """`values` go by the ids of steps and symbols. A step overwrites only a copy."""
    if step.overwrites:
        with torch.enable_grad():
            values = values | {id(step.overwrites): cast(Tensor, values[id(step.overwrites)]).clone()}
    args, kwargs = step.bound(lambda each: values.get(id(each), each))
    assert step.modes
    with step.modes.entered():
        return step.call(*args, **kwargs)
