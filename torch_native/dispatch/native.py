"""Loads `cpp/replay.cpp`, at the first call that needs it."""

from __future__ import annotations

import ctypes
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Protocol

from torch_native.dispatch.arguments import Args, Kwargs
from torch_native.dispatch.strict import LENIENT
from torch_native.planning.tuning import HOST
from torch_native.runtime import extension, interpreted, toolchain
from torch_native.runtime.devices import has_driver

SOURCE = Path(__file__).parent / "cpp" / "replay.cpp"
_STREAM_FUNCTIONS = (  # in the order of `streams.h`
    ("libtorch_cuda.so", "aoti_torch_get_current_cuda_stream"),
    ("libcuda.so.1", "cuStreamIsCapturing"),
    ("libcuda.so.1", "cuStreamGetCtx"),
    ("libcuda.so.1", "cuCtxGetId"),
)

_module: ModuleType | None = None
_missing: list[str] | None = None  # once loading has been tried: why that failed, until the user has been told


class CompiledEntry(Protocol):
    call: Callable[[Args, Kwargs], object]


def module() -> ModuleType | None:
    """The extension, or None if it cannot be built."""
    while _missing is None:
        toolchain.uninterrupted(_load)
    while _missing:
        consequence = "torch_native will make its calls from Python, which gives the same results in more host time"
        warnings.warn(f"{_missing.pop()}. {consequence}.", RuntimeWarning, stacklevel=1)
    return _module


def loaded() -> ModuleType:
    """The extension, for code that runs only if there is one."""
    assert _module
    return _module


def is_loaded() -> bool:
    return _module is not None


def forget_records() -> None:
    if _module:
        _module.forget()


def _load() -> None:
    global _module, _missing
    if _missing is not None:
        return
    try:
        built = extension.load(SOURCE)
    except InterruptedError:  # which says nothing about the next attempt
        return
    except (extension.BuildError, ImportError) as error:
        _missing = [str(error)]
        return
    for_streams = [_address(*each) if has_driver() else 0 for each in _STREAM_FUNCTIONS]
    built.set_up(for_streams, interpreted.run, LENIENT, HOST.record_bytes)
    _module = built
    _missing = []


def _address(library: str, function: str) -> int:
    return ctypes.cast(getattr(ctypes.CDLL(library), function), ctypes.c_void_p).value or 0
