"""The name of a kernel in the disk cache: a digest of all that its code depends on. It needs no import of the DSL."""

from __future__ import annotations

import ctypes
import hashlib
import os
import re
from contextlib import suppress
from functools import cache, lru_cache
from importlib import metadata
from pathlib import Path

from torch_native.ir.plan import Config
from torch_native.runtime.bodies import BODIES

_ROOT = Path(__file__).parents[2]
_COMPILER = Path(__file__).with_name("compiler.py")
_IMPORT = re.compile(rb"^from (torch_native[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
_CUDA_VERSIONS = (13, 12)  # the DSL has a package of compilers for each

SWITCH_PREFIX = "CUTE_DSL_"
# These say where files are and what is printed. Any other switch may affect the code.
_HARMLESS = re.compile(rf"{SWITCH_PREFIX}(LIBS|\w+_DIR|LOG_\w+|PRINT_\w+|KEEP\w*|\w+_STACKTRACE)")


def kernel_key(config: Config, architecture: str) -> str:
    fields = [_spelled(field) for field in config]
    identity = repr((_body_digest(BODIES[type(config)]), _toolchain(), fields))
    return f"{architecture}-{hashlib.sha256(identity.encode()).hexdigest()[:32]}"


@cache
def switches() -> dict[str, str]:
    """The DSL's environment variables, as they were when this process first needed a kernel."""
    return {name: value for name, value in sorted(os.environ.items()) if name.startswith(SWITCH_PREFIX)}


def sources_of(module: str) -> dict[Path, bytes]:
    """That of a module, and of each module of ours that it imports, directly or not."""
    found: dict[Path, bytes] = {}
    seen = set()
    pending = [module]
    while pending:
        if (name := pending.pop()) in seen:
            continue
        seen.add(name)
        path = _ROOT.joinpath(*name.split(".")).with_suffix(".py")
        if not path.is_file():  # a package, or a name in a module
            continue
        found[path] = path.read_bytes()
        for origin, names in _IMPORT.findall(found[path]):
            pending.append(origin.decode())
            pending += [f"{origin.decode()}.{name}" for name in re.findall(r"\w+", names.decode())]
    return found


@lru_cache(maxsize=1024, typed=True)
def _spelled(field: object) -> str:
    """A program is long, and many kernels share it."""
    return hashlib.sha256(repr(field).encode()).hexdigest()


@cache
def _body_digest(body: str) -> str:
    """An edit to one body leaves the kernels of the others in the cache."""
    module, _, _ = body.partition(":")
    sources = [source for _, source in sorted(sources_of(module).items())]
    return hashlib.sha256(b"".join([_COMPILER.read_bytes(), *sources])).hexdigest()


@cache
def _toolchain() -> str:
    """The DSL takes the newest of its compilers that the driver can run."""
    usable = [version for version in _CUDA_VERSIONS if version <= _driver_version()]
    compiler = next((version for version in usable if _versions_of(f"nvidia-cutlass-dsl-libs-cu{version}")), None)
    relevant = {name: value for name, value in switches().items() if not _HARMLESS.fullmatch(name)}
    return repr((_versions_of("nvidia-cutlass-dsl"), compiler, relevant))


def _versions_of(package: str) -> list[str]:
    return sorted({found.version for found in metadata.distributions(name=package)})


def _driver_version() -> int:
    """The major version of CUDA that it runs, or the newest if there is no driver. Asking does not start it."""
    version = ctypes.c_int(1000 * max(_CUDA_VERSIONS))
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000
