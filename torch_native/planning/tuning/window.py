"""The numbers of `TileWindow`."""

from __future__ import annotations

from dataclasses import dataclass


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
