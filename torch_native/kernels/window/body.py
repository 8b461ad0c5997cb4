"""`TileWindow`: the reduction of a window of each plane, for every output.

    load     a thread takes a patch of outputs in a few planes, and loads the taps that their windows cover
    fold     each line of a window folds from left to right, and then the lines from top to bottom
    store    its results

A backward pass is the same gather, over the windows that cover an element. Outputs above one another have lines in
common, whose folds the compiler shares. Neighbouring patches share their loads through L1, and no thread merges with
another.
"""

from itertools import product
from typing import NamedTuple

from cutlass import Int32, Int64, cute

from torch_native.ir.configs.window import WindowConfig
from torch_native.ir.schema import Fields
from torch_native.kernels.collectives.algebra import Accumulator, Algebra
from torch_native.kernels.primitives import control, memory, ptx
from torch_native.kernels.primitives.arithmetic import evaluate, registers, vector_of
from torch_native.kernels.primitives.entry import Kernel, ParameterBlock, parameters_of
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


class _Side(NamedTuple):
    """A patch along one dim."""

    outputs: list[Register]  # their coordinates
    origin: Register  # the coordinate that their windows are counted from
    end: Register  # no tap counts from here on


class _Tap(NamedTuple):
    """Along one dim."""

    coordinate: Register
    offsets: list[Register]  # in each tensor. A tap in the padding has those of the nearest element.
    counts: Register


class _Thread:
    def __init__(self, config: WindowConfig, arguments: Fields, position: Register) -> None:
        self.config = config
        self.tiling = tiling = config.tiling
        self.arguments = arguments
        self.index = type(position)
        self.parameters = parameters_of(arguments)
        self.algebra = Algebra(config.program, self.parameters)

        height, width = arguments.dims
        if tiling.planes_first:
            position, inner = divide(position, arguments.inner.extent)
        position, column = divide(position, width.patches)
        position, line = divide(position, height.patches)
        if not tiling.planes_first:
            position, inner = divide(position, arguments.inner.extent)
        self.sides = [self.side_of(0, Int32(line)), self.side_of(1, Int32(column))]
        self.outputs = list(map(list, product(*[side.outputs for side in self.sides])))

        outers = [position * tiling.breadth + number for number in range(tiling.breadth)]
        self.has_plane = [outer < arguments.outer.extent for outer in outers]
        self.planes = [self.addresses_of(inner, ptx.smaller(outer, arguments.outer.extent - 1)) for outer in outers]

    def side_of(self, dim: int, patch: Register) -> _Side:
        slide = self.tiling.slides[dim]
        length = Int32(self.arguments.dims[dim].length)
        outputs = [patch * len(slide.windows) + number for number in range(len(slide.windows))]
        if slide.advance:
            return _Side(outputs, patch * slide.advance, length)
        start, end = registers(evaluate(self.config.spans[dim], output=outputs, parameters=self.parameters))
        return _Side(outputs, start, ptx.smaller(end, length))

    def addresses_of(self, inner: Register, outer: Register) -> list[Register]:
        """Of one plane, in each tensor."""
        arguments = self.arguments
        by_tensor = zip(arguments.addresses, arguments.inner.strides, arguments.outer.strides, strict=True)
        return [address + ptx.unsigned64(inner * near + outer * far) for address, near, far in by_tensor]

    def run(self) -> None:
        planes = self.tiling.width * self.tiling.breadth
        patch = [[registers(self.algebra.identity) for _ in range(planes)] for _ in self.outputs]
        height, width = self.arguments.dims

        def fold_lines(down: Register, patch: Patch) -> Patch:
            return control.loop(Int32(width.rounds), patch, lambda across, patch: self.fold(down, across, patch))

        if self.config.loops:
            self.store(control.loop(Int32(height.rounds), patch, fold_lines))
        else:
            self.store(self.fold(0, 0, patch))

    def taps_along(self, dim: int, trip: Register | int) -> dict[int, _Tap]:
        along = self.arguments.dims[dim]
        slide = self.tiling.slides[dim]
        _, origin, end = self.sides[dim]
        taps = {}
        for number in slide.taps:
            distance = number if slide.advance else (trip * len(slide.taps) + number) * Int32(along.dilation)
            coordinate = origin + distance
            nearest = ptx.larger(ptx.smaller(coordinate, Int32(along.length) - 1), 0)
            offsets = [self.index(nearest) * stride for stride in along.strides]
            taps[number] = _Tap(coordinate, offsets, (coordinate >= 0) & (coordinate < end))
        return taps

    def load(self, line: _Tap, column: _Tap) -> list[tuple[Words, ...]]:
        """In each of this thread's planes, the element of each input."""
        width = self.tiling.width
        by_tensor = []
        for tensor, item in enumerate(self.config.input_bytes):
            lines = [stepped(plane[tensor], 1, line.offsets[tensor]) for plane in self.planes]
            addresses = [stepped(address, 1, column.offsets[tensor]) for address in lines]
            vectors = [memory.load(memory.READ_ONLY, address, item * width) for address in addresses]
            by_tensor.append([element for vector in vectors for element in memory.split(vector, item, width)])
        return list(zip(*by_tensor, strict=True))

    def fold(self, down: Register | int, across: Register | int, patch: Patch) -> Patch:
        """One round of loads."""
        algebra = self.algebra
        lines = self.taps_along(0, down)
        columns = self.taps_along(1, across)
        loaded = {(line, column): self.load(lines[line], columns[column]) for line, column in product(lines, columns)}

        def fold_line(line: int, window: range, plane: int, output: list[Register]) -> Accumulator:
            folded: Accumulator = []
            for column in window:
                elements = loaded[line, column][plane]
                tap = [lines[line].coordinate, columns[column].coordinate]
                added = algebra.load(elements[0], tap=tap, output=output, saved=elements[-1])
                counts = columns[column].counts
                folded = algebra.combine_if(counts, folded, added) if folded else algebra.mask(counts, added)
            return folded

        windows = product(*[[range(*window) for window in slide.windows] for slide in self.tiling.slides])
        for (own_lines, own_columns), output, accumulators in zip(windows, self.outputs, patch, strict=True):
            for line, plane in product(own_lines if own_columns else (), range(len(accumulators))):
                folded = fold_line(line, own_columns, plane, output)
                accumulators[plane] = registers(algebra.combine_if(lines[line].counts, accumulators[plane], folded))
        return patch

    def store(self, patch: Patch) -> None:
        height, width = self.arguments.dims
        results = [
            [self.algebra.project_for_vectors(accumulator, 0, output=output) for accumulator in accumulators]
            for output, accumulators in zip(self.outputs, patch, strict=True)
        ]
        together = self.config.stored_together
        for first in range(0, len(self.outputs), together):
            line, column = map(self.index, self.outputs[first])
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
                vector = vector_of(elements, item)
                memory.store("global", address, vector, item * len(elements), exists & self.has_plane[outer])
