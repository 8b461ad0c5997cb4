"""A kernel as the compiler gives it, and as the loader does."""

from __future__ import annotations

from typing import NamedTuple, Protocol

SYMBOL = "launch"  # of the host function in an object file


class Artifact(NamedTuple):
    object_file: bytes  # the host function, with the machine code of its kernel
    ptx: str


class HostFunction(Protocol):
    """A tvm-ffi function that launches one kernel."""

    def __call__(self, address: int, stream: int, /) -> None:
        """The address is that of a header and a parameter block."""

    def __chandle__(self) -> int:
        """The same function, for C."""
