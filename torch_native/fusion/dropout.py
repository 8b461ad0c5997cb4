"""Takes a dropout's share of the stream of torch's CUDA generator, as ATen's kernel would."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple, cast

import torch
from torch import Tensor

from torch_native.cuda_driver import address_in_library
from torch_native.dispatch import native
from torch_native.dispatch.arguments import Args, Kwargs
from torch_native.fusion import philox
from torch_native.ir.formats import compute_type
from torch_native.ir.row_programs import QUAD
from torch_native.torch_private import LocalDispatchMode, OpOverload, address_of, generator_address, int64_at

_BLOCK = 256  # threads, in ATen's kernel
_PHILOX_CUDA_STATE = "_ZN2at17CUDAGeneratorImpl17philox_cuda_stateEm"


class State(NamedTuple):
    """The seed and the offset are each a number plus an element of the tensor, which is where a CUDA graph has them."""

    tensor: Tensor
    seed: int
    offset: int


def is_dropout(op: OpOverload) -> bool:
    return op is torch.ops.aten.native_dropout.default


def can_draw(device: torch.device) -> bool:
    return device.type == "cuda"


def threads_on(device: torch.device) -> int:
    properties = torch.cuda.get_device_properties(device)
    return int(properties.multi_processor_count * (properties.max_threads_per_multi_processor // _BLOCK * _BLOCK))


def draw(device: torch.device, elements: int, threads: int) -> State:
    """Only C++ can reach a generator that a graph is capturing, so a capture waits for the extension."""
    generator = torch.cuda.default_generators[device.index]
    increment = philox.increment(elements, threads)
    module = native.module() or (native.wait() if torch.cuda.is_current_stream_capturing() else None)
    if not module:
        offset = generator.get_offset()
        generator.set_offset(offset + increment)
        return State(_zeros(device), (generator.initial_seed() + 2**63) % 2**64 - 2**63, offset)
    is_captured, seed, offset, in_graph = module.reserve_philox(_reserver(), generator_address(generator), increment)
    if is_captured:  # a later replay changes both, so the backward pass needs a copy
        return State(torch.cat([int64_at(seed, device), int64_at(offset, device)]), 0, in_graph)
    return State(_zeros(device), seed, offset)


@cache
def _reserver() -> int:
    return address_in_library("libtorch_cuda.so", _PHILOX_CUDA_STATE)


@cache
@torch.inference_mode(False)
def _zeros(device: torch.device) -> Tensor:
    """A copy from the host has ended when this returns, so any stream may read it."""
    return torch.zeros(2, dtype=torch.int64, device="cpu").to(device)


class Redrawing(LocalDispatchMode):
    """Under it, torch's dropouts take these states in turn, and leave the generator alone."""

    def __init__(self, states: Iterable[State], threads: int) -> None:
        self.states = iter(states)
        self.threads = threads

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if not is_dropout(op):
            return op(*args, **kwargs or {})
        x, probability, _ = cast("tuple[Tensor, float, bool]", args)
        mask = self._mask(x, philox.bound_for(probability, x.dtype))
        return (x.to(compute_type(x.dtype)) * mask * philox.scale(probability, x.dtype)).to(x.dtype), mask

    def _mask(self, x: Tensor, bound: int) -> Tensor:
        tensor, seed, offset = next(self.states)
        widths = philox.widths(x.dtype)
        width = next(each for each in widths if x.numel() % each == address_of(x) % (each * x.itemsize) == 0)
        index = torch.arange(x.numel(), device=x.device)
        layout = philox.Layout(width, self.threads)
        words = index, index // QUAD, index % QUAD
        mask = philox.is_kept(tensor[0] + seed, tensor[1] + offset, index.new_full((), bound), layout, *words)
        return mask.as_strided(x.shape, x.stride()) if width > 1 else mask.view(x.shape)
