"""What drivers hand to the runtime."""

from __future__ import annotations

from typing import NamedTuple

from torch_native.kernels.configs import Config, ReduceConfig


class Launch(NamedTuple):
    config: Config
    grid: int  # blocks in all
    block: int
    cluster: int
    shared_bytes: int
    dependent: bool  # may start while the launch before it still runs
    operands: tuple[int, ...]  # positions in the call's list: inputs, outputs, scalars, scratch
    fields: tuple[int, ...]  # the rest of the kernel's parameter
    layers: int = 1  # the grid's second dim

    @property
    def kernel(self) -> str:
        """A short description of the kernel."""
        config = self.config
        if isinstance(config, ReduceConfig):
            name = f"TileReduce {'rows' if config.rows else 'columns'}"
            traits = {"of partials": config.reads_partials, "to partials": config.writes_partials}
        else:
            name, traits = f"TileCopy {config.source.value}", {"cast": config.cast is not None}
        traits |= {"unaligned": config.shifted, "64-bit": config.wide}
        return ", ".join([name, *(trait for trait, holds in traits.items() if holds)])

    @property
    def vector_bytes(self) -> int:
        config = self.config
        return config.width * (config.program.element_bytes if isinstance(config, ReduceConfig) else config.unit)


class Plan(NamedTuple):
    launches: tuple[Launch, ...]
    scratch: tuple[int, ...] = ()  # the size of each buffer, in bytes
    batch_invariant: bool = True  # if not, the result is still the same from run to run
