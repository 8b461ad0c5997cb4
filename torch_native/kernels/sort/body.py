"""`TileSort`: one stage of a stable radix sort, which turns an index into segments. It has no atomics.

A warp takes consecutive keys, a lane's worth in each round. Lanes that have the same digit find each other by votes,
and the last of them adds their number to the warp's count in shared memory. That gives each key its rank in its warp.
One thread for each digit then sums the counts of the warps.
"""

from itertools import accumulate
from typing import NamedTuple

from cutlass import Int32, Int64, cute

from torch_native.ir.configs.sort import BINS, COUNT_BYTES, PAIR_BYTES, SortConfig, Stage
from torch_native.ir.integers import SEARCH_BITS, log2
from torch_native.ir.limits import MAX_THREADS, MAX_WARPS, WARP
from torch_native.ir.schema import Fields
from torch_native.kernels.collectives.search import count_leading
from torch_native.kernels.primitives import memory, ptx
from torch_native.kernels.primitives.entry import Kernel, ParameterBlock
from torch_native.kernels.primitives.indexing import coordinates_of, divide, offset_of, split_bits, stepped
from torch_native.kernels.primitives.ptx import Register

REGISTERS = 64  # which lets two blocks share an SM


class TileSort(Kernel):
    def __init__(self, config: SortConfig) -> None:
        super().__init__(config.schema, REGISTERS)
        self.config = config

    def run(self, block: ParameterBlock) -> None:
        arguments = self.schema.read(block.fetch, 0)
        ptx.allow_next_launch()
        if self.config.stage is Stage.FIND_ENDS:
            _find_end(arguments)
        else:
            _Thread(self.config, arguments).run()


def _find_end(arguments: Fields) -> None:
    """A thread takes one key. A batch's pairs are side by side, since its keys are."""
    number = Int32(cute.arch.block_idx()[0]) * MAX_THREADS + Int32(cute.arch.thread_idx()[0])
    key = ptx.smaller(number, arguments.keys - 1)
    batch, _ = divide(key, arguments.batch_keys)
    pairs = stepped(arguments.pairs, batch * arguments.length, Int32(PAIR_BYTES))

    def is_no_later(position: Register) -> Register:
        return memory.load("global", stepped(pairs, position, Int32(PAIR_BYTES)), 4)[0] <= key

    ptx.wait_for_previous_launch()
    end = count_leading(arguments.length, arguments.search_rounds, is_no_later, SEARCH_BITS)
    address = stepped(arguments.ends, key, Int32(COUNT_BYTES))
    memory.store("global", address, [end], COUNT_BYTES, number < arguments.keys)


class _Pair(NamedTuple):
    key: Register
    position: Register


class _Thread:
    def __init__(self, config: SortConfig, arguments: Fields) -> None:
        self.config = config
        self.arguments = arguments
        self.thread = Int32(cute.arch.thread_idx()[0])
        self.warp, self.lane = split_bits(self.thread, log2(WARP))
        self.tile = Int32(cute.arch.block_idx()[0])
        first = (self.tile * MAX_WARPS + self.warp) * config.depth * WARP + self.lane
        self.places = [first + load * WARP for load in range(config.depth)]

    def run(self) -> None:
        config = self.config
        arguments = self.arguments
        for warp in range(MAX_WARPS):
            memory.store("shared", self.count_of(warp, self.thread), [Int32(0)], COUNT_BYTES)
        ptx.block_barrier()
        pairs = self.read_index() if config.index_bytes else self.read_pairs()

        # Past the end, the last tile has the highest digit. That changes the place of no key that exists.
        exist = [place < arguments.size for place in self.places]
        shifted = [
            ptx.select(exists, pair.key >> arguments.shift, -1) for pair, exists in zip(pairs, exist, strict=True)
        ]
        digits = [each & (arguments.bins - 1) for each in shifted]
        ranks = list(map(self.rank_in_warp, digits))

        counts = [memory.load("shared", self.count_of(warp, self.thread), COUNT_BYTES)[0] for warp in range(MAX_WARPS)]
        *earlier, total = accumulate(counts, initial=Int32(0))
        has_bin = self.thread < arguments.bins
        own_count = stepped(arguments.counts, self.thread * arguments.tiles + self.tile, Int32(COUNT_BYTES))
        if config.stage is Stage.COUNT:
            memory.store("global", own_count, [total], COUNT_BYTES, has_bin)
            return

        if config.index_bytes:
            ptx.wait_for_previous_launch()
        (end,) = memory.load("global", own_count, COUNT_BYTES, has_bin)
        for warp, before in enumerate(earlier):
            memory.store("shared", self.count_of(warp, self.thread), [end - total + before], COUNT_BYTES, has_bin)
        ptx.block_barrier()
        for pair, digit, rank, exists in zip(pairs, digits, ranks, exist, strict=True):
            (start,) = memory.load("shared", self.count_of(self.warp, digit), COUNT_BYTES)
            address = stepped(arguments.target, start + rank, Int32(PAIR_BYTES))
            memory.store("global", address, list(pair), PAIR_BYTES, exists)

    def count_of(self, warp: Register | int, digit: Register) -> Register:
        """Its address in shared memory."""
        return memory.shared_base() + (warp * BINS + digit) * COUNT_BYTES

    def read_pairs(self) -> list[_Pair]:
        ptx.wait_for_previous_launch()
        places = [ptx.smaller(place, self.arguments.size - 1) for place in self.places]
        addresses = [stepped(self.arguments.source, place, Int32(PAIR_BYTES)) for place in places]
        return [_Pair(*memory.load("global", address, PAIR_BYTES)) for address in addresses]

    def read_index(self) -> list[_Pair]:
        arguments = self.arguments
        axes = arguments.axes
        index = Int64 if self.config.index64 else Int32
        located = [coordinates_of(index(ptx.smaller(place, arguments.size - 1)), axes) for place in self.places]
        offsets = [offset_of(coordinates, [axis.stride for axis in axes]) for coordinates in located]
        addresses = [arguments.source + ptx.unsigned64(offset) for offset in offsets]
        values = [memory.load_integer(memory.READ_ONLY, address, self.config.index_bytes) for address in addresses]
        is_wrong = [(value < 0) | (value >= arguments.segments) for value in values]
        ptx.fail_assertion(sum(map(Int32, is_wrong)) > 0, "index out of range")

        pairs = []
        for value, coordinates in zip(map(Int32, values), located, strict=True):
            first_key = offset_of(list(map(Int32, coordinates)), [axis.keys for axis in axes])
            key = first_key + ptx.select(value == arguments.skipped, arguments.segments, value)
            pairs.append(_Pair(key, Int32(coordinates[0])))
        return pairs

    def rank_in_warp(self, digit: Register) -> Register:
        """The keys of this warp that have the same digit, and come before this one."""
        peers = Int32(-1)
        for bit in range(log2(BINS)):
            is_set = (digit & (1 << bit)) != 0
            peers &= ptx.ballot(is_set) ^ ptx.select(is_set, Int32(0), -1)
        last_peer = WARP - 1 - ptx.instruction("clz.b32", Int32, peers)
        is_last = self.lane == last_peer
        address = self.count_of(self.warp, digit)
        (earlier,) = memory.load("shared", address, COUNT_BYTES, is_last)
        memory.store("shared", address, [earlier + ptx.count_ones(peers)], COUNT_BYTES, is_last)
        ptx.block_barrier()
        return ptx.shuffle_from(earlier, last_peer) + ptx.count_ones(peers & ((Int32(1) << self.lane) - 1))
