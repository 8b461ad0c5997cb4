"""The numbers of `TileReduce`."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class RowTree:
    """These fix the bits of a contiguous row, so they are the same on every card. Lengths are in vectors."""

    # Rows of up to so many elements, and under 16 bytes, are loaded an element at a time.
    short_row: int = 4  # /2: 1.20 (3), x2: 1.11 (8)
    # The most that a block takes of a row. More saves merging, and less spreads a row over more SMs.
    chunk: int = 2048  # /2: 1.00 (12), x2: 1.03 (12)
    # The least that a block takes of a row that needs several.
    least_chunk: int = 512  # /2: 1.00 (12), x2: 1.00 (12)
    # A row is cut into no more chunks than these if it can be, so that one cluster can take it.
    few_chunks: int = 16  # /2: 1.03 (12), x2: 1.02 (12)
    # A longer one is cut into about this many, to reach every SM.
    many_chunks: int = 256  # /2: 0.99 (12), x2: 0.99 (8)
    # Vectors of more elements need so many registers that the chunk is halved, to keep two blocks on an SM.
    light_width: int = 8  # /2: 1.00 (12), x2: 1.02 (3)
    # So do accumulators of more words, in a row that ends inside a vector.
    light_words: int = 2  # x2: 1.54 (1)


@dataclass(frozen=True)
class RowTuning:
    """These share out the levels of that tree, and change no bit. Lengths are in vectors."""

    # Threads in a block that takes several rows. Smaller blocks for small rows were no faster.
    threads: int = 256  # /2: 1.00 (12), x2: 1.02 (12)
    # The most rows in such a block.
    most_rows: int = 128  # /2: 1.03 (12), x2: 1.00 (12)
    # Rows of up to so many lanes share a block, if there is a row for every SM.
    sharing_lanes: int = 64  # /2: 1.02 (12), x2: 1.00 (12)
    # Loads in flight in a thread. More saves shuffles, and fewer saves registers.
    depth: int = 4  # /2: 1.03 (12), x2: 1.01 (12)
    # From this chunk on, aligned rows have twice the depth.
    deep_chunk: int = 1024  # /2: 1.01 (12), x2: 1.01 (12)
    # Up to this load a problem is small: its time is latency, so more threads beat more work in each.
    small_vectors_per_sm: int = 2048  # /2: 1.00 (7), x2: 1.01 (7)
    # Up to this chunk, a small problem has half the depth.
    shallow_chunk: int = 32  # /2: 1.02 (5), x2: 1.01 (6)
    # The same for unaligned rows, whose loads cost more.
    shallow_unaligned_chunk: int = 128  # /2: 1.04 (3), x4: 0.97 (2), but one more kernel
    # An unaligned row gets so many loads a thread, in place of the next power of two, if the others would be padding.
    trimmed_depth: int = 5  # with neither this nor the next: 1.15 (12)
    # The same for a row that needs more of its chunk than that, if the chunk is not of the largest.
    short_trimmed_depth: int = 3
    # Where a row is one thread's, the thread takes more rows until it has so many loads of whole vectors.
    vector_loads: int = 2  # /2: 1.05 (6), x2: 0.99 (8)
    # The same for narrower loads.
    narrow_loads: int = 8  # /2: 1.44 (4), x2: 0.99 (4)
    # Beyond this load, waiting for room for whole clusters costs more than a second launch.
    cluster_vectors_per_sm: int = 16384  # /2: 1.05 (2), x2: 1.24 (9)
    # The same for accumulators of several words, which keep a cluster's first block busy for longer.
    heavy_cluster_vectors_per_sm: int = 4096  # x2: 1.02 (2)
    # Up to so many words in an accumulator, masking every vector costs less than a branch around the masks.
    masked_words: int = 1  # /2: 1.01 (12), x2: 1.00 (12)
    # It does too from this vector width on, where the branch would double a long body.
    masked_width: int = 8  # x2: 1.02 (13)
    # Up to this depth most warps hold the end of an unaligned row, so all mask each element.
    masked_depth: int = 2  # /2: 1.01 (12), x2: 1.00 (12)


@dataclass(frozen=True)
class ColumnTuning:
    """These may change the bits of a reduction over columns, which only has to repeat from run to run."""

    # Threads in a block, unless a larger one saves a split.
    threads: int = 256  # /2: 0.99 (12), x2: 1.05 (12)
    # Up to so many elements there are no vectors, which would leave few threads with many accumulators each.
    small_elements: int = 1 << 20  # /2: 1.03 (12), x2: 0.98 (5)
    # The same where vectors would be unaligned.
    small_unaligned_elements: int = 1 << 22  # /2: 1.10 (5), x2: 0.99 (1)
    # Up to this length, merging lanes or storing unaligned vectors costs as much as the loads.
    short_column: int = 64  # /2: 1.09 (12), x2: 1.07 (3)
    # Up to this length a thread may still take whole columns, if they are enough to fill the card.
    medium_column: int = 256  # /2: 0.99 (2), x2: 1.01 (2)
    # Up to so many words of accumulators, a thread is light: it gets fewer registers, so that more are resident.
    light_words: int = 8  # /2: 1.03 (12), x2: 0.98 (9)
    # The bytes in flight up to which it is shallow. Not swept.
    shallow_bytes: int = 64
    # The registers of a light thread that is shallow.
    light_registers: int = 64  # /2: 1.24 (12), x2: 1.03 (12)
    # And of one with more.
    deep_registers: int = 80  # /2: 1.37 (12)
    # Loads in flight in a light thread that loads whole vectors.
    vector_depth: int = 4  # /2: 1.03 (12), x2: 1.00 (12)
    # In a thread that loads single elements of up to 4 bytes.
    element_depth: int = 16  # /2: 1.06 (12), x2: 1.19 (12)
    # In any other, and where that halves the threads that have to merge.
    depth: int = 8  # /2: 1.00 (12), x2: 1.07 (12)

    # Threads in a block where each takes whole columns.
    unshared_threads: int = 128  # /2: 1.00 (12), x2: 1.01 (12)
    # Short columns are not shared once they give threads to this share of a wave.
    unshared_short_waves: float = 0.25  # /2: 1.12 (7), x2: 1.17 (4)
    # The same for medium ones.
    unshared_medium_waves: float = 0.5  # /2: 0.99 (2), x2: 1.03 (2)
    # Beyond so many waves of single elements, a thread takes several columns.
    many_waves: int = 8  # /2: 1.07 (3)
    # The most that it takes.
    most_repeat: int = 4  # /2: 1.01 (4)

    # Up to this size, one large block on most SMs finishes sooner than several on each that have to merge.
    sole_block_bytes: int = 32 << 20  # /2: 0.99 (4), x2: 1.04 (3)
    # The share of SMs that can keep DRAM busy.
    busy_sms: float = 0.7  # /2: 1.19 (12), x2: 1.00 (10)
    # The same where each block reads whole lines.
    busy_sms_by_line: float = 0.5  # /2: 1.05 (7)
    # Up to this size the number of tiles matters more than DRAM's locality, so a tile spans two sectors, not a line.
    cached_bytes: int = 16 << 20  # /2: 1.00 (1), x2: 1.03 (4)
    # Unaligned tiles overlap their neighbours, so they span so many bytes where a row is long.
    unaligned_tile_bytes: int = 512  # /2: 0.99 (8)
    # The vectors that make it long.
    unaligned_tile_row: int = 256  # /2: 1.27 (1), x2: 1.02 (2)
    # Vectors across a tile that is split over blocks. It is half as many in a row of under two such tiles.
    split_across: int = 16  # /2: 1.02 (12), x2: 1.00 (12)

    # Beyond this size, the SMs that clusters leave idle cost more than a second launch.
    cluster_bytes: int = 64 << 20  # /2: 0.99 (10), x2: 1.07 (6)
    # Beyond this size, a cluster's tile spans a line if it can.
    cluster_line_bytes: int = 8 << 20  # /2: 1.03 (2), x2: 1.05 (1)
    # The share of a wave that clusters may fill. They are placed whole, so more would wait for a second wave.
    cluster_room: float = 0.85  # /2: 1.06 (12), x2: 1.13 (7)
    # The cluster to aim for. Larger ones load the GPU's groups of SMs unevenly.
    even_cluster: int = 8  # /2: 1.03 (12), x2: 1.03 (5)
    # One SM reads about this much in the time that a second launch costs.
    block_bytes: int = 16 << 10  # x2: 1.13 (1)
    # A row that fills this share of one tile is not cut in two, since both tiles would fetch the line where they meet.
    uncut_row_share: float = 0.75  # /2: 0.99 (5), x2: 1.01 (3)

    # Row folding leaves at least so many rows behind each partial.
    folded_length: int = 512  # /2: 1.06 (6), x2: 1.05 (9)
    # It is not used where an accumulator is larger than so many elements, which would take much scratch.
    folded_partial_elements: int = 8  # /2: 1.12 (2)
