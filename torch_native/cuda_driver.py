"""CUDA's driver, which is imported when it is first needed."""

from __future__ import annotations

import ctypes
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any


@cache
def driver() -> ModuleType:
    return import_module("cuda.bindings.driver")


def checked(status: int, *results: object) -> Any:
    """Takes what a function of the bindings returns, and gives its result if it has one."""
    if status:
        is_drivers = isinstance(status, driver().CUresult)
        text = driver().cuGetErrorString(status)[1].decode() if is_drivers else repr(status)
        raise RuntimeError(f"CUDA error in torch_native: {text}")
    return results[0] if results else None


def address_in_library(library: str, function: str) -> int:
    return ctypes.cast(getattr(ctypes.CDLL(library), function), ctypes.c_void_p).value or 0
