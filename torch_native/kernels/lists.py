"""A block's share of a list of tensors, as a reduction of its own: one contiguous row to one output."""

from types import SimpleNamespace
from typing import Any

from cutlass import Int32, Int64

from torch_native.kernels import ptx
from torch_native.kernels.entry import ParameterBlock
from torch_native.kernels.ptx import Register
from torch_native.plans.configs import ReduceConfig, log2


def share_of_list(config: ReduceConfig, block: ParameterBlock, table: Any, number: Register) -> SimpleNamespace:
    """The arguments that `TileReduce` would have, if this block were its whole grid."""
    item, size, zero, one = config.program.element_bytes, config.program.partial_bytes, Int32(0), Int32(1)
    entry = number if config.reads_partials else block.search(table.starts, config.capacity, number)
    start, tensor, length = (block.entry(each, entry) for each in (table.starts, table.tensors, table.lengths))
    per_round = Int32(config.depth * config.width) << table.lanes_log2
    if config.reads_partials:
        ptx.wait_for_previous_launch()  # also if there are none to read
        source, target, length = table.scratch + Int64(start) * size, tensor, Int32(length)
    else:
        before = Int64(number - start) * per_round
        source, target = tensor + before * item, table.scratch + Int64(number) * size
        length = Int32(ptx.smaller(length - before, Int64(per_round)))
    return SimpleNamespace(
        source=source,
        targets=[target],
        parameters=table.parameters,
        reduced=[SimpleNamespace(source=Int32(item * config.width), index=one)],
        kept=[SimpleNamespace(source=zero, targets=[zero])],
        lanes_log2=table.lanes_log2,
        across_log2=zero,
        kept_positions=one,
        reduced_positions=(length + config.width - 1) >> log2(config.width),
        rounds=(length + per_round - 1) >> table.lanes_log2 >> log2(config.depth * config.width),
        reduced_inner=length,
        span=length * item,
        count=length,
        chunk_stride=zero,
    )
