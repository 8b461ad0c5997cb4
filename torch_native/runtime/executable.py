"""A plan made ready to run, with the allocations of a call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from torch_native.hw_caps import HWCaps
from torch_native.ir.plan import Config, Plan
from torch_native.runtime import interpreted, kernel_cache
from torch_native.runtime.devices import INTERPRETER, Device
from torch_native.runtime.launcher import LoadedKernel, LoadedLaunch, launch_all
from torch_native.torch_private import address_of, current_stream, empty_cpu, empty_cuda


class Allocation(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


@cache
def _load(config: Config, architecture: str, device: Device) -> LoadedKernel:
    if device == INTERPRETER:
        function = interpreted.host_function(config, architecture)
    else:
        function = kernel_cache.host_function(config, architecture, device)
    return LoadedKernel.of(config, function)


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

    def load(self) -> list[LoadedLaunch]:
        """Compiles and loads each kernel that is new."""
        architecture = self.caps.architecture
        device = self.device
        return [
            LoadedLaunch(_load(each.config, architecture, device), each.header + each.parameter)
            for each in self.plan.launches
        ]

    def run(
        self, inputs: Sequence[Tensor], given: Sequence[Tensor | None] | None, scalars: Sequence[int]
    ) -> Sequence[Tensor]:
        launches = self.load()
        is_interpreted = self.device == INTERPRETER
        with torch.cuda.device(self.device):  # which does nothing for a negative index
            empty = empty_cpu if is_interpreted else empty_cuda
            pairs = zip_longest(given or (), self.allocations)
            outputs = [empty(*allocation) if output is None else output for output, allocation in pairs]
            scratch = [empty((size,), (1,), torch.uint8) for size in self.plan.scratch]
            written = [output.data_ptr() for output in outputs]  # a copy-on-write tensor gets memory of its own
            operands = [*map(address_of, inputs), *written, *scalars, *map(address_of, scratch)]
            launch = partial(launch_all, launches, operands)
            if is_interpreted:
                interpreted.run(inputs, outputs, scratch, launch)
            else:
                launch(current_stream(self.device))
        return outputs
