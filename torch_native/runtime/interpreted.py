"""The interpreter as a device: kernels, streams and a launch function that are used exactly as a GPU's are."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from torch import Tensor

from torch_native import interpreter
from torch_native.errors import KernelFault
from torch_native.interpreter.parser import Code
from torch_native.ir.plan import Config
from torch_native.runtime import kernel_cache
from torch_native.runtime.launcher import CLUSTER, DEPENDENT, LAUNCH_TYPE, LaunchConfig
from torch_native.torch_private import hidden_from_dynamo


@dataclass
class _Stream:
    """The launches of one call."""

    memory: interpreter.GlobalMemory
    launches: int = 0
    error: BaseException | None = None  # as on a GPU, it shows later


_streams: dict[int, _Stream] = {}
_kernels: dict[int, tuple[Config, str]] = {}  # never emptied: records hold their handles


def load(config: Config, architecture: str) -> int:
    kernel = (config, architecture)
    _kernels[id(kernel)] = kernel
    return id(kernel)


@hidden_from_dynamo
def open_stream(inputs: Sequence[Tensor], outputs: Sequence[Tensor], scratch: Sequence[Tensor]) -> int:
    """One on which kernels may touch these tensors alone."""
    stream = _Stream(interpreter.GlobalMemory.of(inputs, outputs, scratch))
    _streams[id(stream)] = stream
    return id(stream)


@hidden_from_dynamo
def close_stream(handle: int) -> None:
    """Raises the fault of any of its kernels."""
    stream = _streams.pop(handle)
    if stream.error:
        raise stream.error
    stream.memory.check_outputs_written()


@hidden_from_dynamo
def _launch(config: Sequence[LaunchConfig], kernel: int, parameters: Sequence[int], extra: None) -> int:
    stream = _streams[config[0].stream]
    try:
        if not stream.error:
            _run(stream, config[0], *_kernels[kernel], parameters[0])
    except BaseException as error:
        stream.error = error
    return 0


launch = LAUNCH_TYPE(_launch)


def _run(stream: _Stream, launched: LaunchConfig, config: Config, architecture: str, address: int) -> None:
    attributes = {each.id: each.value[0] for each in launched.attributes[: launched.attribute_count]}
    grid = interpreter.Grid(
        grid=launched.grid[0] * launched.grid[1],
        block=launched.block[0],
        cluster=attributes.get(CLUSTER, 1),
        shared_bytes=launched.shared_bytes,
        dependent=attributes.get(DEPENDENT, 0),
        grid_y=launched.grid[1],
    )
    if grid.dependent and not stream.launches:
        raise KernelFault(f"{config.name}: a call's first launch is dependent, so it may overtake its input's writer")
    parameter = ctypes.string_at(address, config.schema.size)
    interpreter.run(_parsed(config, architecture), config.name, grid, parameter, stream.memory)
    stream.launches += 1


@lru_cache(maxsize=256)
def _parsed(config: Config, architecture: str) -> Code:
    return interpreter.parse(kernel_cache.artifact(config, architecture).ptx)
