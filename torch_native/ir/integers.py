"""The integer arithmetic of planning."""

from __future__ import annotations

SEARCH_BITS = 2  # of a position, that one round of a search usually finds


def ceil_div(value: int, divisor: int) -> int:
    return (value + (divisor - 1)) // divisor


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def even_share(count: int, most: int, multiple: int) -> int:
    """The size of the fewest equal parts that cover `count`, as a multiple of a number that divides `most`."""
    return round_up(ceil_div(count, ceil_div(count, most)), multiple)


def ceil_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length() if value > 1 else 1


def floor_power_of_two(value: int) -> int:
    return 1 << (value.bit_length() - 1) if value > 1 else 1


def log2(value: int) -> int:
    """Rounded down."""
    return value.bit_length() - 1


def search_rounds(length: int, bits: int) -> int:
    """Those of `count_leading`, in a list of this length."""
    return ceil_div(length.bit_length(), bits)
