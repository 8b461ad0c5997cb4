"""The numbers of `TileSegments` and `TileSort`."""

from __future__ import annotations

from dataclasses import dataclass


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
