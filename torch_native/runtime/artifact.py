"""What the compiler is asked for, and what it gives."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from torch_native.ir.plan import Config
from torch_native.runtime import entries

# The DSL's own list from SM90 on. It is repeated here because only a helper imports the DSL.
ARCHITECTURES = ("sm_90a", "sm_100a", "sm_103a", "sm_107a", "sm_110a", "sm_120a", "sm_121a")


class Artifact(NamedTuple):
    cubin: bytes
    ptx: str

    @classmethod
    def read(cls, path: Path) -> Artifact | None:
        found = entries.read(path, "cubin", "ptx")
        return cls(found[0], found[1].decode()) if found else None

    def write(self, path: Path) -> None:
        entries.write(path, cubin=self.cubin, ptx=self.ptx.encode())


class Job(NamedTuple):
    """A kernel to compile into the disk cache."""

    config: Config
    architecture: str
    path: Path
    rank: float | None = None  # idle cores take the lowest first. A job with none is awaited, and starts at once.
