"""The kernels of this process: from memory, else from disk, else from the compiler."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import repeat
from typing import Any

import torch
from loky import ProcessPoolExecutor, cpu_count
from tqdm import tqdm

from torch_native.plans.configs import Config, name_of
from torch_native.runtime import store, toolchain
from torch_native.runtime.devices import Device

HostFunction = Any  # a tvm-ffi function, which takes the address of a header and a parameter block, and a stream

_loaded: dict[tuple[Config, str], HostFunction] = {}  # never emptied: a CUDA graph may hold any of them
compiled_count = 0  # kernels that this process has compiled


def artifact(config: Config, architecture: str, quiet: bool = False) -> store.Artifact:
    compiler = toolchain.compiler()

    def read_or_compile() -> store.Artifact:
        global compiled_count
        path = store.entry_path(config, architecture)
        found = store.read(path)
        if found is None:
            title = f"torch_native: compiling kernel {compiled_count + 1} ({name_of(config)})"
            with tqdm(desc=title, bar_format="{desc}", leave=False, disable=quiet or None):
                found = compiler.compile_kernel(config, architecture)
            compiled_count += 1
            store.write(path, found)
        return found

    return toolchain.uninterrupted(read_or_compile)


def host_function(config: Config, architecture: str, device: Device) -> HostFunction:
    key = (config, architecture)
    if key not in _loaded:
        compiler, found = toolchain.compiler(), artifact(config, architecture)
        with toolchain.lock, torch.cuda.device(device):
            _loaded[key] = _loaded.get(key) or compiler.load(found)
    return _loaded[key]


def is_compiled(config: Config, architecture: str) -> bool:
    return store.read(store.entry_path(config, architecture)) is not None


def _ensure(config: Config, architecture: str) -> None:
    artifact(config, architecture, quiet=True)


def precompile(configs: Iterable[Config], architecture: str, jobs: int | None = None) -> int:
    """Puts these kernels into the disk cache, side by side. Returns how many were missing."""
    missing = [config for config in dict.fromkeys(configs) if not is_compiled(config, architecture)]
    if missing:
        with ProcessPoolExecutor(min(jobs or cpu_count(), len(missing))) as pool:  # it does not run the user's script
            finished = pool.map(_ensure, missing, repeat(architecture))
            for _ in tqdm(finished, "torch_native: compiling", len(missing), unit="kernel", disable=None):
                pass
    return len(missing)
