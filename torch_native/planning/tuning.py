"""Every number that steers launch policy, as one value for each architecture.

Beside each is its evidence, from `python -m bench.sweep constants` on an H100: the device time with another value over
the time with this one, as a geometric mean over the benchmark cases whose plans that changes. Their count is in
brackets. A value that is not listed changes no case's plan.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from torch_native.hw_caps import HWCaps
from torch_native.ir.problems import ReduceProblem, RowProblem
from torch_native.planning.tilings import RowTiling, Tiling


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


@dataclass(frozen=True)
class StripTree:
    """These fix the strips of a row program, and so the bits of a contiguous row. They are the same on every card.

    Here and in `ProgramTuning`, evidence with no count is from `bench.sweep tilings`: another tiling's time over ours.
    """

    # A shorter row that would end inside a vector gets narrower vectors, which divide it. Not swept.
    ragged_bytes: int = 1024
    # The registers in which a thread holds its part of the full inputs.
    thread_words: int = 16  # on 4,096 of bfloat16, /2: 0.99, x2: 1.01
    # A fused function has so many for all its inputs with columns, whose kinds may differ from batch to batch.
    fused_forward_words: int = 48  # /2: up to 1.4 (H200)
    # And so many in its backward pass, which may have sums over rows to hold too.
    fused_backward_words: int = 32  # /2: up to 1.18; with 48: up to 2.5 (H200)
    # But it holds no more vectors than these.
    fused_depth: int = 4  # x2: 0.91 to 1.28 (H200)
    # It exceeds its registers by up to this factor, to keep a row within a warp or a long one within fewer blocks.
    fused_excess: float = 1.5  # group norm's backward pass with 2: 1.25 (H200)
    # It takes half the depth if that is less work, where a thread counts as so many quarters of a vector.
    fused_thread_quarters: int = 3  # on 768 of bfloat16, with 4: 1.16; on 1,152, with 1: 1.08 (H200)
    # The same as the first where threads lie along columns. Not swept.
    column_thread_words: int = 32
    # A row of more strips than these gets twice as many, so that it needs no more blocks than a cluster has.
    deep_strips: int = 16  # on 131,072 of bfloat16, without: 0.99
    # A long row that ends inside a vector gets up to this depth, since each strip has two unaligned ends.
    ragged_depth: int = 8  # on 30,522 of bfloat16, /2: 1.03 to 1.05
    # The most registers for a thread's inputs. It takes up to so many if that keeps the row resident.
    most_words: int = 64  # on 151,936 of float32, streamed instead: 1.34
    # The most for its inputs and its sums over rows together.
    summing_words: int = 96  # on 12,288 of bfloat16, with 112: 1.44; with 56: 1.05
    # The most depth in joined rows, unless they need more to stay resident.
    joined_depth: int = 8  # /2: 1.21 (12)
    # In cutting those into pieces, a thread counts as so many vectors.
    thread_cost: int = 2  # 0: 1.19 (2), x4: 1.00 (1)
    # The least that the threads of a strip load side by side.
    run_bytes: int = 128  # on 128 of bfloat16, /2: 1.02


@dataclass(frozen=True)
class ProgramTuning:
    """These share the strips of a row program out. They change no bit of a contiguous row, only of sums over rows."""

    # Threads in a block that takes several rows.
    threads: int = 128  # x2: 1.00 to 1.02
    # The most, if that lets it read whole sectors of a transposed input. Not swept.
    transposing_threads: int = 512
    # Threads in a block that takes part of a streamed row, or that lies along columns.
    chunk_threads: int = 256  # /2 and x2: 1.00
    # The warps to aim for in each block of a cluster. Two such blocks on an SM hide each other's waits.
    block_warps: int = 8  # x2: 1.01 to 1.06, and 1.13 with sums over rows
    # The same for a small problem that sums over rows, whose blocks are few. Not swept.
    small_persistent_warps: int = 4
    # Up to so many threads for each SM, a problem is small: its time is latency.
    small_threads_per_sm: int = 1024  # on 16,384 rows of 8, as if large: 1.04
    # A light program rounds its depth in a short row up to a multiple of this.
    padded_depth: int = 4  # over none: 0.99 to 1.02 on softmax's backward pass (14); on other programs, up to 1.26
    # The most rows in a thread.
    most_repeat: int = 4
    # It takes more rows while they fill no more than this share of the depth that it has room for. Not swept.
    room_share: float = 0.5
    # The same where its rows share weights, which it then loads once. Not swept.
    weighted_room_share: float = 1.5
    # The bounds on a thread's registers at which an SM holds more blocks.
    register_steps: tuple[int, ...] = (64, 80)
    # What a thread needs beside the elements and sums that it holds. With fewer, ptxas spills.
    spare_registers: int = 28
    # The same in a persistent block.
    persistent_registers: int = 40
    # Both count on up to so many inputs for each row.
    usual_row_inputs: int = 5
    # Each further one takes so many, with what is computed from it.
    row_input_words: int = 4  # with none, two batch norms' backward pass: 1.2 to 2.4
    # It holds a result from pass to pass in the place of its operands if each pass then has so many fewer steps.
    least_held_steps: int = 4
    # And so many fewer again for each byte that this adds to an element.
    steps_per_held_byte: int = 4  # never: 1.39 on a loss with softcap (H200)
    # A persistent thread that holds more than these has no room for a second row, nor its block for 16 warps.
    light_words: int = 64
    # With up to so many persistent blocks on an SM, each has L2 fetch its next tile.
    prefetching_blocks: int = 2  # with 1, and no prefetch: up to 1.26; with 4, and a prefetch: 1.02
    # The elements in a vector of a program that has no stage, sums over rows, and has weights.
    summing_width: int = 4  # x2: 1.03 (58)
    # The most rows in a thread of any such program. It takes at least half as many.
    summing_repeat: int = 4  # x2, with 56 words: 1.12 (69)
    # The registers in which it holds them, with its weights and its sums.
    summing_thread_words: int = 40
    # The threads of a block that take the same columns, unless rows are short.
    summing_across: int = 4  # x2: 1.01 (51)
    # The most waves of such blocks. More even out the SMs, and leave more partials.
    summing_waves: int = 4  # /4: 1.02 (10)
    # Each block then still has so many trips.
    summing_trips: int = 6  # 16: 1.01 (30)
    # The rows that neighbouring threads take at least, where they lie along columns. Not swept.
    least_across: int = 8
    # What a narrow tile of neighbouring rows spans of each column, where a cluster holds it.
    narrow_tile_bytes: int = 32  # x2: 1.09 (12)
    # The most blocks that hold one of joined rows, or of a fused function in a grid of several waves.
    narrow_tile_blocks: int = 8  # x2: 1.06 (14) on fused functions; for other rows that are not joined, 0.92 (9)
    # The registers in which a thread holds its part of one.
    narrow_tile_words: int = 32  # /2: 1.16 (8), x2: 1.12 (11)
    # It takes more to hold so many columns, which spreads the cost of the merge.
    narrow_tile_depth: int = 8  # /2: 1.22 (5)
    # And those for the values of each of its rows.
    row_registers: int = 7  # 3: 1.26 (11)
    # The registers in which a thread that loops over columns holds its inputs.
    looped_words: int = 32  # /2: 1.01 (29)
    # The most elements of each input in those.
    looped_elements: int = 64  # /2: 1.01 (16)
    # All the registers of such a thread that holds half as much, of 16-bit elements.
    shallow_looped_registers: int = 80  # on batch norms of models, 128: 1.04 (179); with twice the words too: 1.04 (195)
    # The waves of such blocks.
    looped_waves: int = 1  # x2: 1.01 (5)
    # The least trips of that loop in joined rows, whose plan may not count on a batch to fill the card.
    joined_trips: int = 2  # x2: 1.02 (6)


@dataclass(frozen=True)
class ScanTree:
    """These fix the bits of a scan along a contiguous row, so they are the same on every card."""

    # The most elements in a thread.
    thread_elements: int = 32  # /2: 1.04 (22)
    # And the most words in their accumulators.
    thread_words: int = 32  # /2: 1.01 (30), x2: 1.32 (5)
    # What it takes of a row, in the widest operand.
    thread_bytes: int = 64  # /2: 1.03 (26), x2: 1.09 (18)
    # But no more runs than these.
    most_runs: int = 8  # /2: 0.97 (4), x2: 1.11 (4)
    # The most threads that share a row.
    lanes: int = 256  # /2: 1.07 (18), x2: 1.05 (16)
    # The least that the threads of a strip store side by side.
    run_bytes: int = 128  # /2: 1.03 (4)
    # A row of fewer vectors that would end inside one gets shorter runs. Its ends would take too many stores.
    ragged_vectors: int = 64  # /2: 0.99 (2), x2: 1.10 (1)
    # They have so many elements, unless more divide the row.
    ragged_run: int = 2  # /2: 0.94 (3), x2: 1.86 (5)
    # The totals of up to so many tiles are combined one after another. More are scanned.
    carried_tiles: int = 64  # /2: 1.12 (7)


@dataclass(frozen=True)
class ScanTuning:
    """These change no bit of a contiguous row."""

    # Threads in a block that takes several rows, or in which each takes whole columns.
    threads: int = 128  # /2: 1.00 (30), x2: 1.01 (30)
    # A scan of several tiles gets the largest cluster that puts no more blocks than these on each SM.
    most_blocks_per_sm: float = 2.55  # /2: 1.09 (14), x2: 1.04 (8)
    # But one of no more than so many blocks, once those fill the card.
    even_cluster: int = 8  # /2: 1.02 (1)
    # They do so at this many for each SM. With fewer, the scan takes two passes.
    least_blocks_per_sm: float = 1.2  # /2: 1.11 (5), x2: 1.13 (13)
    # Not if it has up to so many rounds, which are quicker than a second launch. Not swept.
    few_rounds: int = 2
    # A thread takes more short scans, until it has so many elements.
    repeated_elements: int = 8  # x2: 1.06 (5)
    # But no more than these.
    most_repeat: int = 4  # /2: 0.97 (2), x2: 1.10 (2)
    # And only if there would be so many threads for each SM.
    repeating_threads_per_sm: int = 4096  # /2: 0.97 (1), x2: 0.95 (1)
    # With up to so many for each SM, a block that loops along rows has L2 fetch a later tile.
    prefetching_row_threads: int = 1024  # never: 1.06 (8)
    # The same along columns.
    prefetching_column_threads: int = 512  # never: up to 1.57; always: up to 1.25
    # That tile is so many rounds ahead.
    prefetched: int = 1  # x2: 1.05 (30)
    # The words of totals that a thread loads at once.
    carried_words: int = 16  # /2: 1.02 (3), x2: 1.06 (3)
    # Up to so many words of accumulators, a thread is light: it gets fewer registers, so that more are resident.
    light_words: int = 16  # /2: 1.00 (30), x2: 1.01 (30)
    # It gets these.
    light_registers: int = 64  # /2: 1.11 (30), x2: 1.00 (30)
    # And any other these.
    heavy_registers: int = 80  # /2: 1.21 (30), x2: 1.02 (30)

    # Up to so many elements, columns have no vectors, which would leave few threads. Not swept.
    small: int = 1 << 18
    # And their lanes take so many steps each. Not swept.
    small_run: int = 4
    # The length of a run where several steps share a sector. Not swept.
    narrow_run: int = 2
    # The most neighbouring columns in a thread.
    breadth: int = 8  # /2: 1.00 (7)
    # What it takes of them in a round, in the widest operand.
    thread_bytes: int = 128  # /2: 0.98 (12)
    # But no more loads and stores than these, whose addresses take registers.
    most_accesses: int = 32  # /2: 0.97 (19), x2: 1.07 (9)
    # It takes whole columns of up to this length. Not swept.
    unshared_length: int = 32
    # And longer ones, if a step along all of them moves so much for each SM.
    step_bytes_per_sm: int = 1280  # /2: 1.01 (2), x2: 0.95 (3)
    # Its vectors are halved if there would be fewer threads for each SM.
    unshared_threads_per_sm: int = 256  # x2: 1.12 (1)
    # Threads in a block whose lanes share columns.
    shared_threads: int = 256  # /2: 1.06 (18), x2: 1.03 (17)
    # The most words of accumulators in all of them.
    table_words: int = 4096
    # What such a tile spans of the widest operand, and at least half that of the others. Less, if it saves a pass.
    tile_bytes: int = 256  # /2: 1.03 (16), x2: 0.99 (12)
    # The blocks to aim for in two passes.
    split_blocks_per_sm: int = 8  # /2: 1.14 (3), x2: 0.85 (1)


@dataclass(frozen=True)
class SelectTuning:
    """These change no result."""

    # Threads in a block that takes several rows.
    threads: int = 128  # /2: 1.01 (30), x2: 1.04 (30) (H200)
    # A row is shared by as many threads as leave up to so many on each SM.
    threads_per_sm: int = 768  # /2: 1.05 (17), x2: 1.05 (15)
    # But by no fewer than these, where they lie along it.
    least_lanes: int = 2  # /2: 1.04 (4), x2: 1.07 (7)
    # Or than hold so many keys together, since short lists cost little to merge.
    least_keys: int = 8  # /4: 1.18 (2)
    # And by enough to finish in so many rounds.
    most_rounds: int = 16  # /2: 1.02 (3) (H200)
    # The fewest rows in a block, where its threads lie across them and every SM still gets a block.
    least_across: int = 8  # /2: 1.05 (1), x2: 0.99 (3)
    # The elements that a thread loads in a round.
    loaded: int = 16  # /2: 1.05 (30), x2: 1.03 (26) (H200)
    # And the most words in their keys, unless a list needs more.
    thread_words: int = 32  # /2: 1.09 (19) (H200)
    # It loads so few in a small problem, whose time is latency.
    shallow: int = 4  # /2: 1.09 (8), x2: 1.01 (12) (H200)
    # Not in longer rows than this.
    shallow_length: int = 4096  # /2: 1.34 (2) (H200)

    # A row is sieved if it has so many elements for each output.
    sieved_ratio: int = 8  # /2: 1.40 (3), x2: 1.18 (4)
    # Where it is not contiguous, a candidate takes a sector of its own, and counts as so many.
    scattered_cost: int = 4  # /2: 1.11 (5), x2: 1.15 (4)
    # Not a shorter row than this.
    sieved_length: int = 1024  # /2: 1.14 (1)
    # Nor one of up to this length, if the problem is small.
    block_length: int = 4096  # /2: 1.12 (2), x2: 1.00 (1)
    # It is up to so many elements.
    small: int = 1 << 21  # x2: 1.00 (1)
    # The most elements in all the chosen groups of a row.
    most_candidates: int = 4096  # /2: 1.04 (5), x2: 1.04 (4)
    # But a group may always have so many, which saves launches.
    usual_group: int = 8  # /2: 1.10 (2)


@dataclass(frozen=True)
class SegmentTree:
    """These fix the bits of a segment, so they are the same on every card."""

    # A segment with short rows has as many strands as take so much of it in one step. More suit long segments, and
    # fewer short ones.
    strand_bytes: int = 64
    # But no more than these.
    most_strands: int = 16
    # What each strand has of a chunk.
    strand_elements: int = 16
    # The shortest chunk. Shorter ones leave more partials, and longer ones share a long segment among fewer threads.
    least_chunk: int = 64


@dataclass(frozen=True)
class SegmentTuning:
    """These change no bit. They are fitted to tilings that were timed one by one, and not swept as constants."""

    # Threads in a block.
    threads: int = 128
    # The most words in the loads of a thread, so that deeper loads are narrower.
    loaded_words: int = 32
    # And in its accumulators.
    accumulator_words: int = 16
    # The vectors that it loads at once. Half as many serve short segments, and twice as many few threads.
    depth: int = 16
    # Segments are short up to this mean length.
    short_length: int = 6
    # Threads are few under so many for each SM.
    few_threads_per_sm: int = 128
    # A segment of the mean length gets a lane for each so many elements.
    lane_elements: int = 12
    # It gets all lanes if that makes up to so many threads for each SM. So does a tail.
    threads_per_sm: int = 2048
    # A head with over so many elements for each lane is taken by a team with all lanes.
    most_lane_elements: int = 64
    # The partials that a thread loads at once, where segments are too short for two lanes. More cost registers.
    rare_partial_depth: int = 8
    # The threads that take one tail's columns, if they are fewer. More repeat its search.
    tail_threads: int = 8
    # Rows up to so many bytes apart get a kernel for that distance.
    short_step: int = 32


@dataclass(frozen=True)
class SortTuning:
    """These change no bit of our results. The times, in femtoseconds, say which calls `enable()` leaves to ATen."""

    # The keys that a thread sorts. Twice as many took 1.1 times as long.
    depth: int = 4
    # It takes half as many of up to so many keys for each SM.
    few_keys_per_sm: int = 1024
    # What an indexed sum takes here: for its launches, for each key, and for each byte of the source.
    launch_time: int = 30_000_000_000
    key_time: int = 100_000
    byte_time: int = 400
    # What ATen's atomics take for each element on an even index: in a scattered sum, and in the other ops.
    scattered_sum_time: int = 3400
    atomic_time: int = 8000
    # ATen has one kernel for the gradient of an embedding with up to so many indices.
    few_embedded: int = 3072


@dataclass(frozen=True)
class WindowTuning:
    """These change no bit. They are fitted to tilings that were timed one by one, and not swept as constants."""

    # Threads in a block.
    threads: int = 128
    # What a thread loads at one position, where planes are side by side. More leave no registers for a patch.
    vector_bytes: int = 8
    # Its patch doubles in height until it moves so many bytes.
    busy_bytes: int = 16
    # And while that leaves no more than this share of the loads for each output.
    shared_loads: float = 0.85
    # The most lines in a patch. Single elements get twice as many in a plane of `tall_lines` or more.
    lines: int = 4
    tall_lines: int = 32
    # The most outputs in a patch of several lines, and the most values in all of a thread's planes.
    outputs: int = 8
    values: int = 16
    # The most words in its loads.
    loaded_words: int = 104
    # The most taps that it loads at once of a window that it finds by its span.
    span_taps: int = 25
    # If its patch cannot grow, it takes up to so many planes one by one, with up to so many words of loads.
    breadth: int = 8
    broad_words: int = 32
    # But only if that leaves so many threads for each SM.
    threads_per_sm: int = 512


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


AnyTiling = TypeVar("AnyTiling", Tiling, RowTiling)


class Retile(Protocol):
    def __call__(self, problem: ReduceProblem | RowProblem, tiling: AnyTiling, /) -> AnyTiling: ...


@dataclass(frozen=True, eq=False)
class Tuning:
    """It hashes by identity, so that planning can cache by it."""

    tree: RowTree = RowTree()
    rows: RowTuning = RowTuning()
    columns: ColumnTuning = ColumnTuning()
    strips: StripTree = StripTree()
    programs: ProgramTuning = ProgramTuning()
    scan_tree: ScanTree = ScanTree()
    scans: ScanTuning = ScanTuning()
    select: SelectTuning = SelectTuning()
    segment_tree: SegmentTree = SegmentTree()
    segments: SegmentTuning = SegmentTuning()
    sorts: SortTuning = SortTuning()
    windows: WindowTuning = WindowTuning()
    copy: CopyTuning = CopyTuning()
    # The words of accumulators in one thread. More would spill registers and crowd shared memory.
    accumulator_words: int = 32  # /2: 1.03 (9)
    # From so many elements on, a tensor that a kernel would touch one sector at a time is staged through a packed tile.
    staged_elements: int = 1 << 18  # never: 3.07 (13) on row programs; on reductions, x2: 1.42 (1), /2: 1.13 (2)
    # Not the output of a reduction that reads more than this for each element, which hides the stores. Not swept.
    staged_input_bytes: int = 128
    # Batch norm's forward pass lays its threads across a sample if a plane has fewer bytes.
    short_plane_bytes: int = 768  # outside training, never: up to 2.0
    # But only from this batch on, which shares what a thread computes for its rows.
    short_plane_batch: int = 16  # across at 2 and 4: 0.97 to 1.18 (14)
    # In training, only for an odd number of 16-bit elements in a plane, and for so many in all.
    odd_plane_elements: int = 1 << 21  # never: 1.07 to 2.0 (10)
    # Not a matter of speed: below this, offsets and positions fit 32 bits even when rounded up to whole tiles.
    index32_limit: int = 1 << 30
    # For sweeps: gets each problem and the policy's tiling, and returns the tiling to use.
    retile: Retile | None = None


HOPPER = Tuning()
TUNINGS = {"sm_90a": HOPPER}  # any other architecture gets Hopper's


class Card(NamedTuple):
    """What a plan is made for."""

    caps: HWCaps
    tuning: Tuning

    @classmethod
    def of(cls, caps: HWCaps) -> Card:
        return cls(caps, TUNINGS.get(caps.architecture, HOPPER))
