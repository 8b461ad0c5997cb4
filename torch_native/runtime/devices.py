"""Where a plan runs: on a CUDA device, or in the interpreter."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from torch_native.hw_caps import HWCaps
from torch_native.torch_private import nvml_device_count

Device = int | HWCaps  # a CUDA device's index, INTERPRETER, or the caps of a card that is only planned for
INTERPRETER = -1

interpreting = 0  # how many `interpret()` blocks are open

_ASKS_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"


@cache
def has_driver() -> bool:
    """Whether torch is built for CUDA, and CUDA's driver is installed."""
    try:
        return bool(torch.version.cuda and ctypes.CDLL("libcuda.so.1"))
    except OSError:
        return False


def may_have_gpu() -> bool:
    """Unlike torch's checks, this never starts the driver, which a forked child could then not use."""
    return has_driver() and (torch.cuda.is_initialized() or nvml_device_count() != 0)


@contextmanager
def without_starting_cuda() -> Iterator[None]:
    """For code that asks torch whether CUDA is available, as fake tensors do."""
    is_set = _ASKS_NVML in os.environ
    os.environ.setdefault(_ASKS_NVML, "1")
    try:
        yield
    finally:
        if not is_set:
            os.environ.pop(_ASKS_NVML, None)
