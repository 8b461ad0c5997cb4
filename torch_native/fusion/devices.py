"""The devices on which a function is fused."""

from __future__ import annotations

from torch import Tensor

from torch_native.dispatch.cards import planning_for
from torch_native.runtime import devices


def is_on_our_device(tensor: Tensor) -> bool:
    if tensor.is_meta:
        return planning_for.get() is not None
    return tensor.is_cuda or (tensor.is_cpu and devices.interpreting > 0)
