"""This process's side of `compile_server.py`. A forked child shares its parent's server."""

from __future__ import annotations

import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from multiprocessing import Pipe
from multiprocessing.connection import Connection

import psutil
from loky import cpu_count

from torch_native.locks import fork_safe_lock
from torch_native.runtime import disk_cache, helpers, keys
from torch_native.runtime.artifact import Artifact, Job
from torch_native.runtime.compile_server import Request

_WORKER_BYTES = 1 << 30  # of free memory for each worker, which takes about a quarter of that
_MOST_IDLE_WORKERS = 16

_lock = fork_safe_lock()
_server: socket.socket | None = None


class Order:
    """A job that starts at once."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.server = start_server()  # which lives for as long as its socket is held
        self.connection = _send(self.server, [job])

    def result(self) -> Artifact:
        """If the worker or the server was killed, a new server has one more try."""
        answer = _receive(self.connection)
        if answer is None:
            _give_up_on(self.server)
            self.server = start_server()
            answer = _receive(_send(self.server, [self.job]))
        if isinstance(answer, Artifact):
            return answer
        switches = f" with {', '.join(keys.switches())} set" if keys.switches() else ""
        cause = RuntimeError(answer or "the compiler's process died, twice")
        raise RuntimeError(f"the CuTe DSL could not compile a kernel ({self.job.config.name}){switches}") from cause


def most_workers() -> int:
    """What the cores and the free memory allow."""
    return max(1, min(int(cpu_count()), psutil.virtual_memory().available // _WORKER_BYTES))


def idle_workers() -> int:
    """For kernels that nobody waits for."""
    wanted = os.environ.get("TORCH_NATIVE_IDLE_JOBS")
    if wanted and not wanted.isdecimal():
        raise ValueError(f"TORCH_NATIVE_IDLE_JOBS must be a whole number, not {wanted!r}")
    return int(wanted) if wanted else _usual_idle_workers()


@cache
def _usual_idle_workers() -> int:
    return min(most_workers() - 1, _MOST_IDLE_WORKERS)


def compile_when_idle(jobs: Sequence[Job]) -> None:
    _send(start_server(), jobs).close()


def start_server() -> socket.socket:
    """It takes a second or two until it compiles."""
    global _server
    with _lock:
        if _server is None:
            others = {name: value for name, value in os.environ.items() if not name.startswith(keys.SWITCH_PREFIX)}
            environment = others | keys.switches() | {"CUDA_VISIBLE_DEVICES": "", "OPENBLAS_NUM_THREADS": "1"}
            _server = helpers.start("torch_native.runtime.compile_server", environment)
        return _server


def _give_up_on(server: socket.socket) -> None:
    global _server
    with _lock:
        if _server is server:
            _server = None


def _send(server: socket.socket, jobs: Sequence[Job]) -> Connection:
    """If the server is gone, the connection ends with no answer."""
    request = Request(list(jobs), idle_workers(), disk_cache.limit())
    ours, theirs = Pipe()
    try:
        with theirs:
            socket.send_fds(server, [b"?"], [theirs.fileno()], socket.MSG_NOSIGNAL)
        ours.send(request)
    except ConnectionError:
        _give_up_on(server)
    return ours


def _receive(connection: Connection) -> Artifact | str | None:
    with connection, suppress(EOFError, ConnectionError):
        answer: Artifact | str = connection.recv()
        return answer
    return None
