"""Every private torch name that the package uses. Most are here because their public forms cost microseconds."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode"]

_C: Any = torch._C

# Builds of torch without CUDA lack these two, and never call them.
current_device = getattr(_C, "_cuda_getDevice", torch.cuda.current_device)
current_stream = getattr(_C, "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream)

empty_cuda = _C._dynamo.guards._empty_strided_cuda
empty_cpu = _C._dynamo.guards._empty_strided_cpu
increment_versions = _C._increment_version
_dispatch_mode_count = _C._len_torch_dispatch_stack
is_transforming = _C._are_functorch_transforms_active
_is_jit_tracing = _C._is_tracing

torch_home = torch.hub._get_torch_home

PLACEHOLDER_TYPES = (FakeTensor, FunctionalTensor)


def is_watched() -> bool:
    """Whether a dispatch mode, a tracer or forward AD expects to see every op. A guard notices `torch.func` itself."""
    return _dispatch_mode_count() > 0 or _is_jit_tracing() or forward_ad._current_level >= 0


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether a tensor is batched or carries a tangent."""
    return bool(_C._functorch.is_functorch_wrapped_tensor(tensor)) or forward_ad.unpack_dual(tensor).tangent is not None


def guard_for(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A check that as many tensors differ from these only in their addresses. It keeps none alive."""
    if len(set(map(id, tensors))) < len(tensors):  # torch's guard takes no tensor twice
        each = [guard_for([tensor]) for tensor in tensors]
        return lambda *others: all(map(operator.call, each, others))
    guards = _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return guards.check  # type: ignore[no-any-return]


def key_set(key: str) -> Any:
    return _C.DispatchKeySet(getattr(_C.DispatchKey, key))


def schema_of(overload: Any) -> Any:
    return overload._schema


def unregister(library: torch.library.Library) -> None:
    library._destroy()
