"""Compiled kernels: from the disk cache, or else from the compile server."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tqdm import tqdm

from torch_native.ir.plan import Config
from torch_native.runtime import compile_client, disk_cache
from torch_native.runtime.artifact import Artifact, Job
from torch_native.runtime.compile_client import Order
from torch_native.runtime.keys import kernel_key

compiled_count = 0  # kernels that this process has waited for
_left_to_idle_cores: dict[tuple[Config, str], tuple[float, float]] = {}  # each one's rank, and since when it has that


def entry_path(config: Config, architecture: str) -> Path:
    return disk_cache.entry_path(kernel_key(config, architecture))


def is_compiled(config: Config, architecture: str) -> bool:
    return Artifact.read(entry_path(config, architecture)) is not None


def artifact(config: Config, architecture: str) -> Artifact:
    return artifacts([config], architecture)[config]


def artifacts(
    configs: Iterable[Config], architecture: str, meanwhile: Callable[[], None] = lambda: None
) -> dict[Config, Artifact]:
    """Those that are missing compile side by side. If there are any, `meanwhile` runs before the wait."""
    global compiled_count
    found = {}
    orders = {}
    for config in dict.fromkeys(configs):
        path = entry_path(config, architecture)
        if stored := Artifact.read(path):
            found[config] = stored
        else:
            orders[config] = Order(Job(config, architecture, path))
    if orders:
        meanwhile()
    for config, order in orders.items():
        title = f"torch_native: compiling kernel {compiled_count + 1} ({config.name})"
        with tqdm(desc=title, bar_format="{desc}", leave=False, disable=None):
            found[config] = order.result()
        compiled_count += 1
    return found


def compile_when_idle(ranks: Mapping[Config, float], architecture: str) -> None:
    """Nothing waits for these. Idle cores take those of the lowest rank first."""
    jobs = []
    for config, rank in ranks.items():
        earlier_rank, _ = _left_to_idle_cores.get((config, architecture), (math.inf, 0))
        if rank < earlier_rank:
            _left_to_idle_cores[config, architecture] = (rank, time.monotonic())
            jobs.append(Job(config, architecture, entry_path(config, architecture), rank))
    if missing := [job for job in jobs if not job.path.exists()]:
        compile_client.compile_when_idle(missing)


def seconds_left_to_idle_cores(config: Config, architecture: str) -> float:
    _, since = _left_to_idle_cores[config, architecture]
    return time.monotonic() - since


def precompile(configs: Iterable[Config], architecture: str, jobs: int | None = None) -> int:
    """Puts these kernels into the disk cache, side by side. Returns how many were missing."""

    def ensure(config: Config) -> None:
        Order(Job(config, architecture, entry_path(config, architecture))).result()

    missing = [config for config in dict.fromkeys(configs) if not is_compiled(config, architecture)]
    if missing:
        with ThreadPoolExecutor(jobs or compile_client.most_workers()) as pool:
            for _ in tqdm(
                pool.map(ensure, missing), "torch_native: compiling", len(missing), unit="kernel", disable=None
            ):
                pass
    return len(missing)
