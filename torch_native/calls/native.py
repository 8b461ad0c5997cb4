"""Loads `replay.cpp`, at the first call that needs it."""

from __future__ import annotations

import ctypes
import warnings
from pathlib import Path
from typing import Any

from torch_native.calls.strict import LENIENT
from torch_native.runtime import extension, interpreted, toolchain
from torch_native.runtime.devices import has_driver

SOURCE = Path(__file__).with_name("replay.cpp")
RECORD_BYTES = 32 << 20
_STREAM_FUNCTIONS = (  # in the order of `streams.h`
    ("libtorch_cuda.so", "aoti_torch_get_current_cuda_stream"),
    ("libcuda.so.1", "cuStreamIsCapturing"),
    ("libcuda.so.1", "cuStreamGetCtx"),
    ("libcuda.so.1", "cuCtxGetId"),
)

_module: Any = None
_missing: list[str] | None = None  # once loading has been tried: why that failed, until the user has been told


def module() -> Any:
    """The extension, or None if it cannot be built."""
    while _missing is None:
        toolchain.uninterrupted(_load)
    while _missing:
        consequence = "torch_native will make its calls from Python, which gives the same results in more host time"
        warnings.warn(f"{_missing.pop()}. {consequence}.", RuntimeWarning, stacklevel=1)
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
        loaded = extension.load(SOURCE)
    except InterruptedError:  # which says nothing about the next attempt
        return
    except (extension.BuildError, ImportError) as error:
        _missing = [str(error)]
        return
    for_streams = [_address(*each) if has_driver() else 0 for each in _STREAM_FUNCTIONS]
    loaded.set_up(for_streams, interpreted.run, LENIENT, RECORD_BYTES)
    _module, _missing = loaded, []


def _address(library: str, function: str) -> int:
    return ctypes.cast(getattr(ctypes.CDLL(library), function), ctypes.c_void_p).value or 0
