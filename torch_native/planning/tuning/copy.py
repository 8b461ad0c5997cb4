"""The numbers of `TileCopy`."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class CopyTuning:
    """These change no bit."""

    # Threads in a block. More share the search for an entry, and fewer spread a small copy over more SMs.
    threads: int = 256  # /2: 1.01 (12), x2: 1.04 (12)
    # What a thread moves. More keeps more in flight, and less starts small copies sooner. Bulk asynchronous copies
    # were no faster, and nor was one vector a thread in every aligned copy.
    thread_bytes: int = 32  # /2: 1.02 (12), x2: 1.01 (12)
    # The most loads in flight in a thread, which bounds its registers.
    most_depth: int = 16  # /2: 1.02 (12), x2: 1.01 (7)
    # The same in a small copy.
    small_depth: int = 2  # x2: 1.02 (18)
    # So many vectors for each thread that the card holds make a copy that small. Not swept.
    small_vectors_per_thread: int = 2
    # Narrow stores that would fill no more than this share of the SMs get one to a thread. Not swept.
    idle_share: float = 0.5
    # The sizes of the table. Each is a kernel, and a larger table launches more slowly.
    capacities: tuple[int, ...] = (4, 32, 128, 256, 512)  # first and last: 1.16 (5)
    # Several entries of up to so many vectors each get a block of one warp.
    tiny_entry_vectors: int = 32  # /8: 1.01 (6), x8: 1.02 (3)
    # Entries go by grid y, with no search, if padding each to the largest adds no more blocks than this factor.
    grid_y_padding: float = 1.25  # /2: 1.03 (12)

    # Up to this size, one launch with the narrowest access of any input beats a launch for each pattern.
    small_bytes: int = 2 << 20  # /2: 1.27 (3), x2: 1.65 (5)
    # Up to so many bytes of vectors join the launch of single elements, to save their own.
    spare_vector_bytes: int = 256 << 10  # x8: 0.94 (1)
    # In shorter unaligned runs, the two ends cost more than vectors save.
    unaligned_run_bytes: int = 128  # /2: 1.06 (2), x2: 1.17 (3)
    # Elements join a launch of unaligned vectors, each as a vector, if that adds no more than this share to those.
    thin_share: float = 0.5  # 0: 1.45 (10)
    # Up to this size a single copy has aligned accesses, however narrow or scattered.
    small_single_bytes: int = 512 << 10  # x8: 1.02 (30), from 0.62 to 2.66
    # So has one of up to this size, if neighbours in the target are near in the source, so that L1 has them.
    small_near_bytes: int = 4 << 20  # on flips and transposes of 2 MB, without: 1.01 to 1.23
    # The stride up to which they are.
    near_bytes: int = 128  # x4: 1.39 (4)

    # A copy whose layouts share aligned runs of so many bytes needs no packed tile.
    straight_run_bytes: int = 128  # /4: 1.02 (4), x4: 0.99 (9)
    # The same for unaligned runs.
    straight_unaligned_run_bytes: int = 1024  # /8: 1.04 (2)
    # The size to aim for in a tile.
    tile_bytes: int = 8192  # /2: 1.01 (127), x2: 1.00 (132)
    # A tile stops growing at this share of its aim, since the next step would double it. Not swept.
    full_tile_share: float = 0.7
    # It takes the whole of an axis that is up to so many times as long as it would take. Not swept.
    whole_axis_ratio: float = 1.5
    # Unused axes cost a tile little, so to make fewer kernels its grid has at least so many.
    least_rank: int = 4
    # And each of its sides.
    least_tile_rank: int = 2
    # The size to aim for where the target's elements are bytes.
    byte_tile_bytes: int = 16384  # /2: 1.01 (34)
    # The same for a ragged tile: one whose lines are short, and start or end inside sectors.
    ragged_tile_bytes: int = 16384  # /2: 1.03 (70), x2: 1.03 (51)
    # How much longer its lines are to be than its runs. In any other tile they are about equal.
    ragged_line_over_run: float = 4.0  # /4: 1.02 (59), /2: 0.99 (33)
    # A longer line has too few such sectors to matter.
    long_line_bytes: int = 1024  # x4: 1.06 (3)
    # A small copy gets smaller tiles, so that each SM has so many.
    tiles_per_sm: int = 2  # /2: 1.05 (18), x2: 1.02 (8)
    # The same for copies that share a launch, which has more work before its loads.
    table_tiles_per_sm: int = 4  # /2: 1.12 (4)
    # But no smaller than this.
    least_tile_bytes: int = 4096  # /2: 1.00 (4)
    # Where gaps in both layouts leave a tile fewer elements, a block has too little to do. Not swept.
    least_tile: int = 128
    # What a thread loads of a tile.
    tile_thread_bytes: int = 64  # /2: 1.02 (107), x2: 1.86 (242)
    # Up to this size of tile it loads half as much, so that there are more threads.
    shallow_tile_bytes: int = 6144  # 0: 1.01 (39), x2: 1.01 (126)
    # Its registers, which decide how many tiles an SM holds.
    tile_registers: int = 64  # 48: 1.15 (242), 80: 1.02 (242)
    # The same where a table, or unaligned loads and many axes, would make it spill.
    heavy_tile_registers: int = 80  # 64: 0.98 to 1.32 (4)
    # From this size on, a tiled copy has a launch of its own. In a table, all blocks are as large as the largest.
    own_launch_bytes: int = 4 << 20  # /64: 1.06 (8), from 0.94 to 1.27
    # In the order of the tiles, more of this puts the target's neighbours first.
    grid_source_weight: float = 4.0  # /16: 1.02 (93), endless: 1.00 (41)
    # The longest table of places.
    most_places: int = 2048  # /4: 0.99 (3)
    # Listing so many places takes as long as moving a vector. Not swept.
    places_per_vector: int = 4
    # Up to so many cycles of shared memory, scattering a warp's vectors hides behind their loads.
    free_scatter_cycles: int = 24  # x2: 1.00 (13), endless: 1.21 (10)
    # Beyond that, a warp may put only so many of its lanes along each run.
    run_lanes: tuple[int, ...] = (16, 8, 4, 2)
    # What each cache line of a load costs in those cycles. Not swept.
    cache_line_cycles: int = 2

    # A target that fills less of L2 stays there until it is whole, so the order of writing does not matter.
    interleaved_l2_share: float = 0.4  # /2: 1.01 (8), x2: 1.18 (5)
    # Longer runs share too few sectors to be interleaved element by element.
    interleaved_run_bytes: int = 1024  # /8: 1.70 (6)
    # A copy with a larger share of the bytes writes in order by itself. So a growing KV cache keeps its kernel.
    largest_share: float = 0.9  # /2: 1.04 (12), x2: 1.00 (1)
    # An interleaved warp reads the table once for each entry that it spans, so short runs need few entries.
    few_entries: int = 8  # /8: 1.15 (12), x8: 0.91 (1)
