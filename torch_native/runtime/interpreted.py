"""The interpreter as a device: host functions and a stream that are used exactly as a GPU's are."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from torch import Tensor

from torch_native import interpreter
from torch_native.errors import KernelFault
from torch_native.interpreter.parser import Code
from torch_native.ir.configs.parameters import HEADER
from torch_native.ir.plan import Config
from torch_native.runtime import kernel_cache, toolchain
from torch_native.runtime.artifact import HostFunction
from torch_native.torch_private import hidden_from_dynamo


@dataclass
class _Stream:
    """The launches of one call."""

    memory: interpreter.GlobalMemory
    launches: int = 0
    error: BaseException | None = None  # kept here, since tvm-ffi hands only a message to C++


_streams: dict[int, _Stream] = {}
_functions: dict[tuple[Config, str], HostFunction] = {}  # never emptied: records hold their addresses


@hidden_from_dynamo
def run(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], scratch: Sequence[Tensor], launch: Callable[[int], None]
) -> None:
    """Calls `launch` with a stream on which kernels may touch these tensors alone."""
    stream = _Stream(interpreter.GlobalMemory.of(inputs, outputs, scratch))
    _streams[id(stream)] = stream
    try:
        launch(id(stream))
    except Exception as error:
        raise stream.error or error from None
    finally:
        del _streams[id(stream)]
    stream.memory.check_outputs_written()


@lru_cache(maxsize=256)
def _parsed(config: Config, architecture: str) -> Code:
    return interpreter.parse(kernel_cache.artifact(config, architecture).ptx)


def host_function(config: Config, architecture: str) -> HostFunction:
    name = config.name

    def launch(address: int, handle: int) -> None:
        stream = _streams[handle]
        header = HEADER.unpack(ctypes.string_at(address, HEADER.size))
        try:
            if header.dependent and not stream.launches:
                raise KernelFault(f"{name}: a call's first launch is dependent, so it may overtake its input's writer")
            parameter = ctypes.string_at(address + HEADER.size, config.schema.size)
            interpreter.run(
                _parsed(config, architecture), name, interpreter.Grid(**vars(header)), parameter, stream.memory
            )
        except BaseException as error:
            stream.error = error
            raise
        stream.launches += 1

    _parsed(config, architecture)
    key = (config, architecture)
    return _functions.get(key) or _functions.setdefault(key, toolchain.loader().wrap(launch))
