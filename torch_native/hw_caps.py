"""What a GPU has, and how many blocks of a kernel fit on it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import torch

from torch_native import contexts
from torch_native.ir.integers import ceil_div, floor_power_of_two, round_up

# Allocation rules that the driver does not report. They are the same from SM80 on.
REGISTER_GRANULE = 256  # registers go to a warp in multiples of this
REGISTER_FILES = 4  # an SM's registers are in this many files, and a warp lives in one
SHARED_GRANULE = 128  # shared memory goes to a block in multiples of this
SHARED_RESERVED = 1024  # bytes of shared memory that the system takes for each block

# Resident blocks per SM, for the compute capabilities where it is not 32.
_BLOCK_CAPS = {(7, 5): 16, (8, 6): 16, (8, 7): 16, (8, 9): 24, (11, 0): 24, (12, 0): 24, (12, 1): 24}


@dataclass(frozen=True)
class HWCaps:
    """The facts about one device that launch policy depends on."""

    name: str
    cc: tuple[int, int]
    sm_count: int
    l2_bytes: int
    memory_bus_bits: int
    memory_clock_khz: int
    warp: int = 32
    max_threads_per_sm: int = 2048
    max_threads_per_block: int = 1024
    max_blocks_per_sm: int = 32
    registers_per_sm: int = 65536
    shared_bytes_per_sm: int = 228 * 1024
    shared_bytes_per_block: int = 227 * 1024
    cluster_limit: int = 16  # the largest that the driver will launch; a MIG slice or a green context has less room

    def __hash__(self) -> int:
        return hash(self.name)  # planning looks caps up, and hashing every field takes a microsecond

    @property
    def max_warps_per_sm(self) -> int:
        return self.max_threads_per_sm // self.warp

    @cached_property
    def max_cluster(self) -> int:
        """The most blocks in a cluster, a power of two. Only data-centre cards go beyond the portable 8."""
        return min(16 if self.cc[0] in (9, 10) else 8, floor_power_of_two(self.cluster_limit))

    @property
    def peak_bw_bytes(self) -> int:
        """The memory's datasheet rate, in bytes a second."""
        return self.memory_bus_bits // 8 * self.memory_clock_khz * 1000 * 2

    @cached_property
    def architecture(self) -> str:
        """The compiler's name for this device, such as ``sm_90a``."""
        return f"sm_{self.cc[0]}{self.cc[1]}{'a' if self.cc >= (9, 0) else ''}"

    def blocks_per_sm(self, threads_per_block: int, registers_per_thread: int = 0, shared_bytes: int = 0) -> int:
        """How many such blocks one SM holds at once: at least 1, even if the block is too large to launch."""
        if threads_per_block < 1:
            raise ValueError(f"threads_per_block must be at least 1, not {threads_per_block}")
        if registers_per_thread < 0 or shared_bytes < 0:
            raise ValueError("registers_per_thread and shared_bytes cannot be negative")
        resident_warps = self.max_warps_per_sm
        if registers_per_thread:
            per_warp = round_up(registers_per_thread * self.warp, REGISTER_GRANULE)
            resident_warps = min(resident_warps, self.registers_per_sm // REGISTER_FILES // per_warp * REGISTER_FILES)
        by_warps = resident_warps // ceil_div(threads_per_block, self.warp)
        by_shared = self.shared_bytes_per_sm // round_up(shared_bytes + SHARED_RESERVED, SHARED_GRANULE)
        return max(1, min(self.max_blocks_per_sm, by_warps, by_shared))

    def waves(
        self, total_blocks: int, threads_per_block: int, registers_per_thread: int = 0, shared_bytes: int = 0
    ) -> float:
        """How many times a grid fills the device."""
        if total_blocks < 0:
            raise ValueError(f"total_blocks cannot be negative, but is {total_blocks}")
        resident = self.blocks_per_sm(threads_per_block, registers_per_thread, shared_bytes)
        return total_blocks / (self.sm_count * resident)

    def fill_blocks(
        self, threads_per_block: int, waves: float = 1.0, registers_per_thread: int = 0, shared_bytes: int = 0
    ) -> int:
        """The fewest blocks that make so many waves."""
        if waves < 0:
            raise ValueError(f"waves cannot be negative, but is {waves}")
        resident = self.blocks_per_sm(threads_per_block, registers_per_thread, shared_bytes)
        return math.ceil(round(waves * self.sm_count * resident, 6))


H100 = HWCaps("NVIDIA H100 80GB HBM3", (9, 0), 132, 50 << 20, memory_bus_bits=5120, memory_clock_khz=2_619_000)
H200 = replace(H100, name="NVIDIA H200", l2_bytes=60 << 20, memory_bus_bits=6016, memory_clock_khz=3_201_000)
B200 = HWCaps("NVIDIA B200", (10, 0), 148, 126 << 20, memory_bus_bits=7680, memory_clock_khz=3_996_000)
PRESETS = {"H100": H100, "H200": H200, "B200": B200}


def caps(device: torch.device | str | int | None = None) -> HWCaps:
    """The caps of a CUDA device, by default the current one. Every spelling of a device gives the same object."""
    if device is not None and not isinstance(device, int):
        device = torch.device(device)
        if device.type != "cuda":
            raise ValueError(f"caps() describes CUDA devices, not {device}")
        device = device.index
    if not torch.cuda.is_available():
        raise RuntimeError(f"no CUDA device is available; hw_caps.PRESETS has {', '.join(PRESETS)}")
    return device_caps(torch.cuda.current_device() if device is None else device)


def device_caps(index: int) -> HWCaps:
    """The caps of the CUDA device with this index, as its current stream finds it."""
    if torch.version.hip:
        raise RuntimeError("caps() describes NVIDIA devices, but this build of torch is for ROCm")
    if not 0 <= index < torch.cuda.device_count():
        raise ValueError(f"there is no CUDA device {index}: found {torch.cuda.device_count()}")
    torch.cuda.init()
    return _device_caps(index, contexts.cluster_limit(index, contexts.current_context(index)))


@cache
def _device_caps(index: int, cluster_limit: int) -> HWCaps:
    device: Any = torch.cuda.get_device_properties(index)
    return HWCaps(
        name=device.name,
        cc=(device.major, device.minor),
        sm_count=device.multi_processor_count,
        l2_bytes=device.L2_cache_size,
        memory_bus_bits=device.memory_bus_width,
        memory_clock_khz=device.memory_clock_rate,
        warp=device.warp_size,
        max_threads_per_sm=device.max_threads_per_multi_processor,
        max_threads_per_block=device.max_threads_per_block,
        max_blocks_per_sm=_BLOCK_CAPS.get((device.major, device.minor), 32),
        registers_per_sm=device.regs_per_multiprocessor,
        shared_bytes_per_sm=device.shared_memory_per_multiprocessor,
        shared_bytes_per_block=device.shared_memory_per_block_optin,
        cluster_limit=cluster_limit,
    )
