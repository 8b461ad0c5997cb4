"""While a call waits for its kernels, idle cores are given those that are likely to be needed next.

Those are the kernels of its backward pass, and those that both passes need at other sizes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from torch_native.dispatch.arguments import Args
from torch_native.dispatch.call import Call
from torch_native.dispatch.cards import planning_on
from torch_native.errors import Declined
from torch_native.planning.foresight import nearby_kernels
from torch_native.planning.tuning import Card
from torch_native.runtime import compile_client, kernel_cache
from torch_native.torch_private import tree_map_only, without_dispatch_modes, without_torch_function

# From the results and the positional arguments of a call, on the meta device, to the call of its backward pass if any.
Sequel = Callable[[Sequence[Tensor], Args], Call | None]


def foretell(call: Call, args: Args, sequel: Sequel | None) -> None:
    if compile_client.idle_workers():
        with suppress(Exception):  # a guess must not fail a call that would have worked on a full cache
            _queue_kernels(call, args, sequel)


def _queue_kernels(call: Call, args: Args, sequel: Sequel | None) -> None:
    caps = call.executable.caps
    executables = [call.executable]
    if sequel and (backward := _backward_call(call, args, sequel)):
        executables.append(backward.executable)
        configs = [launch.config for launch in backward.executable.plan.launches]
        kernel_cache.compile_when_idle(dict.fromkeys(configs, 0), caps.architecture)
    awaited = {launch.config for launch in call.executable.plan.launches}
    for executable in executables:
        if executable.problem:
            ranks = nearby_kernels(executable.problem, Card.of(caps))
            kernel_cache.compile_when_idle({each: ranks[each] for each in ranks.keys() - awaited}, caps.architecture)


def _backward_call(call: Call, args: Args, sequel: Sequel) -> Call | None:
    def on_meta(tensor: Tensor) -> Tensor:
        like = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        return like.requires_grad_(tensor.requires_grad)

    with planning_on(call.executable.caps), without_torch_function(), without_dispatch_modes(), suppress(Declined):
        allocations = [call.executable.allocations[number] for number in call.returned if number is not None]
        results = [
            torch.empty_strided(shape, strides, dtype=dtype, device="meta") for shape, strides, dtype in allocations
        ]
        with torch.no_grad():
            return sequel(results, tree_map_only(Tensor, on_meta, args))
    return None
