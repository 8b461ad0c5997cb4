"""Global and shared memory, with the checks on every access."""

from __future__ import annotations

import ctypes
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from torch_native.errors import KernelFault
from torch_native.interpreter.instructions import Array
from torch_native.torch_private import address_of, storage_address


class Fault(Exception):
    """What one thread did wrong. The scheduler adds the kernel and the PTX line."""

    def __init__(self, thread: Array, message: str) -> None:
        self.thread = int(thread)
        self.message = message


def require(holds: Array, threads: Array, message: str, addresses: Array = None) -> None:
    if not holds.all():
        first = int(np.argmin(holds))
        raise Fault(threads[first], message if addresses is None else f"{message}, at {int(addresses[first]):#x}")


@dataclass
class Region:
    start: int
    data: Array  # the process's own bytes
    defined: Array = None  # which bytes have been written, if they start out undefined
    writable: Array = None

    @classmethod
    def at(cls, start: int, size: int) -> Region:
        return cls(start, np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(start)), np.uint8))

    @classmethod
    def to_write(cls, tensor: torch.Tensor, is_updated: bool = False) -> Region:
        """Only the tensor's elements may be written, not the gaps between them."""
        item = tensor.element_size()
        strides = [stride * item for stride in tensor.stride()]
        size = sum((extent - 1) * stride for extent, stride in zip(tensor.shape, strides, strict=True)) + item
        region = cls.at(tensor.data_ptr(), size)
        region.defined = np.zeros(size, bool)
        region.writable = np.zeros(size, bool)
        axes = [(extent, stride) for extent, stride in zip(tensor.shape, strides, strict=True) if extent > 1 and stride]
        extents, steps = zip(*axes, (item, 1), strict=True)
        np.lib.stride_tricks.as_strided(region.writable, extents, steps)[...] = True
        region.defined |= region.writable & is_updated
        return region


class GlobalMemory:
    """What a call may touch: it reads its inputs' storages. It writes outputs and scratch, and reads that back."""

    def __init__(self, inputs: list[Region], outputs: list[Region], scratch: list[Region]) -> None:
        self.readable = inputs + scratch + outputs
        self.writable = outputs + scratch
        self.outputs = outputs

    @classmethod
    def of(
        cls, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], scratch: Sequence[torch.Tensor]
    ) -> GlobalMemory:
        storages = {(storage_address(tensor), tensor.untyped_storage().nbytes()) for tensor in inputs}
        read = {(address_of(tensor), tensor.shape) for tensor in inputs}  # an output among them may stay as it is
        return cls(
            [Region.at(*storage) for storage in storages if storage[1]],
            [Region.to_write(each, (address_of(each), each.shape) in read) for each in outputs if each.numel()],
            [Region.to_write(tensor) for tensor in scratch],
        )

    def load(self, threads: Array, addresses: Array, size: int, too_early: Array) -> Array:
        """`too_early` marks the threads that have yet to wait for the launch before theirs."""
        data = np.empty((len(threads), size), np.uint8)
        for region, chosen, places in _locate(
            self.readable, threads, addresses, size, "read outside an input's storage"
        ):
            if region.defined is not None:
                require(~too_early[chosen], threads[chosen], "read of scratch memory before the wait for its writer")
                require(
                    region.defined[places].all(1),
                    threads[chosen],
                    "read of scratch memory that nothing wrote",
                    addresses[chosen],
                )
            data[chosen] = region.data[places]
        return data

    def store(self, threads: Array, addresses: Array, data: Array) -> None:
        message = "write outside an output"
        size = data.shape[1]
        for region, chosen, places in _locate(self.writable, threads, addresses, size, message):
            region.data[places] = data[chosen]
            region.defined[places] = True

    def check_prefetch(self, threads: Array, addresses: Array) -> None:
        list(_locate(self.readable, threads, addresses, 1, "prefetch outside the call's tensors"))

    def check_outputs_written(self) -> None:
        for number, region in enumerate(self.outputs):
            missing = np.flatnonzero(region.writable != region.defined)
            if len(missing):
                raise KernelFault(f"no thread wrote byte {missing[0]} of output {number}")


def _locate(
    regions: list[Region], threads: Array, addresses: Array, size: int, message: str
) -> Iterator[tuple[Region, Array, Array]]:
    """Each region that is accessed, which accesses fall in it, and the places of their bytes."""
    left = np.ones(len(addresses), bool)
    lowest = int(addresses.min())
    highest = int(addresses.max())
    for region in regions:
        if region.start <= highest and lowest < region.start + len(region.data):
            offsets = addresses - region.start
            chosen = np.flatnonzero(left & (offsets >= 0) & (offsets <= len(region.data) - size))
            places = offsets[chosen, None] + np.arange(size)
            if region.writable is not None:
                allowed = region.writable[places].all(1)
                chosen = chosen[allowed]
                places = places[allowed]
            left[chosen] = False
            yield region, chosen, places
    require(~left, threads, message, addresses)


class Clocks:
    """How many barriers each thread has arrived at and passed. They decide which writes a read may see."""

    def __init__(self, threads: int) -> None:
        self.block, self.cluster_arrived, self.cluster_passed = np.zeros((3, threads), np.int32)


class Mbarrier:
    """The one at an address, in every block. A phase completes with one arrival and the bytes that it announced."""

    def __init__(self, blocks: int, block_threads: int) -> None:
        self.is_open, self.has_arrival = np.zeros((2, blocks), bool)
        self.phase, self.bytes_due = np.zeros((2, blocks), np.int64)
        self.phases_seen = np.zeros(blocks * block_threads, np.int64)

    def count(self, blocks: Array, due: Array) -> None:
        np.add.at(self.bytes_due, blocks, due)
        completes = self.has_arrival & (self.bytes_due == 0)
        self.phase += completes
        self.has_arrival &= ~completes


class SharedMemory:
    """The shared memory of a batch of blocks. Threads run in step here, so a missing barrier is found by its clocks."""

    def __init__(self, blocks: int, size: int, block_threads: int, clocks: Clocks) -> None:
        self.size = size
        self.block_threads = block_threads
        self.clocks = clocks
        self.data = np.zeros(blocks * size, np.uint8)
        # A byte's writer is a thread's number plus 1, or the complement of the address of the mbarrier that counted it.
        self.writer, self.block_clock = np.zeros((2, blocks * size), np.int32)
        self.read_clock, self.reader = np.full((2, blocks * size), -1, np.int32)
        self.mbarriers: dict[int, Mbarrier] = defaultdict(lambda: Mbarrier(blocks, block_threads))

    def _places(self, threads: Array, blocks: Array, addresses: Array, size: int) -> Array:
        require((addresses >= 0) & (addresses + size <= self.size), threads, "access outside shared memory", addresses)
        return (blocks * self.size + addresses)[:, None] + np.arange(size)

    def load(self, threads: Array, blocks: Array, addresses: Array, size: int) -> Array:
        places = self._places(threads, blocks, addresses, size)
        readers = threads[:, None]
        writers = self.writer[places]
        require((writers != 0).all(1), threads, "read of shared memory that nothing wrote", addresses)
        ordered = (writers == readers + 1) | ((writers > 0) & (self.clocks.block[readers] > self.block_clock[places]))
        for address, mbarrier in self.mbarriers.items():
            ordered |= (writers == ~address) & (mbarrier.phases_seen[readers] > self.block_clock[places])
        require(
            ordered.all(1),
            threads,
            "read of shared memory that another thread wrote, with no barrier between",
            addresses,
        )
        self.read_clock[places] = self.clocks.block[readers]
        self.reader[places] = readers
        return self.data[places]

    def store(self, threads: Array, blocks: Array, addresses: Array, data: Array) -> None:
        places = self._places(threads, blocks, addresses, data.shape[1])
        writers = threads[:, None]
        ordered = (self.reader[places] == writers) | (self.clocks.block[writers] > self.read_clock[places])
        require(ordered.all(1), threads, "write to shared memory that another thread read, with no barrier between")
        self.data[places] = data
        self.writer[places] = writers + 1
        self.block_clock[places] = self.clocks.block[writers]

    def send(self, threads: Array, blocks: Array, addresses: Array, data: Array, counted_in: int) -> None:
        mbarrier = self.mbarriers[counted_in]
        ready = mbarrier.is_open[blocks] & (self.clocks.cluster_passed[threads] > 0)
        require(ready, threads, "write to another block, with no barrier to show that its mbarrier is open")
        places = self._places(threads, blocks, addresses, data.shape[1])
        self.data[places] = data
        self.writer[places] = ~counted_in
        self.block_clock[places] = mbarrier.phase[blocks, None]
        mbarrier.count(blocks, -data.shape[1])
