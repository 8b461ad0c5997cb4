"""The helper that builds the C++ extension. It answers with the library, or with why there is none."""

from __future__ import annotations

import socket
import subprocess
import tempfile
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from torch_native.runtime import entries

_PATIENCE = 300  # seconds to wait for another process's build


class Recipe(NamedTuple):
    command: list[str]  # without its output
    entry: Path


def main(channel: socket.socket) -> None:
    with Connection(channel.detach()) as connection:
        recipe: Recipe = connection.recv()
        try:
            answer = _read_or_build(recipe)
        except OSError as error:
            answer = f"the C++ build failed: {error}"
        with suppress(OSError):  # whoever asked may have ended
            connection.send(answer)


def _read_or_build(recipe: Recipe) -> bytes | str | None:
    """None if the compiler was killed."""
    compiler = recipe.command[0]
    with entries.building(recipe.entry, _PATIENCE):
        if found := entries.read(recipe.entry, "so"):
            return found[0]
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "extension.so")
            done = subprocess.run([*recipe.command, "-o", output], capture_output=True, text=True, errors="replace")
            if done.returncode < 0:
                return None
            if done.returncode:
                errors = [line for line in done.stderr.splitlines() if "error" in line.lower()]
                return f"{compiler} could not build the extension: {(errors or [done.stderr])[0].strip()}"
            library = output.read_bytes()
        entries.write(recipe.entry, so=library)
        return library
