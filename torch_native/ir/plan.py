"""What planning hands to the runtime."""

from __future__ import annotations

from typing import NamedTuple

from torch_native.errors import Declined
from torch_native.ir.configs.copy import CopyConfig
from torch_native.ir.configs.parameters import HEADER
from torch_native.ir.configs.reduce import ReduceConfig
from torch_native.ir.configs.rows import RowConfig
from torch_native.ir.configs.scan import ScanConfig
from torch_native.ir.configs.segments import SegmentConfig
from torch_native.ir.configs.select import SelectConfig
from torch_native.ir.configs.sort import SortConfig
from torch_native.ir.configs.window import WindowConfig
from torch_native.ir.limits import MAX_GRID

Config = ReduceConfig | RowConfig | ScanConfig | SelectConfig | SegmentConfig | SortConfig | WindowConfig | CopyConfig


def check_grid(blocks: int) -> None:
    if blocks > MAX_GRID:
        raise Declined("it has more elements than one grid can take")


class Launch(NamedTuple):
    config: Config
    grid: int  # blocks in all
    block: int  # threads in each
    cluster: int
    shared_bytes: int
    dependent: bool  # may start while the launch before it still runs
    # Those of its parameter block. An operand is a position in the call's list: see `Plan`.
    integers: tuple[int, ...]
    grid_y: int = 1

    @property
    def parameter(self) -> bytes:
        return self.config.schema.pack(*self.integers)

    @property
    def header(self) -> tuple[int, ...]:
        return HEADER.flatten(
            grid=self.grid,
            block=self.block,
            cluster=self.cluster,
            shared_bytes=self.shared_bytes,
            dependent=self.dependent,
            grid_y=self.grid_y,
        )

    @property
    def kernel(self) -> str:
        """A short description of the kernel."""
        return self.config.name

    @property
    def suffix(self) -> str:
        """What a profiler shows after the op's name."""
        return "_merge" if isinstance(self.config, ReduceConfig) and self.config.reads_partials else ""

    @property
    def vector_bytes(self) -> int:
        return self.config.vector_bytes


class View(NamedTuple):
    """An operand that starts somewhere inside an input or an output."""

    operand: int
    offset: int  # in bytes


class Plan(NamedTuple):
    """A call's operands are its inputs, its outputs and its scalars, and then the plan's views and scratch."""

    launches: tuple[Launch, ...]
    scratch: tuple[int, ...] = ()  # the size of each buffer, in bytes
    batch_invariant: bool = True  # if not, the result is still the same from run to run
    views: tuple[View, ...] = ()


class Draft:
    """A plan that is being added to. The call has so many `operands` before its scratch."""

    def __init__(self, operands: int) -> None:
        self.operands = operands
        self.launches: list[Launch] = []
        self.scratch: list[int] = []

    def add(self, launch: Launch) -> None:
        """A call's first launch is never dependent."""
        if launch.dependent and not self.launches:
            launch = launch._replace(dependent=False)
        self.launches.append(launch)

    def add_scratch(self, size: int) -> int:
        """Returns the buffer's position among the operands."""
        self.scratch.append(size)
        return self.operands + len(self.scratch) - 1

    def plan(self, batch_invariant: bool) -> Plan:
        return Plan(tuple(self.launches), tuple(self.scratch), batch_invariant)
