"""The numbers of `TileRows`."""

from __future__ import annotations

from dataclasses import dataclass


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
    # The most, if that lets it read whole sectors of a transposed input.
    transposing_threads: int = 512  # never: 0.79 to 1.37 (8); /2: 0.79 to 1.04 (3), in one more launch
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
    # The same in a persistent block. A thread's further rows each add their own inputs, but for one.
    persistent_registers: int = 40  # on layer norm's backward pass, without those: 0.87 to 1.69 (6)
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
    summing_width: int = 4  # x2, also without weights: 1.03 (58)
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
    shallow_looped_registers: int = 80  # on models' batch norms, 128: 1.04 (179); and twice the words: 1.04 (195)
    # It holds no less if it has several full inputs, and up to so many steps for each.
    light_looped_steps: int = 8  # 0: 1.01 (76)
    # The waves of such blocks.
    looped_waves: int = 1  # x2: 1.01 (5)
    # The least trips of that loop in joined rows, whose plan may not count on a batch to fill the card.
    joined_trips: int = 2  # x2: 1.02 (6)
