"""How we save a tensor that torch's own op would not, and that a program may therefore overwrite before backward."""

from __future__ import annotations

from torch import Tensor

from torch_native.dispatch import native
from torch_native.dispatch.arguments import PLAIN_TYPES
from torch_native.torch_private import is_traced


def snapshot(tensor: Tensor) -> Tensor:
    """A stand-in that keeps the present values and passes gradients on. `cpp/snapshot.h` copies only before a write."""
    if type(tensor) not in PLAIN_TYPES:  # a compiler's placeholder, whose graph has no writes
        return tensor
    module = native.module()
    if not module or is_traced():
        return tensor.clone()
    kept: Tensor = module.snapshot(tensor)
    return kept
