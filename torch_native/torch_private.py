"""Every private torch name that the Python code uses, but for those of Dynamo in `fusion/dynamo_private.py`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch._ops import OpOverload
from torch._prims_common import compute_elementwise_output_strides, suggest_memory_format
from torch._subclasses import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as _dispatch_modes
from torch.utils._pytree import tree_map_only

__all__ = [
    "FakeTensorMode",
    "OpOverload",
    "compute_elementwise_output_strides",
    "suggest_memory_format",
    "tree_map_only",
]

Hidden = TypeVar("Hidden", bound=Callable[..., object])

Subclass = TypeVar("Subclass", bound=torch.Tensor)

Extent = Any  # of a traced tensor, or another traced number: a plain number, or an expression of sympy's

KernelHandle = Any  # what `torch.library.get_kernel` returns

_C: Any = torch._C
_PRE_DISPATCH = _C.DispatchKey.PreDispatch

# Builds of torch without CUDA lack this, and never call it.
current_stream = getattr(_C, "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream)

empty_cuda = _C._dynamo.guards._empty_strided_cuda
empty_cpu = _C._dynamo.guards._empty_strided_cpu
increment_versions = _C._increment_version
is_transforming = _C._are_functorch_transforms_active
has_function_mode = _C._is_torch_function_mode_enabled
is_functional = torch._is_functional_tensor
foreach_norm_of_torch = torch._foreach_norm
has_storage = _C._has_storage
shares_storage = _C._is_alias_of
storage_address = _C._data_address
below_autograd = _C._AutoDispatchBelowADInplaceOrView
without_autocast = _C._DisableAutocast
without_torch_function = _C.DisableTorchFunction
without_dispatch_modes = _disable_current_modes
parse_to = _C._nn._parse_to  # the device, dtype, non_blocking and memory format among the arguments of `Tensor.to`
profiler_event = _C._profiler._RecordFunctionFast
nvml_device_count: Callable[[], int] = torch.cuda._device_count_nvml  # negative if it cannot tell
torch_home: Callable[[], str] = torch.hub._get_torch_home

PLACEHOLDER_TYPES = (FakeTensor, FunctionalTensor)
SYMBOLIC_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)


def address_of(tensor: torch.Tensor) -> int:
    """Unlike `data_ptr`, this leaves a copy-on-write tensor as it is, and tells where an empty one would start."""
    return storage_address(tensor) + tensor.storage_offset() * tensor.element_size()  # type: ignore[no-any-return]


def implementation_address(tensor: torch.Tensor) -> int:
    """That of its TensorImpl."""
    return tensor._cdata


def opaque_tensor(kind: type[Subclass]) -> Subclass:
    """Even a question about its sizes goes to the class's `__torch_dispatch__`."""
    return kind._make_wrapper_subclass(kind, (), device=torch.device("cpu"), dispatch_sizes_strides_policy="sizes")


def is_traced() -> bool:
    """Whether a dispatch mode or a tracer expects to see every op."""
    before_dispatch = _C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    return bool(_C._len_torch_dispatch_stack() or before_dispatch or _C._is_tracing())


def is_watched() -> bool:
    """Whether a call has to go through the dispatcher, whatever its tensors are."""
    return is_traced() or is_transforming() or forward_ad._current_level >= 0


def is_checkpointed() -> bool:
    """Whether a checkpoint, torch's or another library's, takes the tensors that autograd saves now."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(False)
    return hooks is not None and "checkpoint" in (getattr(hooks[0], "__module__", None) or "")


def is_in_a_backward_pass() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def has_only_plain_modes() -> bool:
    """Whether all that watches is dispatch modes which build no graph, such as a counter of FLOPs."""
    before_dispatch = _C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    is_tracing = before_dispatch or _C._is_tracing() or any(mode.is_infra_mode() for mode in _dispatch_modes())
    return not (is_tracing or is_transforming() or forward_ad._current_level >= 0)


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether a tensor is batched or carries a tangent."""
    return bool(_C._functorch.is_functorch_wrapped_tensor(tensor)) or forward_ad.unpack_dual(tensor).tangent is not None


def hidden_from_dynamo(function: Hidden) -> Hidden:
    """Dynamo compiles neither this function nor those that it calls. Unlike `compiler.disable`, it is free."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def has_only_device_modes() -> bool:
    """Whether each torch function mode, if there is any, only sets the default device."""
    modes = map(_C._get_function_stack_at, range(_C._len_torch_function_stack()))
    return all(type(mode).__name__ == "DeviceContext" for mode in modes)


@contextmanager
def noting_saved_tensors(saved: list[torch.Tensor]) -> Iterator[None]:
    """It works while Dynamo has switched such hooks off. The caller's, such as a checkpoint's, see nothing."""

    def note(tensor: torch.Tensor) -> torch.Tensor:
        saved.append(tensor)
        return tensor

    was_off = _C._autograd._saved_tensors_hooks_set_tracing(False)
    try:
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            yield
    finally:
        _C._autograd._saved_tensors_hooks_set_tracing(was_off)


class LocalDispatchMode(TorchDispatchMode):
    """A mode that leaves torch's process-wide flags alone. Two threads that save and restore those leave them set."""

    def __enter__(self) -> None:
        _C._push_on_torch_dispatch_stack(self)

    def __exit__(self, *exception: object) -> None:
        _C._pop_torch_dispatch_stack(None)


def core_decompositions() -> dict[OpOverload, Callable[..., object]]:
    """Torch's rules down to its core ops, and those for the RMS norm, which counts as core."""
    from torch._decomp import core_aten_decompositions, get_decompositions

    norm = torch.ops.aten._fused_rms_norm
    of_norm = get_decompositions([norm, torch.ops.aten._fused_rms_norm_backward])
    return {norm.default: norm.default.decompose, **core_aten_decompositions(), **of_norm}


def decomposition_of(op: OpOverload) -> Callable[..., object]:
    from torch._decomp import decomposition_table

    return decomposition_table[op]


def key_set(key: str) -> Any:
    return _C.DispatchKeySet(getattr(_C.DispatchKey, key))


def has_kernel(overload: OpOverload, key: str) -> bool:
    return bool(_C._dispatch_has_computed_kernel_for_dispatch_key(overload.name(), key))


def forget_resolved_keys(overload: OpOverload) -> None:
    """Those that the Python dispatcher has found kernels under. It runs whenever a compiler traces."""
    overload._dispatch_cache.clear()


def is_autocast(name: str) -> bool:
    """Whether CUDA autocast has a rule for one of ATen's ops. That differs between versions."""
    return bool(_C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "AutocastCUDA"))


def schema_of(overload: OpOverload) -> torch.FunctionSchema:
    return overload._schema


def is_mutating(target: object) -> bool:
    """Whether the target of a graph's node is an op that writes to an argument."""
    return isinstance(target, OpOverload) and target._schema.is_mutable


def is_composite(op: OpOverload) -> bool:
    return bool(_C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd"))


def functional_form(op: OpOverload) -> OpOverload:
    """The overload that returns what this one writes to its first argument, or else this one."""
    name = op.overloadpacket.__name__
    packet = getattr(torch.ops.aten, name.removesuffix("_"), None) if op.namespace == "aten" else None
    return getattr(packet, op._overloadname, op)


def generator_address(generator: torch.Generator) -> int:
    return generator._cdata  # type: ignore[attr-defined, no-any-return]


def int64_at(address: int, device: torch.device) -> torch.Tensor:
    """A tensor of one element, in memory that it does not own."""
    storage = _C._construct_storage_from_data_pointer(address, device, 8)
    return torch.empty(0, dtype=torch.int64, device=device).set_(storage)


def expression_of(number: object) -> Extent:
    """A plain number if it has no symbols."""
    if not isinstance(number, SYMBOLIC_TYPES):
        return number
    expression = number.node.expr
    return expression if expression.free_symbols else number.node.pytype(expression)


def hint_of(extent: int | torch.SymInt) -> int:
    """Its value in the call that is traced. Unlike `int`, this adds no guard."""
    return int(extent.node.hint if isinstance(extent, torch.SymInt) else extent)


# `nn.Module.__call__` goes to this attribute unless it is None. `nn.Module.compile` sets it on an instance.
CALL_OVERRIDE = "_compiled_call_impl"


def module_call_through(name: str) -> Callable[..., object]:
    """Torch's own code that runs a module's hooks, which calls the method of this name in the place of `forward`."""
    usual = torch.nn.Module._call_impl
    names = tuple(name if each == "forward" else each for each in usual.__code__.co_names)
    return FunctionType(usual.__code__.replace(co_names=names), usual.__globals__)


def has_hooks(module: torch.nn.Module) -> bool:
    """Its own, or those of all modules."""
    own = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return any(own) or bool(hooks_of_all_modules())


def hooks_of_all_modules() -> list[int]:
    """Their ids."""
    scope = torch.nn.modules.module
    forward = *scope._global_forward_pre_hooks, *scope._global_forward_hooks
    return [*forward, *scope._global_backward_pre_hooks, *scope._global_backward_hooks]


def register_torchs_own_overrides() -> None:
    """Those in DSLs, which later versions have. Each then hands calls on to the kernel that is there now."""
    if registry := sys.modules.get("torch._native.registry"):
        registry._register_all_overrides()


def unregister(library: torch.library.Library) -> None:
    library._destroy()
