"""The kernels of this process: from memory, else from disk, else from the compiler."""

from __future__ import annotations

import multiprocessing
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat

from tqdm import tqdm

from torch_native.kernels.configs import Config
from torch_native.runtime import store

HostFunction = Callable[[int, int], None]

_lock = threading.RLock()  # the DSL is not thread-safe
_loaded: dict[tuple[Config, str], HostFunction] = {}  # never emptied: a CUDA graph may hold any of them
compiled_count = 0  # kernels that this process has compiled


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def artifact(config: Config, architecture: str) -> store.Artifact:
    global compiled_count
    path = store.entry_path(config, architecture)
    with _lock:
        found = store.read(path)
        if found is None:
            from torch_native.runtime import compiler

            found = compiler.compile_kernel(compiler.kernel_for(config), architecture)
            compiled_count += 1
            store.write(path, found)
    return found


def host_function(config: Config, architecture: str) -> HostFunction:
    key = (config, architecture)
    function = _loaded.get(key)
    if function is None:
        with _lock:
            from torch_native.runtime import compiler

            function = _loaded[key] = _loaded.get(key) or compiler.load(artifact(config, architecture))
    return function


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
