"""The configuration and the parameter block of `TileWindow`. A pair of values is for the height and the width."""

from __future__ import annotations

from functools import cache
from math import prod
from typing import NamedTuple

from torch_native.ir.configs.parameters import ADDRESS, index_type
from torch_native.ir.programs import Function, Program
from torch_native.ir.schema import Divisor, Items, NumberSlot, Schema, Struct

LINE_TAPS = 8  # a longer line of a window is folded in pieces of so many, which fixes its bits


class Slide(NamedTuple):
    """Along one dim, the windows of some neighbouring outputs. Those of the next so many lie `advance` further on.

    With no advance there is one output, whose span says where its window starts and ends.
    """

    windows: tuple[tuple[int, int], ...]  # the first tap of each, and the one after its last
    advance: int

    @classmethod
    def by_span(cls, taps: int) -> Slide:
        return cls(((0, taps),), 0)

    @property
    def taps(self) -> list[int]:
        return sorted({tap for window in self.windows for tap in range(*window)})

    def repeated(self, times: int) -> Slide:
        shifts = [time * self.advance for time in range(times)]
        windows = [(first + shift, end + shift) for shift in shifts for first, end in self.windows]
        return Slide(tuple(windows), times * self.advance)


class WindowTiling(NamedTuple):
    """What one thread takes. None of it changes a bit."""

    slides: tuple[Slide, ...]  # of its patch of outputs. It loads their taps at once.
    planes_first: bool  # neighbouring threads take neighbouring planes, and not neighbouring outputs
    width: int  # the planes in a vector
    breadth: int  # the planes that it takes of the outer axis

    @property
    def outputs(self) -> int:
        """In its patch."""
        return prod([len(slide.windows) for slide in self.slides])

    @property
    def values(self) -> int:
        """Its outputs in all of its planes."""
        return self.outputs * self.width * self.breadth

    def with_slide(self, dim: int, slide: Slide) -> WindowTiling:
        return self._replace(slides=(*self.slides[:dim], slide, *self.slides[dim + 1 :]))


class WindowConfig(NamedTuple):
    """One compiled `TileWindow`."""

    program: Program
    spans: tuple[Function, ...]
    parameters: int
    saved_bytes: int
    tiling: WindowTiling
    loops: bool  # a window has more taps than are loaded at once
    stored_together: int  # neighbouring outputs in a line that are a vector
    index64: bool
    registers: int  # the most that a thread may use

    @property
    def name(self) -> str:
        height, width = (len(slide.taps) for slide in self.tiling.slides)
        return f"TileWindow, {height} x {width} taps" + (", 64-bit" if self.index64 else "")

    @property
    def input_bytes(self) -> list[int]:
        return [self.program.element_bytes, self.saved_bytes] if self.saved_bytes else [self.program.element_bytes]

    @property
    def vector_bytes(self) -> int:
        return self.tiling.width * self.program.element_bytes

    @property
    def schema(self) -> Schema:
        return _schema(len(self.input_bytes) + len(self.program.output_bytes), self.parameters, self.index64)


@cache
def _schema(tensors: int, parameters: int, index64: bool) -> Schema:
    index = index_type(index64)
    strides = Items([index] * tensors)
    dim = Struct(
        strides=strides,
        patches=Divisor(index),
        extent=index,  # in the outputs
        length=index,  # in the inputs
        dilation=index,
        rounds=index,  # of loads, in a window
    )
    return Schema(
        addresses=Items([ADDRESS] * tensors),
        parameters=Items([NumberSlot()] * parameters),
        positions=index,
        threads=index,  # in a block
        inner=Struct(strides=strides, extent=Divisor(index)),  # one axis of planes, which counts vectors
        outer=Struct(strides=strides, extent=index),
        dims=Items([dim] * 2),
    )
