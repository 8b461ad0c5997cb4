"""Runs a grid. Threads at the same instruction run together, the earliest instruction first."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from torch_native.errors import KernelFault
from torch_native.interpreter.instructions import CONTROL, OPERAND_TYPES, PAIRS, TYPES, VALUES, Array, on_pairs
from torch_native.interpreter.memory import Clocks, Fault, GlobalMemory, Mbarrier, SharedMemory, require
from torch_native.interpreter.parser import Code, Instruction
from torch_native.interpreter.registers import Registers, names
from torch_native.ir.limits import WARP

BATCH_THREADS = 1 << 14  # more spreads Python's overhead wider, and fewer stays in the CPU's cache
RANK_SHIFT = 24  # a cluster address has its block's rank, plus one, above this bit


class Grid(NamedTuple):
    """A launch's header."""

    grid: int  # blocks in all
    block: int
    cluster: int = 1
    shared_bytes: int = 0
    dependent: bool = False
    grid_y: int = 1


def run(code: Code, kernel: str, grid: Grid, parameter: bytes, memory: GlobalMemory) -> None:
    if grid.block % WARP or grid.grid % (grid.cluster * grid.grid_y) or min(grid[:3]) < 1:
        raise KernelFault(f"{kernel}: cannot launch {grid}")
    batch = max(1, BATCH_THREADS // (grid.block * grid.cluster)) * grid.cluster
    for first in range(0, grid.grid, batch):
        machine = _Machine(code, grid, first, min(batch, grid.grid - first), parameter, memory)
        try:
            with np.errstate(all="ignore"):
                machine.run()
        except Fault as fault:
            block, thread = divmod(fault.thread, grid.block)
            instruction = code.instructions[machine.counter]
            raise KernelFault(
                f"{fault.message}\n  in {kernel}, block {first + block}, thread {thread}"
                f"\n  PTX line {instruction.line}: {instruction.text}"
            ) from None


def _everyone(holds: Array, group: int) -> Array:
    return np.repeat(holds.reshape(-1, group).all(1), group)


def _only(addresses: Array) -> int:
    if (addresses != addresses[0]).any():
        raise Fault(0, "only an mbarrier that all threads agree on is modelled")
    return int(addresses[0])


class _Machine:
    """A batch of whole clusters. A `CONTROL` method returns the threads that do not go on to the next instruction."""

    def __init__(
        self, code: Code, grid: Grid, first_block: int, blocks: int, parameter: bytes, memory: GlobalMemory
    ) -> None:
        self.code = code
        self.grid = grid
        self.memory = memory
        self.parameter = np.frombuffer(parameter, np.uint8)
        self.threads = np.arange(blocks * grid.block)
        self.blocks = self.threads // grid.block
        y, x = np.divmod(first_block + self.blocks, grid.grid // grid.grid_y)
        in_block = self.threads % grid.block
        special = {"%tid.x": in_block, "%tid.y": 0 * in_block, "%ctaid.x": x, "%ctaid.y": y}
        self.registers = Registers(
            code, len(self.threads), {name: each.astype(np.uint32) for name, each in special.items()}
        )
        self.clocks = Clocks(len(self.threads))
        self.shared = SharedMemory(blocks, grid.shared_bytes, grid.block, self.clocks)
        self.waiting = {0: np.ones(len(self.threads), bool)}  # the threads at each instruction
        self.may_overlap = np.full(len(self.threads), bool(grid.dependent))  # the launch before this one
        self.counter = 0
        self.progressed = False

    def run(self) -> None:
        while self.waiting:
            self.progressed = False
            for counter in sorted(self.waiting):
                self.advance(counter, self.waiting.pop(counter))
                if self.progressed:
                    break
            else:
                self.counter = min(self.waiting)
                raise Fault(
                    self.waiting[self.counter].argmax(), "a barrier cannot complete: some threads never reach it"
                )

    def advance(self, counter: int, here: Array) -> None:
        """Runs threads until they branch, wait, end, or catch up with others."""
        while True:
            self.counter = counter
            instruction = self.code.instructions[counter]
            active = here & self.registers.read(instruction.guard, "pred") if instruction.guard else here
            if instruction.name in VALUES:
                self.compute(instruction, active)
            elif (
                active.any() and (stopped := getattr(self, CONTROL[instruction.name])(instruction, active)) is not None
            ):
                going_on = here & ~stopped
                self.progressed |= going_on.any()
                self.park(counter + 1, going_on)
                return
            self.progressed = True
            counter += 1
            if counter in self.waiting:
                self.park(counter, here)
                return

    def park(self, counter: int, threads: Array) -> None:
        if threads.any():
            self.waiting[counter] = self.waiting.get(counter, False) | threads

    def compute(self, instruction: Instruction, active: Array) -> None:
        target, *sources = instruction.operands
        kind = instruction.types[-1]
        exceptions = OPERAND_TYPES.get(instruction.name, {})
        kinds = [exceptions.get(position, kind) for position in range(len(sources))]
        kinds = [f"{kind[0]}{2 * int(kind[1:])}" if each == "wide" else each for each in kinds]
        extra = instruction.types[:1] if instruction.name.startswith("cvt") else ()
        function = VALUES[instruction.name]
        if kind in PAIRS and not extra:
            function = on_pairs(function, kind)
        self.registers.write(target, function(*map(self.registers.read, sources, kinds), *extra), active)

    def nothing(self, instruction: Instruction, active: Array) -> None:
        pass

    def branch(self, instruction: Instruction, active: Array) -> Array:
        self.progressed = True
        self.park(self.code.labels[instruction.operands[0]], active)
        return active

    def wait_for_previous_launch(self, instruction: Instruction, active: Array) -> None:
        self.may_overlap &= ~active

    def exit(self, instruction: Instruction, active: Array) -> Array:
        require(
            ~(active & self.may_overlap), self.threads, "a dependent launch ends without waiting for the one before"
        )
        self.progressed = True
        return active

    def fail_assertion(self, instruction: Instruction, active: Array) -> None:
        require(~active, self.threads, f"device-side assert triggered: {instruction.operands[0]}")

    def _access(self, operand: str, active: Array, size: int) -> tuple[Array, Array]:
        threads = self.threads[active]
        addresses = self.registers.address(operand)[active]
        require(addresses % size == 0, threads, f"misaligned access of {size} bytes", addresses)
        return threads, addresses

    def load(self, instruction: Instruction, active: Array) -> None:
        targets = names(instruction.operands[0])
        dtype = np.dtype(TYPES[instruction.types[0]])
        size = dtype.itemsize * len(targets)
        threads, addresses = self._access(instruction.operands[1], active, size)
        if "global" in instruction.name:
            data = self.memory.load(threads, addresses, size, self.may_overlap[threads])
        elif "shared" in instruction.name:
            data = self.shared.load(threads, self.blocks[threads], addresses, size)
        else:
            require(
                (addresses >= 0) & (addresses + size <= len(self.parameter)),
                threads,
                "read outside the parameter",
                addresses,
            )
            data = self.parameter[addresses[:, None] + np.arange(size)]
        values = np.zeros((len(targets), len(active)), dtype)
        values[:, threads] = data.view(dtype).T
        for target, column in zip(targets, values, strict=True):
            self.registers.write(target, column, active)

    def prefetch(self, instruction: Instruction, active: Array) -> None:
        threads, addresses = self._access(instruction.operands[0], active, 1)
        self.memory.check_prefetch(threads, addresses)

    def _outgoing(self, instruction: Instruction, active: Array) -> tuple[Array, Array, Array]:
        """The threads, addresses and bytes of a store."""
        columns = [self.registers.read(name, instruction.types[0])[active] for name in names(instruction.operands[1])]
        data = np.stack(columns, axis=1).view(np.uint8)
        return *self._access(instruction.operands[0], active, data.shape[1]), data

    def store(self, instruction: Instruction, active: Array) -> None:
        threads, addresses, data = self._outgoing(instruction, active)
        if "global" in instruction.name:
            self.memory.store(threads, addresses, data)
        else:
            self.shared.store(threads, self.blocks[threads], addresses, data)

    def send(self, instruction: Instruction, active: Array) -> None:
        threads, addresses, data = self._outgoing(instruction, active)
        own = self.blocks[threads]
        rank = (addresses >> RANK_SHIFT) - 1
        require((rank >= 0) & (rank < self.grid.cluster), threads, "write outside the cluster")
        blocks = own - own % self.grid.cluster + rank
        mbarriers = self.registers.address(instruction.operands[2])[active]
        require(mbarriers >> RANK_SHIFT == rank + 1, threads, "write that is counted in another block's mbarrier")
        self.shared.send(threads, blocks, addresses % (1 << RANK_SHIFT), data, _only(mbarriers % (1 << RANK_SHIFT)))

    def _mbarrier(self, operand: str, active: Array) -> Mbarrier:
        return self.shared.mbarriers[_only(self.registers.address(operand)[active])]

    def open_mbarrier(self, instruction: Instruction, active: Array) -> None:
        require(self.registers.read(instruction.operands[1], "u32") == 1, self.threads, "only one arrival is modelled")
        self._mbarrier(instruction.operands[0], active).is_open[self.blocks[active]] = True

    def expect_bytes(self, instruction: Instruction, active: Array) -> None:
        mbarrier = self._mbarrier(instruction.operands[1], active)
        blocks = self.blocks[active]
        is_due = mbarrier.is_open[blocks] & ~mbarrier.has_arrival[blocks]
        require(is_due, self.threads[active], "arrival at an mbarrier that expects none")
        mbarrier.has_arrival[blocks] = True
        mbarrier.count(blocks, self.registers.read(instruction.operands[2], "u32")[active])

    def wait_on_mbarrier(self, instruction: Instruction, active: Array) -> Array | None:
        """On a GPU the wait may time out, to be tried again. Here it lasts until the phase completes."""
        mbarrier = self._mbarrier(instruction.operands[1], active)
        phase = mbarrier.phase[self.blocks]
        ready = (
            active & mbarrier.is_open[self.blocks] & (phase % 2 != self.registers.read(instruction.operands[2], "u32"))
        )
        mbarrier.phases_seen[ready] = phase[ready]
        self.registers.write(instruction.operands[0], ready, ready)
        return self._hold(active, ready)

    def map_address(self, instruction: Instruction, active: Array) -> None:
        address, rank = (self.registers.read(operand, "u32") for operand in instruction.operands[1:])
        self.registers.write(instruction.operands[0], address % (1 << RANK_SHIFT) + (rank + 1 << RANK_SHIFT), active)

    def _hold(self, active: Array, ready: Array) -> Array | None:
        """Leaves the threads that are not ready at this instruction, to try again."""
        held = active & ~ready
        self.park(self.counter, held)
        return held if held.any() else None

    def _whole_warps(self, instruction: Instruction, active: Array) -> Array:
        require(
            self.registers.read(instruction.operands[-1], "s32") == -1, self.threads, "only whole warps are modelled"
        )
        return _everyone(active, WARP)

    def shuffle(self, instruction: Instruction, active: Array) -> Array | None:
        ready = self._whole_warps(instruction, active)
        value, distance, clamp = (self.registers.read(operand, "u32") for operand in instruction.operands[1:4])
        require(clamp == WARP - 1, self.threads, "only shuffles over a whole warp are modelled")
        origin = self.threads if instruction.name.endswith("bfly") else self.threads & -WARP
        self.registers.write(instruction.operands[0], value[origin ^ distance % WARP], ready)
        return self._hold(active, ready)

    def vote(self, instruction: Instruction, active: Array) -> Array | None:
        ready = self._whole_warps(instruction, active)
        self.registers.write(
            instruction.operands[0], _everyone(self.registers.read(instruction.operands[1], "pred"), WARP), ready
        )
        return self._hold(active, ready)

    def ballot(self, instruction: Instruction, active: Array) -> Array | None:
        ready = self._whole_warps(instruction, active)
        votes = np.packbits(self.registers.read(instruction.operands[1], "pred"), bitorder="little").view(np.uint32)
        self.registers.write(instruction.operands[0], np.repeat(votes, WARP), ready)
        return self._hold(active, ready)

    def block_barrier(self, instruction: Instruction, active: Array) -> Array | None:
        ready = _everyone(active, self.grid.block)
        self.clocks.block += ready
        return self._hold(active, ready)

    def cluster_arrive(self, instruction: Instruction, active: Array) -> None:
        self.clocks.cluster_arrived += active

    def cluster_wait(self, instruction: Instruction, active: Array) -> Array | None:
        clocks = self.clocks
        group = self.grid.block * self.grid.cluster
        ready = active & (np.repeat(clocks.cluster_arrived.reshape(-1, group).min(1), group) > clocks.cluster_passed)
        clocks.cluster_passed += ready
        return self._hold(active, ready)
