"""The disk cache of compiled code. It is disposable: whatever cannot be read is compiled again."""

from __future__ import annotations

import os
import uuid
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path

from torch_native.torch_private import torch_home


def directory() -> Path:
    return Path(os.environ.get("TORCH_NATIVE_CACHE_DIR") or Path(torch_home(), "torch_native")).expanduser()


def entry_path(key: str) -> Path:
    return directory() / f"{key}.zip"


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
