"""How we save a tensor that torch's own op would not, and that a program may therefore overwrite before backward."""

from __future__ import annotations

import torch
from torch import Tensor

from torch_native.dispatch import native
from torch_native.dispatch.arguments import PLAIN_TYPES
from torch_native.planning.tuning import HOST
from torch_native.torch_private import is_traced


def snapshot(tensor: Tensor) -> Tensor:
    """A stand-in that keeps the present values and passes gradients on. `cpp/snapshot.h` copies only before a write."""
    if type(tensor) not in PLAIN_TYPES:  # a compiler's placeholder, whose graph has no writes
        return tensor
    module = native.module()
    if not module or is_traced() or _is_better_copied(tensor):
        return tensor.clone()
    shared: Tensor | None = module.snapshot(tensor)
    return tensor.clone() if shared is None else shared


def _is_better_copied(tensor: Tensor) -> bool:
    """Threads may share a weight. And it may lie in a large buffer that is freed until backward, as FSDP's is."""
    is_weight = isinstance(tensor, torch.nn.Parameter) or 2 * tensor.nbytes < tensor.untyped_storage().nbytes()
    return is_weight and tensor.nbytes <= HOST.copied_snapshot_bytes
