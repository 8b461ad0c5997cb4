"""While a call waits for its kernels, idle cores are given those that are likely to be needed next.

Those are the kernels of its backward pass, and those that both passes need at other sizes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import cast

import torch
from torch import Tensor

from torch_native.dispatch.arguments import Args
from torch_native.dispatch.call import Call
from torch_native.dispatch.cards import planning_on
from torch_native.dispatch.nodes import Node
from torch_native.errors import Declined
from torch_native.ir.plan import Config
from torch_native.planning.foresight import nearby_kernels
from torch_native.planning.tuning import Card
from torch_native.runtime import compile_client, kernel_cache
from torch_native.runtime.executable import Executable
from torch_native.torch_private import without_dispatch_modes, without_torch_function

# From a call and its positional arguments to a node like the one that torch gives it, if any.
Sequel = Callable[[Call, Args], Node | None]


def foretell(call: Call, args: Args, sequel: Sequel | None) -> None:
    if compile_client.idle_workers():
        with suppress(Exception):  # a guess must not fail a call that would have worked on a full cache
            backward = _backward_pass(call, call.node or (sequel(call, args) if sequel else None))
            _queue(backward)
            _queue_nearby([call.executable, *backward])


def foretell_all(make_calls: Callable[[], Sequence[Call]]) -> None:
    """For calls that are about to be made. Each would otherwise wait for its own kernels in turn."""
    if compile_client.idle_workers():
        with suppress(Exception):
            new = [call for call in make_calls() if not _is_compiled(call.executable)]
            _queue([call.executable for call in new])
            backward = [each for call in new for each in _backward_pass(call, call.node)]
            _queue(backward)
            _queue_nearby([*[call.executable for call in new], *backward])


def _configs(executable: Executable) -> list[Config]:
    return [launch.config for launch in executable.plan.launches]


def _is_compiled(executable: Executable) -> bool:
    return all(kernel_cache.entry_path(each, executable.caps.architecture).exists() for each in _configs(executable))


def _queue(executables: Sequence[Executable]) -> None:
    for each in executables:
        kernel_cache.compile_when_idle(dict.fromkeys(_configs(each), 0), each.caps.architecture)


def _queue_nearby(executables: Sequence[Executable]) -> None:
    known = {config for each in executables for config in _configs(each)}
    for each in executables:
        if each.problem:
            ranks = nearby_kernels(each.problem, Card.of(each.caps))
            others = {config: rank for config, rank in ranks.items() if config not in known}
            kernel_cache.compile_when_idle(others, each.caps.architecture)


def _backward_pass(call: Call, node: Node | None) -> list[Executable]:
    """If it has one. It is planned on the meta device, with gradients that are laid out as the outputs are."""
    if not node:
        return []
    with planning_on(call.executable.caps), without_torch_function(), without_dispatch_modes(), suppress(Declined):
        outputs = [_on_meta(*allocation) for allocation in call.executable.allocations]
        outputs += [outputs[number] for number in node.aliased_outputs]
        outputs += [_like(cast(Tensor, node.inputs[position])) for position in node.aliased_inputs]
        gradients = [outputs[number] for number in node.outputs]
        saved = [_like(tensor) for tensor, _ in node.saved_inputs]
        saved += [outputs[number] for number, _ in node.saved_outputs]
        return [cast(Call, node.pullback.backward_call(gradients, saved, node.numbers)).executable]
    return []


def _like(tensor: Tensor) -> Tensor:
    return _on_meta(tensor.shape, tensor.stride(), tensor.dtype)


def _on_meta(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
