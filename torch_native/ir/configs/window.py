"""The configuration and the parameter block of `TileWindow`. A pair of values is for the height and the width."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from torch_native.ir.configs.parameters import ADDRESS, index_type
from torch_native.ir.programs import Function, Program
from torch_native.ir.schema import Divisor, Items, NumberSlot, Schema, Struct


class WindowTiling(NamedTuple):
    """What one thread takes. None of it changes a bit."""

    patch: tuple[int, ...]  # neighbouring outputs, which share their taps
    taps: tuple[int, ...]  # that it loads at once
    planes_first: bool  # neighbouring threads take neighbouring planes, and not neighbouring outputs
    width: int  # the planes in a vector
    breadth: int  # the planes that it takes of the outer axis


class WindowConfig(NamedTuple):
    """One compiled `TileWindow`."""

    program: Program
    spans: tuple[Function, ...]
    parameters: int
    saved_bytes: int
    tiling: WindowTiling
    loops: bool  # a window has more taps than are loaded at once
    stores_pairs: bool  # the outputs in one line of a patch are a vector
    index64: bool
    registers: int  # the most that a thread may use

    @property
    def name(self) -> str:
        height, width = self.tiling.taps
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
