"""Every private name of Dynamo's that fusion uses. Each is imported when it is needed, since that takes seconds."""

from __future__ import annotations

import logging
import operator
import re
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CodeType
from typing import Any, NamedTuple, cast

import torch
from torch import fx

from torch_native.torch_private import (
    SYMBOLIC_TYPES,
    Extent,
    FakeTensorMode,
    OpOverload,
    expression_of,
    hooks_of_all_modules,
)

Check = Callable[[Mapping[str, object]], bool]  # it takes the arguments of some code, by their names
ShapeEnvironment = Any  # which owns the symbols of a capture

_cache_entries = torch._C._dynamo.eval_frame._debug_get_cache_entry_list

# They hold whatever the user's own are. No version of torch has them all.
_SETTINGS = {
    # See `Memory`.
    "allow_unspec_int_on_nn_module": True,
    "assume_static_by_default": True,
    "automatic_dynamic_shapes": True,
    "force_nn_module_property_static_shapes": False,
    "force_parameter_static_shapes": False,
    "specialize_float": False,
    "specialize_int": False,
    # No guard is left out.
    "assume_dunder_attributes_remain_unchanged": False,
    "guard_nn_modules": True,
    "skip_fsdp_guards": False,
    "skip_guards_on_constant_func_defaults": False,
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
    # There is one frame with one graph, or else an error.
    "caching_precompile": False,
    "optimize_ddp": False,
    "recompile_limit": 1,
    "record_runtime_overhead": False,
    "replay_side_effects": True,
    "suppress_errors": False,
    "wrap_top_frame": False,
}


class Compiled(NamedTuple):
    """What Dynamo has made of some code."""

    source: CodeType  # which owns Dynamo's cache entry
    code: CodeType
    check: Check  # the guards
    # None once Dynamo has dropped the entry: at a reset, or because an object that a guard knows by its address died.
    is_cached: Callable[[], object]

    def was_reset(self) -> bool:
        return not _cache_entries(self.source)


class Memory(dict[str, object]):
    """What Dynamo has seen of a function's inputs, by their expressions.

    A size is a symbol at once, and a number once it has changed. The base of a view is forgotten, since symbols for its
    sizes would only add guards.
    """

    def __init__(self, has_symbols_at_once: bool = True, indices: tuple[str, ...] = ()) -> None:
        self.has_symbols_at_once = has_symbols_at_once  # if not, a size too is a symbol once it has changed
        self.indices = indices  # the endings of the ints that are symbols at once

    def __missing__(self, source: str) -> object:
        from torch._dynamo.pgo import FrameStateSizeEntry, auto_dynamic

        if source.endswith("._base"):
            return FrameStateSizeEntry()
        if source.endswith(self.indices):
            return self.setdefault(source, FrameStateSizeEntry(scalar=auto_dynamic))
        if not self.has_symbols_at_once:
            return self.setdefault(source, FrameStateSizeEntry())
        return self.setdefault(source, FrameStateSizeEntry(size=auto_dynamic, stride=auto_dynamic))

    def changed(self) -> str:
        """Patterns for the inputs that have. Without those, Dynamo would take a global int for a constant each time."""
        from torch._dynamo.pgo import auto_dynamic

        # A tensor has no one value either, but it has a rank.
        fields = {source: vars(seen) for source, seen in self.items()}
        sources = [source for source, seen in fields.items() if seen["scalar"] is seen["size"] is auto_dynamic]
        return ",".join(re.sub(r"\W", ".", source) + "$" for source in sources)

    def zeros(self) -> list[str]:
        """The inputs that have only ever been a float zero."""
        scalars = {source: vars(seen)["scalar"] for source, seen in self.items()}
        return [source for source, scalar in scalars.items() if isinstance(scalar, float) and not scalar]


@contextmanager
def our_settings(code: CodeType, memory: Memory) -> Iterator[None]:
    """For compiling this code. No other thread compiles meanwhile, so none sees them."""
    from unittest import mock

    from torch._dynamo import config, convert_frame, guards, pgo
    from torch._subclasses.fake_tensor import FakeTensor
    from torch.fx.experimental import _config as shape_config

    with convert_frame.compile_lock, ExitStack() as stack:
        stack.enter_context(config.patch({name: value for name, value in _SETTINGS.items() if hasattr(config, name)}))
        stack.enter_context(torch.compiler.config.patch(dynamic_sources=memory.changed()))  # type: ignore[attr-defined]
        stack.enter_context(shape_config.patch(use_duck_shape=False))  # type: ignore[attr-defined]
        stack.enter_context(torch.compiler.set_stance("default"))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"torch\._dynamo")  # it announces the errors that it raises
        log = logging.getLogger("torch._subclasses.fake_tensor")  # it logs the function's own errors at length
        stack.enter_context(mock.patch.object(log, "disabled", True))
        stack.enter_context(mock.patch.object(FakeTensor, "bernoulli_", bernoulli_at_any_rate))
        # It flushes the CPU's caches to time the guards for a log, which takes an eighth of a block's capture.
        stack.enter_context(mock.patch.object(guards, "profile_guard_manager", lambda *unused: 0.0, create=True))
        states = pgo.get_code_state()
        states[pgo.CodeId.make(code)] = pgo.CodeState(memory)  # type: ignore[arg-type]
        stack.callback(states.pop, pgo.CodeId.make(code), None)
        yield


def bernoulli_at_any_rate(x: torch.Tensor, p: float = 0.5, **options: torch.Generator | None) -> torch.Tensor:
    """Torch's would guard a symbol's value. Then each layer with a rate of stochastic depth would take a trace."""
    return torch.Tensor.bernoulli_(x, p.node.hint if isinstance(p, torch.SymFloat) else p, **options)


def compiled_from(code: CodeType) -> Compiled:
    """For code that has been compiled once."""
    (entry,) = _cache_entries(code)
    check = entry.guard_manager.root.check
    if "_forward_hooks" in str(entry.guard_manager):  # it calls a module
        check = partial(_check_with_hooks, check, hooks_of_all_modules())
    return Compiled(code, entry.code.replace(), check, weakref.ref(entry.code))


def _check_with_hooks(check: Check, hooks: list[int], variables: Mapping[str, object]) -> bool:
    """Dynamo guards a module's own hooks, but not those of all modules."""
    return check(variables) and hooks_of_all_modules() == hooks


def backend_fake_mode() -> FakeTensorMode:
    """Whatever a backend assumes of this mode's symbols becomes one of Dynamo's guards."""
    return cast(FakeTensorMode, torch._guards.TracingContext.get().fake_mode)


@contextmanager
def running_on_fakes(mode: FakeTensorMode) -> Iterator[None]:
    """As Dynamo runs the nodes of its graph."""
    from torch._dispatch.python import enable_python_dispatcher

    with mode, enable_python_dispatcher():
        yield


def make_fx(
    function: Callable[..., object], rules: Mapping[OpOverload, Callable[..., object]], fakes: Sequence[object]
) -> fx.GraphModule:
    from torch.fx.experimental import proxy_tensor

    return proxy_tensor.make_fx(function, rules, tracing_mode="symbolic")(*fakes)


def graph_being_traced() -> fx.Graph:
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    mode = get_proxy_mode()
    assert mode
    return mode.tracer.graph


def has_unknown_sizes(value: object) -> bool:
    """Whether any number in it depends on the contents of a tensor."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    items = value if isinstance(value, tuple | list) else [value]
    return any(free_unbacked_symbols(each) for each in items if isinstance(each, (torch.Tensor, *SYMBOLIC_TYPES)))


def hint_for(expression: Extent) -> float:
    """Its value in the call that is being captured. A symbol that is not Dynamo's counts as 0."""
    environment: ShapeEnvironment = backend_fake_mode().shape_env
    hints = environment.backed_var_to_val if hasattr(environment, "backed_var_to_val") else environment.var_to_val
    value = expression.xreplace({symbol: hints.get(symbol, 0) for symbol in expression.free_symbols})
    return int(value) if expression.is_integer else float(value)


def symbolic_integer(environment: ShapeEnvironment, expression: Extent) -> tuple[int, int]:
    """Its hint, and a SymInt."""
    hint = int(hint_for(expression))
    return hint, environment.create_symintnode(expression, hint=hint)


def expressions_for(number: object) -> list[Extent]:
    """The one that a symbolic number was made with, and the one that guards have turned that into."""
    return [number.node._expr, expression_of(number)] if isinstance(number, SYMBOLIC_TYPES) else []


def source_of(placeholder: fx.Node) -> str:
    """The Python expression that gives an input of Dynamo's graph."""
    return str(placeholder.meta["grapharg"].source.name)


def checkpoints_in(graph: fx.Graph) -> list[fx.Node]:
    """Those with no options that are reached in the modes that the graph starts in. Each takes its body first."""
    found = []
    autocasts = 0
    has_grad = torch.is_grad_enabled()
    for node in graph.nodes:
        autocasts += node.target is torch.amp.autocast_mode._enter_autocast
        autocasts -= node.target is torch.amp.autocast_mode._exit_autocast
        if node.target is torch._C._set_grad_enabled:
            has_grad = node.args[0]
        is_checkpoint = getattr(node.target, "__name__", "") == "tag_activation_checkpoint"
        if is_checkpoint and not autocasts and has_grad == torch.is_grad_enabled():
            body = getattr(graph.owning_module, node.args[0].target)
            found += [] if "_checkpoint_context_fn" in body.meta else [node]
    return found


def has_no_effect(target: object) -> bool:
    """Whether a node of Dynamo's graph only tells torch's telemetry that a module has been made."""
    return target is torch._C._log_api_usage_once


def switches_a_mode(target: object) -> bool:
    """Whether a node of Dynamo's graph switches autograd or autocast."""
    autocast = torch.amp.autocast_mode
    return target in (torch._C._set_grad_enabled, autocast._enter_autocast, autocast._exit_autocast)


def emit_expression(expression: Extent, symbols: Mapping[Extent, fx.Proxy]) -> fx.Proxy:
    """Adds the Python steps that compute it to the graph of these proxies."""
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    class InPython(PythonReferenceAnalysis):
        int_truediv = staticmethod(operator.truediv)

    return cast(fx.Proxy, sympy_interp(InPython, dict(symbols), expression))
