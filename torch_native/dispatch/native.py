"""The C++ extension, `cpp/replay.cpp`. Until it is built, calls are made from Python, with the same bits."""

from __future__ import annotations

import ctypes
import os
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch

from torch_native.cuda_driver import address_in_library
from torch_native.dispatch.arguments import Keyed
from torch_native.dispatch.strict import LENIENT
from torch_native.locks import fork_safe_lock
from torch_native.planning.host_tuning import HOST
from torch_native.runtime import extension, interpreted, launcher
from torch_native.runtime.devices import has_driver
from torch_native.torch_private import hidden_from_dynamo, implementation_address

SOURCE = Path(__file__).parent / "cpp" / "replay.cpp"
_CUDA_FUNCTIONS = (  # in the order of `cuda.h`
    ("libtorch_cuda.so", "aoti_torch_get_current_cuda_stream"),
    ("libcuda.so.1", "cuStreamIsCapturing"),
    ("libcuda.so.1", "cuStreamGetCtx"),
    ("libcuda.so.1", "cuCtxGetId"),
    ("libcuda.so.1", "cuLaunchKernelEx"),
)
_MOST_BUILDS = 3  # if they keep being killed

when_loaded: list[Callable[[], None]] = []  # called by the thread that loads it

_lock = fork_safe_lock()
_module: ModuleType | None = None
_is_settled = False  # it is loaded, or never will be
_build: extension.Build | None = None
_builds = 0

# Without torch's largest headers, C++ cannot throw an exception of Python's in a form that torch hands back to Python.
# So it calls this op, which raises it.
_LIBRARY = torch.library.Library("torch_native_internal", "DEF")
_LIBRARY.define("raise_pending() -> ()")
_LIBRARY.impl("raise_pending", lambda: loaded().raise_pending(), "CPU")


class _Setup(NamedTuple):
    """`Setup` in `cpp/setup.h` describes these."""

    cuda_functions: list[int]
    recover: Callable[[int, int], None]
    open_stream: Callable[..., int]
    close_stream: Callable[[int], None]
    interpreter_launch: int
    lenient: tuple[str, ...]
    record_bytes: int
    copied_snapshot_bytes: int
    tensor_type: type = torch.Tensor
    parameter_type: type = torch.nn.Parameter
    keyed_type: type = Keyed


@hidden_from_dynamo
def module() -> ModuleType | None:
    """The extension if it is ready. The first call starts its build, and none waits for that."""
    if _is_settled:
        return _module
    try:
        with _lock:
            is_new = not _is_settled and _advance()
    except (extension.BuildError, ImportError, OSError, RuntimeError) as error:
        consequence = "torch_native will make its calls from Python, which gives the same results in more host time"
        warnings.warn(f"{error}. {consequence}.", RuntimeWarning, stacklevel=1)
        return None
    if is_new:
        for callback in when_loaded:
            callback()
    return _module


def wait() -> ModuleType | None:
    """The extension, or None if it cannot be built."""
    while not module() and not _is_settled:
        time.sleep(0.05)
    return _module


def is_building() -> bool:
    return _build is not None


def loaded() -> ModuleType:
    """The extension, for code that runs only if there is one."""
    assert _module
    return _module


def is_loaded() -> bool:
    return _module is not None


def forget_records() -> None:
    if _module:
        _module.forget()


def _advance() -> bool:
    """Returns whether it has now loaded the extension."""
    global _module, _is_settled
    try:
        if not (library := _library()):
            return False
        _module = _set_up(extension.load(library))
    except Exception:
        _is_settled = True
        raise
    _is_settled = True
    return True


def _library() -> bytes | None:
    """None while it is being built."""
    global _build, _builds
    if _build and _build.process == os.getpid():
        if not _build.has_ended():
            return None
        ended = _build
        _build = None
        if library := ended.result():
            return library
    _build = None
    if library := extension.cached(SOURCE):
        return library
    if _builds == _MOST_BUILDS:
        raise extension.BuildError(f"the C++ build was killed {_builds} times")
    _builds += 1
    _build = extension.Build(SOURCE)
    return None


def _set_up(built: ModuleType) -> ModuleType:
    sample = torch.Tensor()
    built.set_up(
        _Setup(
            cuda_functions=[address_in_library(*each) if has_driver() else 0 for each in _CUDA_FUNCTIONS],
            recover=launcher.recover,
            open_stream=interpreted.open_stream,
            close_stream=interpreted.close_stream,
            interpreter_launch=ctypes.cast(interpreted.launch, ctypes.c_void_p).value or 0,
            lenient=LENIENT,
            record_bytes=HOST.record_bytes,
            copied_snapshot_bytes=HOST.copied_snapshot_bytes,
        ),
        sample,
        implementation_address(sample),
    )
    return built
