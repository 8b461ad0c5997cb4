"""`TileScan`: the one scan body. It is a fold that keeps its prefixes.

    load     each thread loads its runs of a tile: consecutive elements of one scan, or of some neighbouring ones
    fold     it folds each run
    scan     those totals are scanned over the lanes of a warp, and then over the strips of the block
    store    the thread walks each run again from its prefix, and stores every accumulator on the way

A block or a cluster takes the tiles of its chunk in turn, and carries their total along. If a scan has several chunks,
a first launch stores only their totals, and the last one starts each chunk from those before it. Either way, totals are
combined one after another.

Whatever lies past the end of a scan comes after all that is stored, so only a reverse scan has to mask it.
"""

from collections.abc import Sequence
from typing import TypeVar

from cutlass import Int32, Int64, cute

from torch_native.ir.configs.scan import ScanConfig
from torch_native.ir.exchange import HEADER_BYTES, MBARRIER_BYTES
from torch_native.ir.integers import log2
from torch_native.ir.schema import Fields
from torch_native.kernels.collectives.algebra import Accumulator, Algebra
from torch_native.kernels.collectives.merges import Merge
from torch_native.kernels.collectives.scans import BlockScan, ClusterScan, WarpScan
from torch_native.kernels.collectives.shared import Mbarrier, SharedTable, open_cluster
from torch_native.kernels.primitives import control, memory, ptx
from torch_native.kernels.primitives.arithmetic import Ramp, registers
from torch_native.kernels.primitives.entry import Kernel, ParameterBlock, parameters_of
from torch_native.kernels.primitives.indexing import coordinates_of, divide, offset_of, split_bits
from torch_native.kernels.primitives.ptx import Register, Words
from torch_native.kernels.scan.runs import Elements, Operand, Run

Item = TypeVar("Item")
Share = list[list[Accumulator]]  # what a thread has of one scan: its runs, each in the order of the scan


class TileScan(Kernel):
    def __init__(self, config: ScanConfig) -> None:
        super().__init__(config.schema, config.registers)
        self.config = config

    def run(self, block: ParameterBlock) -> None:
        _Thread(self.config, self.schema.read(block.fetch, 0)).run()


class _Thread:
    def __init__(self, config: ScanConfig, arguments: Fields) -> None:
        self.config = config
        self.tiling = tiling = config.tiling
        self.arguments = arguments
        self.index = Int64 if config.index64 else Int32
        self.algebra = Algebra(config.program, parameters_of(arguments))
        items = (config.program.element_bytes, *config.program.output_bytes)
        operands = zip(arguments.addresses, arguments.steps, items, config.accesses, strict=False)
        self.input, *self.outputs = (
            Operand(number, address, step, arguments.length, item, access, tiling)
            for number, (address, step, item, access) in enumerate(operands)
        )

        self.thread = Int32(cute.arch.thread_idx()[0])
        if tiling.along_rows:
            self.across, lane = split_bits(self.thread, log2(tiling.lanes))
        else:
            lane, self.across = split_bits(self.thread, log2(tiling.across))
        self.strip, self.lane = split_bits(lane if tiling.lanes > 1 else Int32(0), log2(tiling.strip))
        step = -tiling.spacing if config.reverse else tiling.spacing
        self.warp = WarpScan(self.algebra, self.thread, self.rank(self.lane, tiling.strip), tiling.strip, step)

        cluster, self.block = split_bits(Int32(cute.arch.block_idx()[0]), log2(tiling.cluster))
        self.tile = self.index(cluster)
        self.chunk = self.index(0)
        if config.stores_totals:  # backwards, so that the last launch starts on what L2 still holds
            self.tile = arguments.blocks - 1 - self.tile
        if config.stores_totals or config.carried:
            major, minor = divide(self.tile, arguments.grid_minor)
            self.tile, self.chunk = (major, minor) if tiling.along_rows else (minor, major)
        self.positions = [
            (self.tile * tiling.repeat + copy) * tiling.across + self.across for copy in range(tiling.repeat)
        ]

    def rank(self, number: Register, count: Register | int) -> Register:
        """From the order of memory to that of the scan, or back."""
        return count - 1 - number if self.config.reverse else number

    def in_order(self, items: Sequence[Item]) -> list[Item]:
        """Likewise."""
        return list(items[::-1] if self.config.reverse else items)

    def run(self) -> None:
        config = self.config
        if config.writes_partials:
            ptx.allow_next_launch()
        if config.reads_scratch:
            ptx.wait_for_previous_launch()
        if self.tiling.cluster > 1:
            open_cluster(self.thread, Merge.mbarriers(memory.shared_base(), turns=2))
        carries = [registers(self.algebra.identity)] * (self.tiling.scans // self.tiling.across)
        if config.looped:
            carries = control.loop(Int32(self.arguments.rounds), carries, self.one_round)
        else:
            carries = self.one_round(0, carries)
        if config.stores_totals:
            total = self.algebra.pack_partial(carries[0])
            is_keeper = self.thread < self.tiling.scans
            memory.store("global", self.total_of(self.chunk), total, config.program.partial_bytes, is_keeper)

    def one_round(self, trip: Register | int, carries: list[Accumulator]) -> list[Accumulator]:
        """A thread that has whole scans holds the carry of each. Otherwise only keepers hold one."""
        config = self.config
        runs = self.locate(trip)
        space = "global" if config.reads_scratch else memory.READ_ONLY
        loaded = iter(self.input.load([run for own in runs for run in own], self.arguments.span, space))
        if config.prefetched:
            self.prefetch(trip + config.prefetched)
        shares = [share for own in runs for share in self.shares(own, [next(loaded) for _ in own])]

        if self.tiling.lanes == 1:
            walked = [self.walk(share, [carry]) for share, carry in zip(shares, carries, strict=True)]
            self.store(runs, walked)
            return [registers(share[-1][-1]) for share in walked]

        scanned = [self.warp.scan(list(map(self.algebra.fold_in_order, share))) for share in shares]
        prefixes = [each.prefixes for each in scanned]
        if self.tiling.strips > 1:
            carry, before = self.scan_strips([each.total for each in scanned], carries[0], trip)
            carries = [carry, *carries[1:]]
            if config.stores_totals:
                return carries
            prefixes = [[self.algebra.combine(a, b) for b in own] for a, own in zip(before, prefixes, strict=True)]
        self.store(runs, list(map(self.walk, shares, prefixes)))
        return carries

    def locate(self, trip: Register | int) -> list[list[Run]]:
        """The thread's runs in this round, for each of its positions."""
        arguments = self.arguments
        tiling = self.tiling
        turn = (self.chunk * arguments.rounds + trip) * tiling.cluster + self.block
        tile = self.rank(turn, arguments.chunks * arguments.rounds * tiling.cluster)
        first = tile * tiling.length + (self.strip * tiling.runs * tiling.strip + self.lane) * tiling.run
        indices = [first + number * tiling.strip * tiling.run for number in range(tiling.runs)]
        found = []
        for position in self.positions:
            coordinates = coordinates_of(ptx.smaller(position, arguments.kept_positions - 1), arguments.kept)
            operands = zip(*[axis.strides for axis in arguments.kept], strict=True)
            offsets = [offset_of(coordinates, strides) for strides in operands]
            length = ptx.select(position < arguments.kept_positions, arguments.length, 0)
            found.append([Run(offsets, index, length - index) for index in indices])
        return found

    def prefetch(self, trip: Register) -> None:
        for own in self.locate(trip):
            for run in own:
                self.input.prefetch(run._replace(left=ptx.select(trip < self.arguments.rounds, run.left, 0)))

    def shares(self, runs: Sequence[Run], loaded: Sequence[Elements]) -> list[Share]:
        """The accumulators of one position's elements."""

        def accumulators(run: Run, elements: Elements, scan: int) -> list[Accumulator]:
            indices = Ramp.steps(run.index, 1, len(elements))
            items = [self.algebra.load(step[scan], index) for step, index in zip(elements, indices, strict=True)]
            if self.config.reverse:
                items = [self.algebra.mask(run.left > at, item) for at, item in enumerate(items)]
            return self.in_order(items)

        pairs = self.in_order(list(zip(runs, loaded, strict=True)))
        return [[accumulators(run, elements, scan) for run, elements in pairs] for scan in range(self.tiling.breadth)]

    def scan_strips(
        self, totals: list[Accumulator], carry: Accumulator, trip: Register | int
    ) -> tuple[Accumulator, list[Accumulator]]:
        """Returns the next carry, and the prefix of this strip in each of the thread's scans."""
        config = self.config
        tiling = self.tiling
        shared = memory.shared_base()
        table = SharedTable(self.algebra, shared + HEADER_BYTES, config.program.partial_bytes, config.line_bytes)
        block = BlockScan(table, table.at(tiling.strips), self.thread, tiling.strips, tiling.scans)
        line = self.rank(self.strip, tiling.strips)
        scan = self.across * tiling.breadth
        block.deposit(totals, line, scan, only_if=self.warp.rank == tiling.strip - 1)

        cluster = None
        if tiling.cluster > 1:  # two tables take turns, so that a block may be a round ahead of another
            mbarrier = Mbarrier(shared + (trip & 1) * MBARRIER_BYTES, phase=trip >> 1)
            received = table.at(2 * tiling.strips).at((trip & 1) * tiling.cluster)
            cluster = ClusterScan(received, mbarrier, self.block, tiling.cluster)
            control.when(trip == 0, ptx.cluster_wait)

        def advance(carry: Accumulator) -> Accumulator:
            if config.carried:
                carry = control.update_if(trip == 0, carry, self.fold_earlier_chunks)
            return block.advance(carry, cluster)

        if config.carried:  # only now, so that all else overlaps the launch before
            ptx.wait_for_previous_launch()
        carry = block.in_keepers(carry, advance)
        return carry, block.collect(line, scan, tiling.breadth)

    def total_of(self, chunk: Register) -> Register:
        """Its address, for the scan that this thread keeps."""
        arguments = self.arguments
        scan = self.tile * self.tiling.scans + self.thread
        return arguments.totals + ptx.unsigned64(scan * arguments.scan_stride + chunk * arguments.chunk_stride)

    def fold_earlier_chunks(self, nothing: Accumulator) -> Accumulator:
        count = self.config.carried
        size = self.config.program.partial_bytes

        def fold_from(first: Register, carry: Accumulator) -> Accumulator:
            chunks = [first + number for number in range(count)]
            totals = [memory.load("global", self.total_of(ptx.smaller(chunk, self.chunk)), size) for chunk in chunks]
            for chunk, words in zip(chunks, totals, strict=True):
                carry = self.algebra.combine_if(chunk < self.chunk, carry, self.algebra.unpack(words))
            return registers(carry)

        if count == 1:
            return fold_from(ptx.larger(self.chunk - 1, 0), nothing)
        trips = Int32(self.chunk + count - 1) >> log2(count)
        return control.loop(trips, nothing, lambda trip, carry: fold_from(self.index(trip * count), carry))

    def walk(self, share: Share, prefixes: Sequence[Accumulator]) -> Share:
        """The running accumulator at each element."""
        walked: Share = []
        for items, running in zip(share, prefixes, strict=True):
            walked.append([])
            for item in items:
                running = self.algebra.combine(running, item)
                walked[-1].append(running)
        return walked

    def store(self, runs: Sequence[Sequence[Run]], walked: Sequence[Share]) -> None:
        breadth = self.tiling.breadth
        for copy, own in enumerate(runs):
            shares = map(self.in_order, walked[copy * breadth : (copy + 1) * breadth])
            projected = list(map(self.project, own, zip(*shares, strict=True)))
            for number, output in enumerate(self.outputs):
                elements = [[[words[number] for words in step] for step in run] for run in projected]
                output.store(own, elements, self.lane)

    def project(self, run: Run, scans: Sequence[list[Accumulator]]) -> list[list[list[Words]]]:
        """For each step of a run and each scan, the words of every output."""
        found = []
        for at, step in enumerate(zip(*map(self.in_order, scans), strict=True)):
            count = self.rank(run.index + at, self.arguments.length) + 1
            found.append([self.algebra.project(accumulator, count) for accumulator in step])
        return found
