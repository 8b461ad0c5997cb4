"""Where the disk cache is, and how large it may grow."""

from __future__ import annotations

import os
from pathlib import Path

from torch_native.torch_private import torch_home

DEFAULT_MEGABYTES = 1000  # about 30,000 kernels


def directory() -> Path:
    named = os.environ.get("TORCH_NATIVE_CACHE_DIR") or Path(torch_home(), "torch_native")
    return Path(named).expanduser().absolute()


def entry_path(key: str) -> Path:
    return directory() / f"{key}.zip"


def limit() -> int:
    """In bytes."""
    megabytes = os.environ.get("TORCH_NATIVE_CACHE_MB") or str(DEFAULT_MEGABYTES)
    if not megabytes.isdecimal():
        raise ValueError(f"TORCH_NATIVE_CACHE_MB must be a whole number, not {megabytes!r}")
    return int(megabytes) * 10**6
