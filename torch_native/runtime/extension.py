"""Has a helper build a C++ file into the disk cache, and loads it."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import shlex
import shutil
import sysconfig
from contextlib import suppress
from importlib.machinery import ExtensionFileLoader
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType

import torch

from torch_native.runtime import disk_cache, entries, helpers
from torch_native.runtime.extension_builder import Recipe

_NAME = "torch_native_replay"
_FLAGS = (
    "-O2", "-std=c++20", "-shared", "-fPIC", "-fvisibility=hidden", "-pipe", "-Wall", "-Wextra", "-DNDEBUG",
    "-DAT_PER_OPERATOR_HEADERS", "-DPY_SSIZE_T_CLEAN",
)  # fmt: skip
_LIBRARIES = ("-lc10", "-ltorch_cpu", "-ltorch_python")


class BuildError(Exception):
    """What is missing, or what the compiler said."""


def path_for(source: Path) -> Path:
    identity = repr((torch.__version__, torch.version.git_version, sysconfig.get_config_var("SOABI"), _FLAGS))
    code = b"".join(path.read_bytes() for path in (source, *sorted(source.parent.glob("*.h"))))
    return disk_cache.entry_path(f"{source.stem}-{hashlib.sha256(identity.encode() + code).hexdigest()[:32]}")


def command_for(source: Path) -> list[str]:
    """It lacks only the output."""
    root = Path(torch.__file__).parent
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    includes = ["-isystem", str(root / "include"), "-isystem", sysconfig.get_config_var("INCLUDEPY")]
    return [*compiler, *_FLAGS, *includes, str(source), f"-L{root / 'lib'}", *_LIBRARIES]


def cached(source: Path) -> bytes | None:
    found = entries.read(path_for(source), "so")
    return found[0] if found else None


class Build:
    """One that is under way. It goes on if this process ends, and processes that start together share it."""

    def __init__(self, source: Path) -> None:
        command = command_for(source)
        if not shutil.which(command[0]):
            raise BuildError(f"there is no C++ compiler ({command[0]} was not found)")
        self.process = os.getpid()  # a forked child must not take its parent's answer
        socket = helpers.start("torch_native.runtime.extension_builder", os.environ, is_silent=True)
        self._connection = Connection(socket.detach())
        with suppress(ConnectionError):
            self._connection.send(Recipe(command, path_for(source)))

    def has_ended(self) -> bool:
        return self._connection.poll()

    def result(self) -> bytes | None:
        """The library, or None if the build was killed."""
        answer: bytes | str | None = None
        with self._connection, suppress(EOFError, OSError):
            answer = self._connection.recv()
        if isinstance(answer, str):
            raise BuildError(answer)
        return answer


def load(library: bytes) -> ModuleType:
    """From memory, so that it works on a full disk, and where temporary files may not be executed."""
    descriptor = os.memfd_create(_NAME)  # it stays open, since the loader knows a library by its path
    path = Path(f"/proc/self/fd/{descriptor}")
    path.write_bytes(library)
    spec = importlib.util.spec_from_loader(_NAME, ExtensionFileLoader(_NAME, str(path)), origin=str(path))
    assert spec is not None
    return importlib.util.module_from_spec(spec)
