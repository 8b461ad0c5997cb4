"""The kernels of this process: from memory, else from disk, else from the compiler."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import repeat
from pathlib import Path

import torch
from loky import ProcessPoolExecutor, cpu_count
from tqdm import tqdm

from torch_native.ir.plan import Config
from torch_native.runtime import disk_cache, toolchain
from torch_native.runtime.artifact import Artifact, HostFunction
from torch_native.runtime.devices import Device
from torch_native.runtime.keys import kernel_key

_loaded: dict[tuple[Config, str], HostFunction] = {}  # never emptied: a CUDA graph may hold any of them
compiled_count = 0  # kernels that this process has compiled


def entry_path(config: Config, architecture: str) -> Path:
    return disk_cache.entry_path(kernel_key(config, architecture, toolchain.compiler().settings()))


def _stored(path: Path) -> Artifact | None:
    found = disk_cache.read_entry(path, "o", "ptx")
    return Artifact(found[0], found[1].decode()) if found else None


def is_compiled(config: Config, architecture: str) -> bool:
    return _stored(entry_path(config, architecture)) is not None


def artifact(config: Config, architecture: str, quiet: bool = False) -> Artifact:
    compiler = toolchain.compiler()

    def read_or_compile() -> Artifact:
        global compiled_count
        path = entry_path(config, architecture)
        if found := _stored(path):
            return found
        title = f"torch_native: compiling kernel {compiled_count + 1} ({config.name})"
        with tqdm(desc=title, bar_format="{desc}", leave=False, disable=quiet or None):
            compiled: Artifact = compiler.compile_kernel(config, architecture)
        compiled_count += 1
        disk_cache.write_entry(path, o=compiled.object_file, ptx=compiled.ptx.encode())
        return compiled

    return toolchain.uninterrupted(read_or_compile)


def host_function(config: Config, architecture: str, device: Device) -> HostFunction:
    key = (config, architecture)
    if key not in _loaded:
        found = artifact(config, architecture)
        loader = toolchain.loader()
        with toolchain.lock, torch.cuda.device(device):
            _loaded[key] = _loaded.get(key) or loader.load(found)
    return _loaded[key]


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
