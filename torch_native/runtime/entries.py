"""The files of the disk cache. It is disposable: whatever cannot be read is compiled again."""

from __future__ import annotations

import os
import re
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

# The folder may hold files of the user's too.
_OURS = re.compile(r"(sm_\d+a|replay)-[0-9a-f]{32}\.(zip|lock|[0-9a-f]{32}\.draft)")


class Stored(NamedTuple):
    last_used: float
    size: int
    path: Path


def read(path: Path, *suffixes: str) -> list[bytes] | None:
    """An entry's checksums catch damage, and the names inside it a file that was put in another's place."""
    try:
        with zipfile.ZipFile(path) as entry:
            found = [entry.read(f"{path.stem}.{suffix}") for suffix in suffixes]
    except (OSError, zipfile.BadZipFile, zlib.error, KeyError, EOFError, ValueError, RuntimeError):
        return None
    with suppress(OSError):
        os.utime(path)  # which marks it as used
    return found


def write(path: Path, **by_suffix: bytes) -> None:
    """Readers see a whole entry or none. A folder that is read-only or full costs only the next process's time."""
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


@contextmanager
def building(path: Path, patience: float) -> Iterator[None]:
    """Waits up to so many seconds for any other process that builds this entry. The lock only saves work."""
    lock = path.with_suffix(".lock")
    with ExitStack() as stack:
        with suppress(OSError):  # the time is up, or the folder cannot be written
            stack.enter_context(FileLock(lock).acquire(patience, poll_interval=0.01))
            stack.callback(_remove, lock)
        yield


def stored(folder: Path) -> list[Stored]:
    """The entries, and what killed builds have left. The least recently used come first."""
    found = []
    for path in folder.glob("*"):
        if _OURS.fullmatch(path.name):
            with suppress(FileNotFoundError):
                status = path.stat()
                found.append(Stored(status.st_mtime, status.st_size, path))
    return sorted(found)


def trim(folder: Path, limit: int) -> None:
    """Deletes the least recently used until the rest take no more than so many bytes."""
    files = stored(folder)
    total = sum(file.size for file in files)
    for file in files:
        if total <= limit:
            return
        _remove(file.path)
        total -= file.size


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
