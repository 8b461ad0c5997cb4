"""From an object file to a function. This imports the DSL, so `toolchain.py` imports it when it is needed."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import cast

import tvm_ffi
from cutlass.cute.runtime import load_module

from torch_native.runtime.artifact import SYMBOL, Artifact, HostFunction


def load(artifact: Artifact) -> HostFunction:
    with tempfile.NamedTemporaryFile(suffix=".o") as file:
        Path(file.name).write_bytes(artifact.object_file)
        return cast(HostFunction, load_module(file.name, enable_tvm_ffi=True)[SYMBOL])


def wrap(function: Callable[[int, int], None]) -> HostFunction:
    """A Python function as a host function."""
    return cast(HostFunction, tvm_ffi.convert(function))
