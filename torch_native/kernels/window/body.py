"""`TileWindow`: the reduction of a window of each plane, for every output.

    load     a thread takes a patch of outputs in a few planes, and loads the taps that their windows cover
    fold     each output folds the taps inside its own window, line after line
    store    its results

A backward pass is the same gather, over the windows that cover an element. Neighbouring windows share their loads
through L1, and no thread merges with another.
"""

from itertools import product
from typing import NamedTuple

from cutlass import Int32, Int64, cute

from torch_native.ir.configs.window import WindowConfig
from torch_native.ir.schema import Fields
from torch_native.kernels.collectives.algebra import Accumulator, Algebra
from torch_native.kernels.primitives import control, memory, ptx
from torch_native.kernels.primitives.arithmetic import evaluate, registers
from torch_native.kernels.primitives.entry import Kernel, ParameterBlock
from torch_native.kernels.primitives.indexing import divide, stepped
from torch_native.kernels.primitives.ptx import Register, Words

Patch = list[list[Accumulator]]  # for each output of a thread, an accumulator in each of its planes


class TileWindow(Kernel):
    def __init__(self, config: WindowConfig) -> None:
        super().__init__(config.schema, config.registers)
        self.config = config

    def run(self, block: ParameterBlock) -> None:
        arguments = self.schema.read(block.fetch, 0)
        index = Int64 if self.config.index64 else Int32
        position = index(Int32(cute.arch.block_idx()[0])) * arguments.threads + Int32(cute.arch.thread_idx()[0])
        control.when(position < arguments.positions, lambda: _Thread(self.config, arguments, position).run())


class _Output(NamedTuple):
    """Along one dim."""

    coordinate: Register
    start: Register  # of its window, which may reach into the padding
    end: Register


class _Tap(NamedTuple):
    """Along one dim."""

    coordinate: Register
    offsets: list[Register]  # in each tensor. A tap in the padding has those of the nearest element.
    is_inside: list[Register]  # the window of each output


class _Thread:
    def __init__(self, config: WindowConfig, arguments: Fields, position: Register) -> None:
        self.config = config
        self.tiling = tiling = config.tiling
        self.arguments = arguments
        self.index = type(position)
        self.parameters = [half for parameter in arguments.parameters for half in parameter]
        self.algebra = Algebra(config.program, self.parameters)

        height, width = arguments.dims
        if tiling.planes_first:
            position, inner = divide(position, arguments.inner.extent)
        position, column = divide(position, width.patches)
        position, line = divide(position, height.patches)
        if not tiling.planes_first:
            position, inner = divide(position, arguments.inner.extent)
        self.outputs = [self.outputs_along(0, Int32(line)), self.outputs_along(1, Int32(column))]

        outers = [position * tiling.breadth + number for number in range(tiling.breadth)]
        self.has_plane = [outer < arguments.outer.extent for outer in outers]
        self.planes = [self.addresses_of(inner, ptx.smaller(outer, arguments.outer.extent - 1)) for outer in outers]

    def outputs_along(self, dim: int, patch: Register) -> list[_Output]:
        count = self.tiling.patch[dim]
        coordinates = [patch * count + number for number in range(count)]
        spans = [evaluate(self.config.spans[dim], output=[each], parameters=self.parameters) for each in coordinates]
        return [_Output(coordinate, *registers(span)) for coordinate, span in zip(coordinates, spans, strict=True)]

    def addresses_of(self, inner: Register, outer: Register) -> list[Register]:
        """Of one plane, in each tensor."""
        arguments = self.arguments
        by_tensor = zip(arguments.addresses, arguments.inner.strides, arguments.outer.strides, strict=True)
        return [address + ptx.unsigned64(inner * near + outer * far) for address, near, far in by_tensor]

    def run(self) -> None:
        planes = self.tiling.width * self.tiling.breadth
        patch = [[registers(self.algebra.identity) for _ in range(planes)] for _ in product(*self.outputs)]
        height, width = self.arguments.dims

        def fold_lines(down: Register, patch: Patch) -> Patch:
            return control.loop(Int32(width.rounds), patch, lambda across, patch: self.fold(down, across, patch))

        if self.config.loops:
            self.store(control.loop(Int32(height.rounds), patch, fold_lines))
        else:
            self.store(self.fold(0, 0, patch))

    def taps_along(self, dim: int, trip: Register | int) -> list[_Tap]:
        along = self.arguments.dims[dim]
        outputs = self.outputs[dim]
        count = self.tiling.taps[dim]
        taps = []
        for number in range(count):
            coordinate = outputs[0].start + (trip * count + number) * Int32(along.dilation)
            nearest = ptx.larger(ptx.smaller(coordinate, Int32(along.length) - 1), 0)
            is_inside = [
                (coordinate == nearest) & (start <= coordinate) & (coordinate < end) for _, start, end in outputs
            ]
            taps.append(_Tap(coordinate, [self.index(nearest) * stride for stride in along.strides], is_inside))
        return taps

    def load(self, tensor: int, item: int, line: _Tap, column: _Tap) -> list[Words]:
        """Its element in each of this thread's planes."""
        width = self.tiling.width
        offset = line.offsets[tensor] + column.offsets[tensor]
        vectors = [
            memory.load(memory.READ_ONLY, stepped(each[tensor], 1, offset), item * width) for each in self.planes
        ]
        return [element for vector in vectors for element in memory.split(vector, item, width)]

    def fold(self, down: Register | int, across: Register | int, patch: Patch) -> Patch:
        """One round of loads."""
        taps = list(product(self.taps_along(0, down), self.taps_along(1, across)))
        loaded = [[self.load(*each, *tap) for each in enumerate(self.config.input_bytes)] for tap in taps]
        places = product(*map(range, self.tiling.patch))
        for (in_line, in_column), accumulators in zip(places, patch, strict=True):
            output = [self.outputs[0][in_line].coordinate, self.outputs[1][in_column].coordinate]
            for (line, column), by_tensor in zip(taps, loaded, strict=True):
                is_inside = line.is_inside[in_line] & column.is_inside[in_column]
                tap = [line.coordinate, column.coordinate]
                for plane, (element, saved) in enumerate(zip(by_tensor[0], by_tensor[-1], strict=True)):
                    added = self.algebra.load(element, tap=tap, output=output, saved=saved)
                    accumulators[plane] = registers(self.algebra.combine_if(is_inside, accumulators[plane], added))
        return patch

    def store(self, patch: Patch) -> None:
        height, width = self.arguments.dims
        outputs = [[line.coordinate, column.coordinate] for line, column in product(*self.outputs)]
        results = [
            [self.algebra.project(accumulator, 0, output=output) for accumulator in accumulators]
            for output, accumulators in zip(outputs, patch, strict=True)
        ]
        together = 2 if self.config.stores_pairs else 1
        for first in range(0, len(outputs), together):
            line, column = map(self.index, outputs[first])
            offsets = [
                line * down + column * across for down, across in zip(height.strides, width.strides, strict=True)
            ]
            self.store_vectors(
                results[first : first + together], offsets, (line < height.extent) & (column < width.extent)
            )

    def store_vectors(self, results: list[list[list[Words]]], offsets: list[Register], exists: Register) -> None:
        """`results` has the words of each result, in each plane, for the outputs that one vector holds."""
        width = self.tiling.width
        for number, item in enumerate(self.config.program.output_bytes):
            tensor = len(self.config.input_bytes) + number
            for outer, addresses in enumerate(self.planes):
                elements = [words[number] for planes in results for words in planes[outer * width :][:width]]
                address = stepped(addresses[tensor], 1, offsets[tensor])
                vector = memory.join(elements, item)
                memory.store("global", address, vector, item * len(elements), exists & self.has_plane[outer])
