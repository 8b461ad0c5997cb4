"""The disk cache of compiled code. It is disposable: whatever cannot be read is compiled again."""

from __future__ import annotations

import hashlib
import os
import platform
import re
import uuid
import zipfile
import zlib
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from torch_native.plans.configs import Config
from torch_native.runtime import toolchain
from torch_native.torch_private import torch_home

_PACKAGES = ("nvidia-cutlass-dsl", "apache-tvm-ffi")


class Artifact(NamedTuple):
    object_file: bytes  # the host function, with the machine code of its kernel
    ptx: str


def directory() -> Path:
    return Path(os.environ.get("TORCH_NATIVE_CACHE_DIR") or Path(torch_home(), "torch_native")).expanduser()


def _processor() -> tuple[str, list[str]]:
    """The DSL builds a kernel's host function for the instruction sets of the CPU that it runs on."""
    features = re.findall(r"(?m)^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text())
    return platform.machine(), sorted(set(" ".join(features).split()))


@cache
def _build_identity() -> str:
    """Everything that a kernel depends on besides its configuration and its architecture."""
    package = Path(__file__).parent.parent
    paths = *package.glob("kernels/*.py"), *package.glob("plans/*.py"), package / "runtime/compiler.py"
    sources = [path.read_bytes() for path in sorted(paths)]
    versions = sorted({(name, found.version) for name in _PACKAGES for found in metadata.distributions(name=name)})
    digest = hashlib.sha256(b"".join(sources)).hexdigest()
    return repr((digest, versions, toolchain.compiler().settings(), _processor()))


def entry_path(config: Config, architecture: str) -> Path:
    digest = hashlib.sha256(repr((_build_identity(), config)).encode()).hexdigest()
    return directory() / f"{architecture}-{digest[:32]}.zip"


def read(path: Path) -> Artifact | None:
    found = read_entry(path, "o", "ptx")
    return Artifact(found[0], found[1].decode()) if found else None


def write(path: Path, artifact: Artifact) -> None:
    write_entry(path, o=artifact.object_file, ptx=artifact.ptx.encode())


def read_entry(path: Path, *suffixes: str) -> list[bytes] | None:
    """An entry's checksums catch damage, and the names inside it a file that was put in another's place."""
    try:
        with zipfile.ZipFile(path) as entry:
            return [entry.read(f"{path.stem}.{suffix}") for suffix in suffixes]
    except (OSError, zipfile.BadZipFile, zlib.error, KeyError, EOFError, ValueError, RuntimeError):
        return None


def write_entry(path: Path, **by_suffix: bytes) -> None:
    """Readers see a whole entry or none. A folder that cannot be written costs only the next process's time."""
    draft = path.with_suffix(f".{uuid.uuid4().hex}.draft")
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as entry:
                for suffix, content in by_suffix.items():
                    entry.writestr(f"{path.stem}.{suffix}", content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
