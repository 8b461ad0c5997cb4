"""From Python to a graph, by Dynamo. It gives guards too, and code that calls the graph and has all side effects.

Dynamo compiles a copy of `_call`, into which it inlines the function. So the function's own code gets no entry in
Dynamo's caches, and counts towards no limit. Later calls run the guards and the code without entering Dynamo, which
would take longer than all else.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from types import FunctionType
from typing import NamedTuple, NoReturn

import torch
from torch import empty, fx
from torch.compiler import is_dynamo_compiling

from torch_native.collector import without_collecting
from torch_native.dispatch.arguments import Args, Kwargs
from torch_native.dispatch.strict import object_if_strict
from torch_native.errors import Declined
from torch_native.fusion.dynamo_private import Check, Compiled, Memory, compiled_from, our_settings

Function = Callable[..., object]


class Leftover(NamedTuple):
    """One of the user's calls that runs on torch."""

    name: str
    place: str
    text: str
    reason: Declined  # strict mode objects unless it is `Unfused`

    def __str__(self) -> str:
        return f"{self.call} is not fused because {self.reason}"

    @property
    def call(self) -> str:
        return f"`{self.name}` at {self.place}" if self.place else f"`{self.name}`"

    def object_if_strict(self) -> None:
        object_if_strict(self.call, self.reason.reported)


class Summary(NamedTuple):
    """What has become of a graph, in the user's words."""

    islands: Sequence[str] = ()  # the names of each one's calls
    alone: Sequence[str] = ()  # calls that would gain nothing
    leftovers: Sequence[Leftover] = ()
    rank: int = 0  # the highest of its tensors
    pads: bool = False  # a linear layer with an odd width


class Compilation(NamedTuple):
    function: Function  # that is called in the graph's place
    summary: Summary = Summary()


Backend = Callable[[fx.GraphModule, Sequence[object]], Compilation]  # it may raise `Declined`


class Capture(NamedTuple):
    compiled: Compiled
    run: Callable[[Function, Args, Kwargs], object]
    refusal: Declined | None  # the backend's. Then the function is to run as written wherever the guards hold.
    summary: Summary = Summary()


class _Reached(Exception):
    """The compiled code has come to its graph. Its side effects all come later."""


def _call(function: Function, args: Args, kwargs: Kwargs) -> object:
    if not is_dynamo_compiling():
        raise Declined("Dynamo is switched off")
    empty(0, device="meta")  # so that there is always a graph
    return function(*args, **kwargs)


def _stop(*inputs: object) -> NoReturn:
    raise _Reached


def capture(function: Function, args: Args, kwargs: Kwargs, backend: Backend, memory: Memory) -> Capture:
    """Nothing of the function runs. It raises `Declined` if Dynamo cannot follow it."""
    try:
        return _capture(function, args, kwargs, backend, memory)
    except Declined as refusal:
        if not memory.has_symbols_at_once or "symbolic sizes" not in str(refusal):
            raise
    memory.clear()  # one of torch's ops needs a plain size, as the loss does of its class weights in torch 2.11
    memory.has_symbols_at_once = False
    return _capture(function, args, kwargs, backend, memory)


def _capture(function: Function, args: Args, kwargs: Kwargs, backend: Backend, memory: Memory) -> Capture:
    scope = dict(globals())  # to which Dynamo adds
    call = FunctionType(_call.__code__.replace(), scope)
    backends = [backend]  # Dynamo keeps its backend for ever, and so that has to let go of ours
    outcomes: list[Compilation | Declined] = []

    def torch_native(module: fx.GraphModule, inputs: Sequence[object]) -> Function:
        module.graph.erase_node(module.graph.find_nodes(op="call_function", target=empty)[0])
        try:
            outcomes.append(backends[0](module, inputs))
        except Declined as refusal:
            outcomes.append(type(refusal)(*refusal.args))
        return _stop

    state = random.getstate()  # the code draws Python's random numbers before it calls the graph
    try:
        with without_collecting(), our_settings(call.__code__, memory):
            torch.compile(call, backend=torch_native, fullgraph=True)(function, args, kwargs)
    except _Reached:
        outcome = outcomes[-1]
    except Exception as error:  # Dynamo's, or the function's own, which running it raises again
        raise Declined(f"Dynamo could not capture it: {reason_in(error)}") from None
    finally:
        random.setstate(state)
        backends.clear()
        outcomes.clear()

    compiled = compiled_from(call.__code__)
    variables = variables_of(function, args, kwargs)
    for source in memory.zeros():
        compiled = compiled._replace(check=_minding_sign(compiled.check, source, scope, variables))
    graph_names = [name for name in scope if name.startswith("__compiled_fn")]
    if isinstance(outcome, Declined):
        return Capture(compiled, _stop, outcome)
    run = FunctionType(compiled.code, scope | dict.fromkeys(graph_names, outcome.function))
    return Capture(compiled, run, None, outcome.summary)


def variables_of(function: Function, args: Args, kwargs: Kwargs) -> dict[str, object]:
    """What a capture's guards take."""
    return {"function": function, "args": args, "kwargs": kwargs}


def _minding_sign(check: Check, source: str, scope: dict[str, object], variables: dict[str, object]) -> Check:
    """Dynamo's guard on a zero passes for the other zero too. `source` is its expression for one."""
    sign_in = eval(f"lambda L: copysign(1, {source})", {"G": scope, "copysign": math.copysign})

    def sign_or_none(variables: Mapping[str, object]) -> object:
        """The zero may be one that only an earlier capture has read."""
        with suppress(AttributeError, LookupError, NameError, TypeError):
            return sign_in(variables)
        return None

    captured = sign_or_none(variables)
    return lambda later: check(later) and sign_or_none(later) == captured


def reason_in(error: Exception) -> str:
    """In one line. Dynamo's errors start with a title, and explain it further down."""
    text = str(getattr(error, "inner_exception", error)).strip()  # which an error in the backend has
    _, _, explanation = text.partition("Explanation: ")
    return (explanation or text).partition("\n")[0]
