"""`TileSelect`: the largest keys of each row, in order. It is a fold whose accumulator is a sorted list.

    load     each thread loads some elements in each round, and makes a key of each
    fold     the members of a list sort those, and keep the better half of them and their list
    merge    the lists of a row meet in shared memory, and are halved in the same way until one is left
    store    all threads share out the outputs, in the order of memory

No two keys of a row are equal, so the result does not depend on how its elements are shared out.
"""

from functools import reduce
from typing import NamedTuple

from cutlass import Int32, Int64, cute

from torch_native.ir.axes import SOURCE, TARGET
from torch_native.ir.configs.select import SelectConfig
from torch_native.ir.integers import log2
from torch_native.ir.limits import WARP
from torch_native.ir.schema import Fields
from torch_native.kernels.collectives.algebra import Algebra
from torch_native.kernels.collectives.shared import SharedTable
from torch_native.kernels.collectives.sorts import Keys, SortedLists
from torch_native.kernels.primitives import control, memory, ptx
from torch_native.kernels.primitives.arithmetic import Ramp, registers
from torch_native.kernels.primitives.entry import Kernel, ParameterBlock
from torch_native.kernels.primitives.indexing import coordinates_of, divide, offset_of, split_bits, stepped
from torch_native.kernels.primitives.ptx import Register


class TileSelect(Kernel):
    def __init__(self, config: SelectConfig) -> None:
        super().__init__(config.schema, config.registers)
        self.config = config

    def run(self, block: ParameterBlock) -> None:
        _Thread(self.config, self.schema.read(block.fetch, 0)).run()


class _Load(NamedTuple):
    index: Register  # of the vector's first element
    exists: Register  # if not, the last vector is loaded in its place and masked


class _Thread:
    def __init__(self, config: SelectConfig, arguments: Fields) -> None:
        self.config = config
        self.arguments = arguments
        self.index = Int64 if config.index64 else Int32
        self.algebra = Algebra(config.program)
        self.thread = Int32(cute.arch.thread_idx()[0])
        self.members_log2 = Int32(arguments.members_log2 if config.spread else 0)
        self.lists_log2 = Int32(arguments.lists_log2)
        self.across_log2 = Int32(arguments.across_log2)
        self.threads = Int32(1) << self.members_log2 << self.lists_log2 << self.across_log2
        self.lists = SortedLists(self.algebra, self.thread, self.members_log2 if config.spread else None)
        size = config.program.partial_bytes
        self.table = SharedTable(self.algebra, memory.shared_base(), size, config.line_bytes(self.threads))

        owner, member = split_bits(self.thread, self.members_log2)
        if config.along_rows:
            across, number = split_bits(owner, self.lists_log2)
        else:
            number, across = split_bits(owner, self.across_log2)
        self.lane = (number << self.members_log2) + member
        # In the table the first lists of all rows come first, so that whole warps fall idle as the lists are merged.
        self.slot = (((number << self.across_log2) + across) << self.members_log2) + member
        self.tile_start = self.index(Int32(cute.arch.block_idx()[0])) << self.across_log2
        self.position = ptx.smaller(self.tile_start + across, arguments.kept_positions - 1)

    def run(self) -> None:
        config = self.config
        if config.of_peaks:
            ptx.allow_next_launch()
        if config.of_peaks or config.sieved:
            ptx.wait_for_previous_launch()
        nothing = [registers(self.algebra.identity)] * config.held
        self.write(self.slot, control.loop(Int32(self.arguments.rounds), nothing, self.one_round))
        ptx.block_barrier()
        control.for_each(Int32(0), self.lists_log2, Int32(1), self.halve_lists)
        outputs = Int32(self.arguments.count.value) << self.across_log2
        control.for_each(self.thread, outputs, self.threads, self.store)

    def offsets_of(self, position: Register) -> list[Register]:
        """Of a row, in each operand."""
        coordinates = coordinates_of(position, self.arguments.kept)
        operands = zip(*[axis.strides for axis in self.arguments.kept], strict=True)
        return [offset_of(coordinates, strides) for strides in operands]

    def one_round(self, trip: Register, best: Keys) -> Keys:
        held = self.config.held
        keys = self.load(trip)
        lists = [self.lists.sort(keys[first : first + held]) for first in range(0, len(keys), held)]
        new = reduce(self.lists.best_of, lists)
        return control.update_if(trip > 0, new, lambda new: self.lists.best_of(best, new))

    def load(self, trip: Register) -> Keys:
        config = self.config
        arguments = self.arguments
        depth = config.loaded // config.width
        lanes_log2 = self.members_log2 + self.lists_log2
        vectors = [((self.index(trip) * depth + load) << lanes_log2) + self.lane for load in range(depth)]
        loads = [self.locate(vector * config.width) for vector in vectors]

        space = "global" if config.of_peaks else memory.READ_ONLY
        item = config.program.element_bytes
        row = arguments.addresses[SOURCE] + ptx.unsigned64(self.offsets_of(self.position)[SOURCE])
        step = arguments.steps[SOURCE]
        indices = [ptx.smaller(load.index, arguments.length - config.width) for load in loads]
        loaded = [memory.load(space, stepped(row, index, step), config.vector_bytes) for index in indices]
        keys = []
        for load, vector in zip(loads, loaded, strict=True):
            elements = memory.split(vector, item, config.width)
            own = map(self.algebra.load, elements, Ramp.steps(load.index, 1, config.width))
            keys += [registers(self.algebra.mask(load.exists, key)) for key in own]
        return keys

    def locate(self, candidate: Register) -> _Load:
        """After a sieve, the candidates are the elements of the chosen groups, and then those behind the last group."""
        arguments = self.arguments
        if not self.config.sieved:
            return _Load(candidate, candidate < arguments.length)
        count = arguments.count.value
        number, within = split_bits(candidate, arguments.group_log2)
        entry = self.position * count + ptx.smaller(number, count - 1)
        chosen = memory.load_integer("global", arguments.chosen + ptx.unsigned64(entry * 8), self.index.width // 8)
        group = ptx.select(number < count, chosen, (arguments.length >> arguments.group_log2) + number - count)
        index = (group << arguments.group_log2) + within
        return _Load(index, index < arguments.length)

    def write(self, slot: Register, keys: Keys, only_if: Register | None = None) -> None:
        for line, key in enumerate(keys):
            self.table.at(line, slot).write([key], only_if)

    def read(self, slot: Register, only_if: Register) -> Keys:
        return [registers(self.table.at(line, slot).read(1, only_if)[0]) for line in range(self.config.held)]

    def halve_lists(self, level: Register) -> None:
        """The first half of the table's lists takes in the second half."""
        half = self.threads >> 1 >> level
        is_busy = self.thread < half

        def merge() -> None:
            opposite = (self.thread + half) ^ ((Int32(1) << self.members_log2) - 1)
            merged = self.lists.best_of_opposed(self.read(self.thread, is_busy), self.read(opposite, is_busy)[::-1])
            self.write(self.thread, merged, is_busy)

        control.when((self.thread & -WARP) < half, merge)
        ptx.block_barrier()

    def store(self, output: Register) -> None:
        config = self.config
        arguments = self.arguments
        if config.ranks_inner:
            across, rank = divide(self.index(output), arguments.count)
        else:
            rank, across = split_bits(self.index(output), self.across_log2)
        member, line = split_bits(Int32(rank), log2(config.held))
        (key,) = self.table.at(line, (Int32(across) << self.members_log2) + member).read(1)
        position = self.tile_start + across
        offsets = self.offsets_of(position)
        projected = zip(self.algebra.project(key, arguments.length), config.program.output_bytes, strict=True)
        for number, (words, size) in enumerate(projected, start=TARGET):
            address = arguments.addresses[number] + ptx.unsigned64(offsets[number] + rank * arguments.steps[number])
            memory.store("global", address, words, size, position < arguments.kept_positions)
