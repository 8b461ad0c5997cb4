"""Builds a C++ file into the disk cache, and loads it."""

from __future__ import annotations

import ctypes
import hashlib
import importlib.util
import os
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from types import ModuleType

import torch
from filelock import FileLock
from tqdm import tqdm

from torch_native.runtime import disk_cache

_NAME = "torch_native_replay"
FLAGS = ("-O2", "-DNDEBUG", "-std=c++20", "-fvisibility=hidden", "-Wall", "-Wextra")
_BUILD = """
import sys, tvm_ffi, torch.utils.cpp_extension as builder
name, source, folder, *flags = sys.argv[1:]
try:
    builder.load(name, [source], flags, build_directory=folder, verbose=True)
except Exception as error:
    sys.exit(str(error))
"""


class BuildError(Exception):
    """What is missing, or what the compiler said."""


def path_for(source: Path) -> Path:
    identity = repr((torch.__version__, torch.version.git_version, sysconfig.get_config_var("SOABI"), FLAGS))
    code = b"".join(path.read_bytes() for path in (source, *sorted(source.parent.glob("*.h"))))
    return disk_cache.entry_path(f"{source.stem}-{hashlib.sha256(identity.encode() + code).hexdigest()[:32]}")


def _tvm_ffi_folder() -> str:
    """The package is not imported, since that starts CUDA's driver."""
    (folder,) = importlib.util.find_spec("tvm_ffi").submodule_search_locations  # type: ignore[union-attr, misc]
    return folder


def build(source: Path, folder: Path) -> str:
    """Builds in a process of its own, and returns the compiler's output."""
    compiler = os.environ.get("CXX", "c++")
    if not shutil.which(compiler.split()[0]):
        raise BuildError(f"there is no C++ compiler ({compiler} was not found)")
    flags = (*FLAGS, "-isystem", shlex.quote(f"{_tvm_ffi_folder()}/include"))
    path = os.pathsep.join([os.environ.get("PATH", ""), sysconfig.get_path("scripts")])  # ninja is beside Python
    with tqdm(
        desc="torch_native: building the C++ call path, once", total=1, bar_format="{desc}", leave=False, disable=None
    ):
        done = subprocess.run(
            [sys.executable, "-c", _BUILD, _NAME, source, folder, *flags],
            env=os.environ | {"PATH": path},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
    if done.returncode == -signal.SIGINT:
        raise InterruptedError(f"the build of {source.name} was interrupted")
    if done.returncode:
        errors = [line for line in done.stdout.splitlines() if "error" in line.lower()]
        raise BuildError(f"{compiler} could not build {source.name}: {(errors or [done.stdout])[0].strip()}")
    return done.stdout


def load(source: Path) -> ModuleType:
    """Processes that start together wait for one build. A killed one leaves no lock and no entry."""
    ctypes.CDLL(f"{_tvm_ffi_folder()}/lib/libtvm_ffi.so", ctypes.RTLD_GLOBAL)  # the extension leaves its symbols open
    path = path_for(source)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as locks:
        binary = Path(folder, f"{_NAME}.so")
        if (found := disk_cache.read_entry(path, "so")) is None:
            with suppress(OSError):  # the cache may be read-only
                locks.enter_context(FileLock(path.with_suffix(".lock")))
            found = disk_cache.read_entry(path, "so")
        if found is None:
            build(source, Path(folder))
            disk_cache.write_entry(path, so=binary.read_bytes())
        else:
            binary.write_bytes(found[0])
        spec = importlib.util.spec_from_file_location(_NAME, binary)
        assert spec is not None
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)  # type: ignore[union-attr]
        return module
