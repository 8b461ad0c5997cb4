"""A plan made ready to run, with the allocations of a call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from torch_native.hw_caps import HWCaps
from torch_native.ir.plan import Config, Plan
from torch_native.ir.problems import Problem
from torch_native.runtime import interpreted, kernel_cache, launcher, loader
from torch_native.runtime.artifact import Artifact
from torch_native.runtime.devices import INTERPRETER, Device
from torch_native.torch_private import address_of, current_stream, empty_cpu, empty_cuda


class Allocation(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class _Kernel(NamedTuple):
    config: Config
    name: str
    architecture: str
    device: Device


_loaded: dict[_Kernel, int] = {}  # the handle of each. It is never emptied: a CUDA graph may hold any of them.


@dataclass(slots=True, eq=False)
class Executable:
    """A plan for one device, with the outputs that a call allocates unless it brings its own."""

    plan: Plan
    device: Device
    caps: HWCaps
    allocations: Sequence[Allocation]
    scalars: Sequence[int] = ()
    warning: str = ""
    problem: Problem | None = None  # which foretells the kernels of other shapes

    @property
    def nbytes(self) -> int:
        return sum([512 + 24 * len(launch.integers) for launch in self.plan.launches])

    def uncompiled(self, name: str) -> list[Config]:
        """The kernels that `load` would wait for."""
        new = [kernel for kernel in self._kernels(name) if kernel not in _loaded]
        return [kernel.config for kernel in new if not kernel_cache.is_compiled(kernel.config, kernel.architecture)]

    def load(self, name: str, while_compiling: Callable[[], None] = lambda: None) -> list[int]:
        """The handle of each launch's kernel. Profilers show them by this name."""
        kernels = self._kernels(name)
        if new := [kernel for kernel in dict.fromkeys(kernels) if kernel not in _loaded]:
            found = kernel_cache.artifacts([kernel.config for kernel in new], self.caps.architecture, while_compiling)
            for kernel in new:
                _loaded[kernel] = self._load(kernel, found[kernel.config])
        return [_loaded[kernel] for kernel in kernels]

    def run(
        self,
        kernels: Sequence[int],
        inputs: Sequence[Tensor],
        given: Sequence[Tensor | None] | None,
        scalars: Sequence[int],
    ) -> Sequence[Tensor]:
        """`kernels` are what `load` returned."""
        device = self.device
        assert isinstance(device, int)
        with torch.cuda.device(device):  # which does nothing for a negative index
            empty = empty_cpu if device == INTERPRETER else empty_cuda
            pairs = zip_longest(given or (), self.allocations)
            outputs = [empty(*allocation) if output is None else output for output, allocation in pairs]
            scratch = [empty((size,), (1,), torch.uint8) for size in self.plan.scratch]
            written = [output.data_ptr() for output in outputs]  # a copy-on-write tensor gets memory of its own
            operands = [*map(address_of, inputs), *written, *scalars]
            operands += [operands[view.operand] + view.offset for view in self.plan.views]
            operands += map(address_of, scratch)
            if device == INTERPRETER:
                stream = interpreted.open_stream(inputs, outputs, scratch)
                self._launch(interpreted.launch, kernels, operands, stream, device)
                interpreted.close_stream(stream)
            else:
                self._launch(launcher.launch_on_cuda(), kernels, operands, current_stream(device), device)
        return outputs

    def _kernels(self, name: str) -> list[_Kernel]:
        return [
            _Kernel(launch.config, name + launch.suffix, self.caps.architecture, self.device)
            for launch in self.plan.launches
        ]

    def _load(self, kernel: _Kernel, artifact: Artifact) -> int:
        assert isinstance(self.device, int)
        if self.device == INTERPRETER:
            return interpreted.load(kernel.config, kernel.architecture)
        return loader.load(artifact, kernel.name, self.device, self.caps)

    def _launch(
        self, function: launcher.LaunchFunction, kernels: Sequence[int], operands: list[int], stream: int, device: int
    ) -> None:
        for kernel, launch in zip(kernels, self.plan.launches, strict=True):
            while status := launcher.run(function, kernel, launch, operands, stream):
                launcher.recover(status, device)
