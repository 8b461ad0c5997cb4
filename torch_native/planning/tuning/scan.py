"""The numbers of `TileScan`."""

from __future__ import annotations

from dataclasses import dataclass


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
