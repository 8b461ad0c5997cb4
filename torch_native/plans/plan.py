"""What drivers hand to the runtime."""

from __future__ import annotations

from typing import NamedTuple

from torch_native.plans.blocks import HEADER
from torch_native.plans.configs import Config, ReduceConfig, name_of

MAX_GRID = 2**31 - 1


class Launch(NamedTuple):
    config: Config
    grid: int  # blocks in all
    block: int  # threads in each
    cluster: int
    shared_bytes: int
    dependent: bool  # may start while the launch before it still runs
    # The packed block. Each operand in it is a position in the call's list: inputs, outputs, scalars, scratch.
    parameter: bytes
    grid_y: int = 1

    @property
    def header(self) -> bytes:
        return HEADER.pack(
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
        return name_of(self.config)

    @property
    def vector_bytes(self) -> int:
        config = self.config
        return config.width * (config.program.element_bytes if isinstance(config, ReduceConfig) else config.unit)


class Plan(NamedTuple):
    launches: tuple[Launch, ...]
    scratch: tuple[int, ...] = ()  # the size of each buffer, in bytes
    batch_invariant: bool = True  # if not, the result is still the same from run to run
