"""A plan made ready to run, on a GPU or in the interpreter."""

from __future__ import annotations

import struct
import warnings
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from torch_native.hw_caps import H100, HWCaps, device_caps
from torch_native.kernels.configs import Config, Header
from torch_native.plan import Launch, Plan
from torch_native.runtime import library
from torch_native.runtime.torch_private import current_device, current_stream, empty_cpu, empty_cuda

Device = Any  # a CUDA device's index, INTERPRETER, or the caps of a card that is only planned for
INTERPRETER = -1
HEADER_BYTES = 8 * len(Header._fields)

interpreting = 0  # how many `interpret()` blocks are open


@contextmanager
def interpret() -> Iterator[None]:
    """Runs ops on CPU tensors by planning for an H100, compiling as usual, and executing the PTX on the CPU.

    It holds for every thread of the process, and nests. A kernel's fault raises `KernelFault`.
    """
    global interpreting
    interpreting += 1
    try:
        yield
    finally:
        interpreting -= 1


def caps_of(device: Device) -> HWCaps:
    return device if isinstance(device, HWCaps) else H100 if device == INTERPRETER else device_caps(device)


class Allocation(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


@cache
def _layout(config: Config) -> tuple[struct.Struct, Callable[..., None], int]:
    """How a kernel's header and block are packed, and how and where a call's operands are put into them."""
    field = "Q" if config.wide else "I"
    leading = f"{len(Header._fields)}Q{config.leading_fields}{field}"
    trailing = (config.parameter_bytes - 8 * config.operands) // struct.calcsize(field) - config.leading_fields
    whole = struct.Struct(f"{leading}{8 * config.operands}x{trailing}{field}0Q")
    return whole, struct.Struct(f"{config.operands}Q").pack_into, struct.calcsize(leading)


def _template(launch: Launch) -> tuple[array[int], Callable[..., None], int, Callable[[list[int]], Any]]:
    whole, put_operands, place = _layout(launch.config)
    words = array("Q", whole.pack(*launch[1:6], launch.layers, *launch.fields))
    return words, put_operands, place, itemgetter(*launch.operands)


class Executable:
    """A plan for one device, with the outputs that a call allocates unless it brings its own."""

    __slots__ = ("allocations", "device", "plan", "scalars", "steps", "warning")

    def __init__(
        self,
        plan: Plan,
        device: Device,
        allocations: Sequence[Allocation],
        scalars: Sequence[int] = (),
        warning: str = "",
    ) -> None:
        self.warning = warning
        self.plan, self.device, self.allocations, self.scalars = plan, device, allocations, scalars
        self.steps: list[tuple[Any, ...]] = []  # for each launch, once it has run

    def run(
        self,
        inputs: Sequence[torch.Tensor],
        addresses: list[int],
        outputs: Sequence[torch.Tensor] | None,
        scalars: Sequence[int] | None,
    ) -> Sequence[torch.Tensor]:
        """Runs the plan on `inputs`, whose `addresses` the caller has already read. That list is used up."""
        device = self.device
        if device != INTERPRETER and device != current_device():
            with torch.cuda.device(device):
                return self.run(inputs, addresses, outputs, scalars)
        if self.warning:
            warnings.warn(self.warning, stacklevel=5)
        empty = empty_cpu if device == INTERPRETER else empty_cuda
        if outputs is None:
            outputs = []
            for shape, strides, dtype in self.allocations:
                outputs.append(empty(shape, strides, dtype))
        for output in outputs:
            addresses.append(output.data_ptr())
        addresses += scalars or self.scalars
        scratch = []
        for size in self.plan.scratch:
            scratch.append(empty((size,), (1,), torch.uint8))
            addresses.append(scratch[-1].data_ptr())

        if device == INTERPRETER:
            self._interpret(addresses, inputs, outputs, scratch)
            return outputs
        stream = current_stream(device)
        for function, template, put_operands, place, pick in self.steps or self._load():
            words = template[:]
            put_operands(words, place, *pick(addresses))
            function(words.buffer_info()[0], stream)
        return outputs

    def _load(self) -> list[tuple[Any, ...]]:
        architecture = caps_of(self.device).architecture
        load = _parsed if self.device == INTERPRETER else library.host_function
        self.steps = [(load(launch.config, architecture), *_template(launch)) for launch in self.plan.launches]
        return self.steps

    def _interpret(self, addresses: list[int], *tensors: Sequence[torch.Tensor]) -> None:
        from torch_native import interpreter

        memory = interpreter.GlobalMemory.of(*tensors)
        for launch, (code, template, put_operands, place, pick) in zip(self.plan.launches, self._load(), strict=True):
            words = template[:]
            put_operands(words, place, *pick(addresses))
            grid = interpreter.Grid(launch.grid, launch.block, launch.cluster, launch.shared_bytes, launch.layers)
            interpreter.run(code, launch.kernel, grid, words.tobytes()[HEADER_BYTES:], memory)
        memory.check_outputs_written()


# A call that is ready to run: its executable, inputs, their addresses, outputs (None to allocate them) and scalars
# (None for the executable's own). Preparing one changes nothing.
Call = tuple[Executable, Sequence[torch.Tensor], list[int], Sequence[torch.Tensor] | None, Sequence[int] | None]


@lru_cache(maxsize=256)
def _parsed(config: Config, architecture: str) -> Any:
    from torch_native import interpreter

    return interpreter.parse(library.artifact(config, architecture).ptx)
