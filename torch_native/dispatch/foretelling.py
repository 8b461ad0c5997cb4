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
from torch_native.planning.foresight import nearby_kernels
from torch_native.planning.tuning import Card
from torch_native.runtime import compile_client, kernel_cache
from torch_native.torch_private import without_dispatch_modes, without_torch_function

# From a call and its positional arguments to a node like the one that torch gives it, if any.
Sequel = Callable[[Call, Args], Node | None]


def foretell(call: Call, args: Args, sequel: Sequel | None) -> None:
    if compile_client.idle_workers():
        with suppress(Exception):  # a guess must not fail a call that would have worked on a full cache
            _queue_kernels(call, args, sequel)


def _queue_kernels(call: Call, args: Args, sequel: Sequel | None) -> None:
    caps = call.executable.caps
    executables = [call.executable]
    node = call.node or (sequel(call, args) if sequel else None)
    if node and (backward := _backward_call(call, node)):
        executables.append(backward.executable)
        configs = [launch.config for launch in backward.executable.plan.launches]
        kernel_cache.compile_when_idle(dict.fromkeys(configs, 0), caps.architecture)
    awaited = {launch.config for launch in call.executable.plan.launches}
    for executable in executables:
        if executable.problem:
            ranks = nearby_kernels(executable.problem, Card.of(caps))
            kernel_cache.compile_when_idle({each: ranks[each] for each in ranks.keys() - awaited}, caps.architecture)


def _backward_call(call: Call, node: Node) -> Call | None:
    """On the meta device, with gradients that are laid out as the outputs are."""
    with planning_on(call.executable.caps), without_torch_function(), without_dispatch_modes(), suppress(Declined):
        outputs = [_on_meta(*allocation) for allocation in call.executable.allocations]
        gradients = [outputs[number] for number in node.outputs]
        saved = [_on_meta(tensor.shape, tensor.stride(), tensor.dtype) for tensor, _ in node.saved_inputs]
        saved += [outputs[number] for number, _ in node.saved_outputs]
        return cast(Call, node.pullback.backward_call(gradients, saved, node.numbers))
    return None


def _on_meta(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
