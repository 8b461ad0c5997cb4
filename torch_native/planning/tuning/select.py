"""The numbers of `TileSelect`."""

from __future__ import annotations

from dataclasses import dataclass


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
