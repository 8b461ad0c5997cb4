"""Gives a compiled kernel the name that profilers show. So ops that share a kernel do not each compile it."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator

from torch_native.runtime.artifact import Artifact

_STRING_TABLE = 3  # the type of such a section in an ELF file


def renamed(artifact: Artifact, name: str) -> tuple[bytes, bytes]:
    """The cubin, and its kernel's symbol. That is cut to the length of the DSL's own, so that nothing has to move."""
    (old,) = re.findall(rb"\.entry (\w+)", artifact.ptx.encode())
    new = re.sub(rb"\W+", b"_", name.encode())[: len(old)]

    def rewritten(text: bytes) -> bytes:
        return text.replace(old, new).ljust(len(text), b"\0")

    cubin = bytearray(artifact.cubin)
    for table in _string_tables(artifact.cubin):
        cubin[table] = b"\0".join(map(rewritten, artifact.cubin[table].split(b"\0")))
    return bytes(cubin), new


def _string_tables(elf: bytes) -> Iterator[slice]:
    first, header_size, count = struct.unpack_from("<40xQ10xHH", elf)
    for number in range(count):
        kind, start, size = struct.unpack_from("<4xI16xQQ", elf, first + number * header_size)
        if kind == _STRING_TABLE:
            yield slice(start, start + size)
