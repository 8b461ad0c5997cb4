"""Calls that go to ATen while they lack a kernel: all of them inside `precompiling()`, and otherwise the copies."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from torch_native.dispatch import native
from torch_native.dispatch.strict import is_strict
from torch_native.errors import NotOurs, PutOff
from torch_native.planning.host_tuning import HOST
from torch_native.runtime import compile_client, kernel_cache
from torch_native.runtime.devices import INTERPRETER
from torch_native.runtime.executable import Executable

_blocks: list[list[tuple[Executable, str]]] = []  # for each open block, the calls that it has put off, with their names


@contextmanager
def precompiling(jobs: int | None = None) -> Iterator[None]:
    """Compiles what the calls of this block need, so that the same calls compile nothing afterwards.

    Under `enable()`, a call that lacks a kernel runs on ATen, and has ATen's bits. When the block ends, so many
    processes compile those kernels side by side; by default there is one for each core. It holds for every thread.
    """
    put_off: list[tuple[Executable, str]] = []
    module = native.wait()
    _blocks.append(put_off)
    if module:
        module.hurry(1)
    try:
        yield
    finally:
        _blocks[:] = [block for block in _blocks if block is not put_off]
        if module:
            module.hurry(-1)
    for architecture in {each.caps.architecture for each, _ in put_off}:
        plans = (each.plan for each, _ in put_off if each.caps.architecture == architecture)
        kernel_cache.precompile((launch.config for plan in plans for launch in plan.launches), architecture, jobs)
    for executable, name in put_off:
        executable.load(name)


def put_off_if_new(executable: Executable, name: str, has_atens_bits: bool) -> None:
    """For a call that ATen can serve in our place. Outside a block, that must not change a bit."""
    if not (_blocks or has_atens_bits) or not (missing := executable.uncompiled(name)):
        return
    for block in _blocks[-1:]:
        block.append((executable, name))
        raise NotOurs
    is_captured = executable.device != INTERPRETER and torch.cuda.is_current_stream_capturing()
    if is_strict() or is_captured or not compile_client.idle_workers():
        return
    architecture = executable.caps.architecture
    kernel_cache.compile_when_idle(dict.fromkeys(missing, HOST.copy_rank), architecture)
    # The kernel may never arrive: the cache can be read-only, and the cores busy.
    if all(kernel_cache.seconds_left_to_idle_cores(each, architecture) < HOST.put_off_seconds for each in missing):
        raise PutOff
