"""A plan made ready to run, and the Python route that runs it. `calls/replay.cpp` has the same loop."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from torch_native.hw_caps import HWCaps
from torch_native.plans.blocks import HEADER, schema_of
from torch_native.plans.configs import Config
from torch_native.plans.plan import Plan
from torch_native.plans.schema import WORD_BYTES
from torch_native.runtime import interpreted, library
from torch_native.runtime.devices import INTERPRETER, Device
from torch_native.torch_private import address_of, current_stream, empty_cpu, empty_cuda


class Allocation(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class LoadedKernel(NamedTuple):
    function: library.HostFunction  # takes the address of a header and a block, and a stream
    handle: int  # the same function, for C
    operand_words: list[int]  # the words that hold a position among a call's operands, and are to hold that operand


@cache
def _load(config: Config, architecture: str, device: Device) -> LoadedKernel:
    if device == INTERPRETER:
        function = interpreted.host_function(config, architecture)
    else:
        function = library.host_function(config, architecture, device)
    first = HEADER.size // WORD_BYTES
    return LoadedKernel(function, function.__chandle__(), [first + at for at in schema_of(config).operand_words])


class Step(NamedTuple):
    """One launch."""

    kernel: LoadedKernel
    block: bytes  # the header and the parameter block


@dataclass(slots=True, eq=False)
class Executable:
    """A plan for one device, with the outputs that a call allocates unless it brings its own."""

    plan: Plan
    device: Device
    caps: HWCaps
    allocations: Sequence[Allocation]
    scalars: Sequence[int] = ()
    warning: str = ""

    @property
    def nbytes(self) -> int:
        return sum([512 + len(launch.parameter) for launch in self.plan.launches])

    def steps(self) -> list[Step]:
        """Compiles and loads each kernel that is new."""
        architecture, device = self.caps.architecture, self.device
        return [
            Step(_load(each.config, architecture, device), each.header + each.parameter) for each in self.plan.launches
        ]

    def run(
        self, inputs: Sequence[Tensor], given: Sequence[Tensor | None] | None, scalars: Sequence[int]
    ) -> Sequence[Tensor]:
        steps, is_interpreted = self.steps(), self.device == INTERPRETER
        with torch.cuda.device(self.device):  # which does nothing for a negative index
            empty = empty_cpu if is_interpreted else empty_cuda
            pairs = zip_longest(given or (), self.allocations)
            outputs = [empty(*allocation) if output is None else output for output, allocation in pairs]
            scratch = [empty((size,), (1,), torch.uint8) for size in self.plan.scratch]
            written = [output.data_ptr() for output in outputs]  # a copy-on-write tensor gets memory of its own
            launch = partial(_launch, steps, [*map(address_of, inputs), *written, *scalars, *map(address_of, scratch)])
            if is_interpreted:
                interpreted.run(inputs, outputs, scratch, launch)
            else:
                launch(current_stream(self.device))
        return outputs


def _launch(steps: Sequence[Step], operands: Sequence[int], stream: int) -> None:
    for kernel, block in steps:
        words = array("Q", block)
        for at in kernel.operand_words:
            words[at] = operands[words[at]]
        kernel.function(words.buffer_info()[0], stream)
