"""How a reduction is cut into vectors, threads and blocks, and the problem that it is cut from."""

from __future__ import annotations

from typing import NamedTuple

from torch_native.drivers.axes import Axis
from torch_native.kernels.programs import Program


class Problem(NamedTuple):
    """Neither list of axes is empty. Strides are in bytes, but for the index's."""

    program: Program
    kept: tuple[Axis, ...]  # extent, input stride, each output's stride
    reduced: tuple[Axis, ...]  # extent, input stride, index stride
    misalignment: int  # of the input's address, from 16 bytes
    outputs_aligned: bool
    count: int  # type: ignore[assignment]  # elements behind each output
    partials: bool = False  # the input is what an earlier stage wrote


class Tiling(NamedTuple):
    """All but `depth`, `chunks` and `rounds` are powers of two. `ReduceConfig` describes the first five."""

    rows: bool
    width: int
    shifted: bool
    depth: int
    repeat: int
    lanes: int  # threads of a block that share an output
    across: int  # threads of a block that have different outputs
    cluster: int = 1  # blocks that share an output and merge in shared memory
    chunks: int = 1  # clusters that share an output and merge in a further launch
    rounds: int = 1


MAX_ACCUMULATOR_WORDS = 32  # of one thread: more would spill registers and crowd shared memory
