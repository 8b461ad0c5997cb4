"""One pass over the elements that a thread holds."""

from functools import partial
from itertools import product

import numpy as np

from torch_native.ir.row_programs import QUAD, SAMPLED
from torch_native.kernels.primitives import ptx
from torch_native.kernels.primitives.arithmetic import Ramp, element_of, registers, vector_of
from torch_native.kernels.primitives.ptx import Register, Words
from torch_native.kernels.rows.threads import RowThread
from torch_native.kernels.rows.tiles import RowTile
from torch_native.kernels.rows.values import Inputs, Neighbours, Values


class Elements:
    """`vectors` are those of the inputs, by their numbers. `results` are the words of the steps that are held."""

    def __init__(
        self,
        thread: RowThread,
        tiles: list[RowTile],
        rows: list[Values],
        vectors: dict[int, list[Words]],
        results: dict[int, Words],
    ) -> None:
        self.config = thread.config
        self.program = thread.program
        self.columns = thread.columns
        self.tiles = tiles
        self.rows = rows
        self.vectors = vectors
        self.results = results
        self.indices = [number for number in self.program.indices if self.program.inputs[number].kind.has_columns]
        self.slots = list(product(range(len(rows)), range(len(self.columns))))  # with partners side by side
        if self.config.adjacent:
            self.slots.sort(key=lambda slot: slot[::-1])
        self.found: dict[tuple[int, int], Values] = {}

    def at(self, row: int, position: int) -> Values:
        """The values in one of the thread's rows, at one of its columns."""
        if (row, position) not in self.found:
            self.found[row, position] = self._values(row, position)
        return self.found[row, position]

    def words_of(self, step: int) -> Words:
        """A step's result for every element, in the form in which it is held."""
        results = [self.at(*slot)[step] for slot in self.slots]
        if self.program.steps[step].is_half:
            return vector_of([[each] for each in results], item=2)
        return list(map(ptx.bits_of, registers(results)))

    def _values(self, row: int, position: int) -> Values:
        place = self.tiles[0].places[row]
        column = self.columns[position]
        inputs: Inputs = {
            number: self.tiles[number].element(own, row, position) for number, own in self.vectors.items()
        }
        inputs["column"] = [Ramp(place.first, 1, np.int32(column), (column, column))]
        inputs["sampled"] = [np.bool_(position < SAMPLED)]
        for number in self.indices:
            inputs[number] = self.tiles[number].index(row, column)

        def check(condition: Register, message: str) -> None:
            ptx.fail_assertion(~condition & (place.left > column), message)

        effects = self.rows[row].effects._replace(check=check)
        values = Values(self.program, inputs, effects, self.rows[row], self._neighbours(row, position))
        for step, words in self.results.items():
            slot = self.slots.index((row, position))
            is_half = self.program.steps[step].is_half
            values.known[step] = element_of(words, 2, slot)[0] if is_half else ptx.float_of(words[slot])
        return values

    def _neighbours(self, row: int, position: int) -> Neighbours:
        has_quads = all(self.tiles[number].has_whole_quads for number in self.indices)
        quad = position // QUAD if has_quads else None
        if self.config.adjacent:
            return Neighbours(quad, partial(self.at, row ^ 1, position), is_high=row % 2 == 1)
        if self.config.width > 1:
            return Neighbours(quad, partial(self.at, row, position ^ 1), is_high=position % 2 == 1)
        return Neighbours(quad)
