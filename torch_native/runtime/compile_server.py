"""The helper that compiles kernels. It imports the DSL once, and forks a worker for each kernel.

A request is a socket of its own, with a list of jobs. An awaited job is answered there, with an `Artifact` or with the
text of an error. The server and its workers end when the process that started it does.
"""

from __future__ import annotations

import heapq
import itertools
import multiprocessing
import os
import socket
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from torch_native.runtime import entries
from torch_native.runtime.artifact import Artifact, Job
from torch_native.runtime.keys import kernel_key

_COMPILER = "torch_native.runtime.compiler"
_SHARED_FOLDER = tempfile.gettempdir()
_PATIENCE = 3  # seconds to wait for another worker that has the same kernel; one of low priority may be starved
_TRIM_INTERVAL = 60  # seconds


class Request(NamedTuple):
    jobs: list[Job]
    idle_workers: int  # the most on this host, over all of a user's servers
    cache_limit: int


class Server:
    def __init__(self) -> None:
        self.waiting: list[tuple[float, int, Job]] = []  # a heap of those that nobody awaits
        self.order = itertools.count()
        self.workers: dict[BaseProcess, int | None] = {}  # with the slot of each that runs on an idle core
        self.idle_workers = 0
        self.limits: dict[Path, int] = {}  # of each folder that has been written to
        self.next_trim = time.monotonic() + _TRIM_INTERVAL

    def serve(self, control: socket.socket) -> None:
        while True:
            if control in wait([control, *(worker.sentinel for worker in self.workers)]):
                _, descriptors, _, _ = socket.recv_fds(control, 1, 1)
                if not descriptors:
                    return
                with Connection(descriptors[0]) as connection, suppress(EOFError, OSError):  # its sender may be gone
                    self.take(connection.recv(), connection)
            self.workers = {worker: slot for worker, slot in self.workers.items() if worker.is_alive()}
            self.use_idle_cores()
            if time.monotonic() > self.next_trim:
                self.next_trim = time.monotonic() + _TRIM_INTERVAL
                self.workers[_fork(self.trim)] = None

    def take(self, request: Request, connection: Connection) -> None:
        self.idle_workers = request.idle_workers
        for job in request.jobs:
            self.limits[job.path.parent] = request.cache_limit
            if job.rank is None:
                self.workers[_fork(_answer, job, connection)] = None
            else:
                heapq.heappush(self.waiting, (job.rank, next(self.order), job))

    def use_idle_cores(self) -> None:
        for slot in sorted(set(range(self.idle_workers)) - set(self.workers.values())):
            if self.waiting:
                _, _, job = heapq.heappop(self.waiting)
                self.workers[_fork(_compile_when_idle, job, slot)] = slot

    def trim(self) -> None:
        """Listing a full cache takes as long as a compile, so no request waits for it."""
        for folder, limit in self.limits.items():
            entries.trim(folder, limit)

    def stop(self) -> None:
        for worker in self.workers:
            worker.kill()
            worker.join()
        self.trim()


def main(control: socket.socket) -> None:
    with suppress(Exception):  # each worker then fails in the same way, and says why
        import_module(_COMPILER)
    server = Server()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        tempfile.tempdir = folder  # so that a worker which is killed leaves nothing
        try:
            server.serve(control)
        finally:
            server.stop()


def _fork(work: Callable[..., None], *arguments: object) -> BaseProcess:
    worker = multiprocessing.get_context("fork").Process(target=work, args=arguments)
    worker.start()
    return worker


def _answer(job: Job, connection: Connection) -> None:
    try:
        answer: Artifact | str = _read_or_compile(job)
    except Exception:
        answer = traceback.format_exc()
    with suppress(OSError):
        connection.send(answer)


def _compile_when_idle(job: Job, slot: int) -> None:
    """An error is reported if the kernel is ever needed."""
    os.nice(19)
    lock = Path(_SHARED_FOLDER, f"torch_native-{os.getuid()}-{slot}.lock")
    with suppress(Exception), FileLock(lock):
        _read_or_compile(job)


def _read_or_compile(job: Job) -> Artifact:
    with entries.building(job.path, _PATIENCE):
        if found := Artifact.read(job.path):
            return found
        if kernel_key(job.config, job.architecture) != job.path.stem:
            raise RuntimeError("torch_native or the CuTe DSL has changed on disk since this program started")
        artifact: Artifact = import_module(_COMPILER).compile_kernel(job.config, job.architecture)
        artifact.write(job.path)
        return artifact
