"""The name of a kernel in the disk cache: a digest of all that its code depends on."""

from __future__ import annotations

import hashlib
import platform
import re
from collections.abc import Mapping
from functools import cache
from importlib import metadata
from pathlib import Path

from torch_native.ir.plan import Config
from torch_native.runtime.bodies import BODIES

_ROOT = Path(__file__).parents[2]
_COMPILER = Path(__file__).with_name("compiler.py")
_PACKAGES = ("nvidia-cutlass-dsl", "apache-tvm-ffi")
_IMPORT = re.compile(rb"^from (torch_native[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def kernel_key(config: Config, architecture: str, settings: Mapping[str, object]) -> str:
    """`settings` are the compiler's."""
    identity = repr((_body_digest(BODIES[type(config)]), _machine(), settings, config))
    return f"{architecture}-{hashlib.sha256(identity.encode()).hexdigest()[:32]}"


def sources_of(module: str) -> dict[Path, bytes]:
    """That of a module, and of each module of ours that it imports, directly or not."""
    found: dict[Path, bytes] = {}
    pending = [module]
    while pending:
        path = _ROOT.joinpath(*pending.pop().split(".")).with_suffix(".py")
        if path in found or not path.is_file():  # a package, or a name in a module
            continue
        found[path] = path.read_bytes()
        for origin, names in _IMPORT.findall(found[path]):
            pending.append(origin.decode())
            pending += [f"{origin.decode()}.{name}" for name in re.findall(r"\w+", names.decode())]
    return found


@cache
def _body_digest(body: str) -> str:
    """An edit to one body leaves the kernels of the others in the cache."""
    module, _, _ = body.partition(":")
    sources = [source for _, source in sorted(sources_of(module).items())]
    return hashlib.sha256(b"".join([_COMPILER.read_bytes(), *sources])).hexdigest()


@cache
def _machine() -> str:
    """The DSL builds a kernel's host function for the instruction sets of the CPU that it runs on."""
    versions = sorted({(name, found.version) for name in _PACKAGES for found in metadata.distributions(name=name)})
    features = re.findall(r"(?m)^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text())
    return repr((versions, platform.machine(), sorted(set(" ".join(features).split()))))
