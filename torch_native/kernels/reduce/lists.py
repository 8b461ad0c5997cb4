"""A block's share of a list of tensors, as a reduction of its own: one contiguous row to one output."""

from cutlass import Int32, Int64

from torch_native.ir.configs.reduce import ReduceConfig
from torch_native.ir.integers import log2
from torch_native.ir.schema import Fields
from torch_native.kernels.primitives import ptx
from torch_native.kernels.primitives.entry import ParameterBlock
from torch_native.kernels.primitives.ptx import Register


def share_of_list(config: ReduceConfig, block: ParameterBlock, table: Fields, number: Register) -> Fields:
    """The arguments that `TileReduce` would have, if this block were its whole grid."""
    item = config.program.element_bytes
    size = config.program.partial_bytes
    zero = Int32(0)
    one = Int32(1)
    entry = number if config.reads_partials else block.search(table.starts, config.capacity, number)
    start: Register = block.entry(table.starts, entry)
    tensor: Register = block.entry(table.tensors, entry)
    length: Register = block.entry(table.lengths, entry)
    per_round = Int32(config.depth * config.width) << table.lanes_log2
    if config.reads_partials:
        ptx.wait_for_previous_launch()  # also if there are none to read
        source = table.scratch + Int64(start) * size
        target = tensor
        length = Int32(length)
    else:
        before = Int64(number - start) * per_round
        source = tensor + before * item
        target = table.scratch + Int64(number) * size
        length = Int32(ptx.smaller(length - before, Int64(per_round)))
    return Fields(
        source=source,
        targets=[target],
        parameters=table.parameters,
        reduced=[Fields(strides=[Int32(item * config.width), one])],
        kept=[Fields(strides=[zero, zero])],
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
