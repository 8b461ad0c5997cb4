"""The kernels of this process: from memory, else from disk, else from the compiler."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat

from tqdm import tqdm

from torch_native.kernels.configs import Config
from torch_native.runtime import store, toolchain

HostFunction = Callable[[int, int], None]

_loaded: dict[tuple[Config, str], HostFunction] = {}  # never emptied: a CUDA graph may hold any of them
compiled_count = 0  # kernels that this process has compiled


def artifact(config: Config, architecture: str) -> store.Artifact:
    compiler, path = toolchain.compiler(), store.entry_path(config, architecture)

    def compile_and_store() -> store.Artifact:
        global compiled_count
        found = store.read(path)  # another thread may have had the lock for the same kernel
        if found is None:
            found = compiler.compile_kernel(config, architecture)
            compiled_count += 1
            store.write(path, found)
        return found

    return store.read(path) or toolchain.uninterrupted(compile_and_store)


def host_function(config: Config, architecture: str) -> HostFunction:
    key = (config, architecture)
    if key not in _loaded:
        compiler, found = toolchain.compiler(), artifact(config, architecture)
        with toolchain.lock:  # in this thread, whose current device is the kernel's
            _loaded[key] = _loaded.get(key) or compiler.load(found)
    return _loaded[key]


def _ensure(config: Config, architecture: str) -> None:
    artifact(config, architecture)


def precompile(configs: Iterable[Config], architecture: str, jobs: int | None = None) -> int:
    """Puts these kernels into the disk cache, in parallel. Returns how many were missing."""
    missing = [
        config for config in dict.fromkeys(configs) if store.read(store.entry_path(config, architecture)) is None
    ]
    if missing:
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
            finished = pool.map(_ensure, missing, repeat(architecture))
            for _ in tqdm(finished, "compiling", len(missing), unit="kernel", disable=None):
                pass
    return len(missing)
