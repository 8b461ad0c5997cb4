"""The configuration and the parameter block of `TileSort`."""

from __future__ import annotations

from enum import Enum, auto
from functools import cache
from typing import NamedTuple

from torch_native.ir.configs.parameters import ADDRESS, axis_list, index_type
from torch_native.ir.limits import MAX_THREADS, MAX_WARPS
from torch_native.ir.schema import Divisor, Integer, Schema

BINS = MAX_THREADS  # the most values of a digit. Each has a thread.
COUNT_BYTES = 4
PAIR_BYTES = 8  # a key, and then the position that it had in its index
TABLE_BYTES = MAX_WARPS * BINS * COUNT_BYTES  # a count for each warp and digit


class Stage(Enum):
    COUNT = auto()  # how often each digit occurs in each tile
    PLACE = auto()  # the pairs in the order of that digit, given the running sum of the counts
    FIND_ENDS = auto()  # of the run of each key, once all digits are in order


class SortConfig(NamedTuple):
    """One compiled `TileSort`."""

    stage: Stage
    depth: int = 1  # keys that a thread takes
    index_bytes: int = 0  # if it makes its keys of the caller's index. Otherwise it reads pairs.
    rank: int = 1  # of that index
    index64: bool = False  # its offsets take 64 bits

    @property
    def name(self) -> str:
        return f"TileSort, {self.stage.name.lower().replace('_', ' ')}"

    @property
    def vector_bytes(self) -> int:
        return self.index_bytes or PAIR_BYTES

    @property
    def schema(self) -> Schema:
        return _ENDS if self.stage is Stage.FIND_ENDS else _schema(self)


_NUMBER = Integer(4)

_ENDS = Schema(
    pairs=ADDRESS,
    ends=ADDRESS,
    keys=_NUMBER,  # that there can be, in all batches
    batch_keys=Divisor(_NUMBER),
    length=_NUMBER,  # of each batch's index
    search_rounds=_NUMBER,
)


@cache
def _schema(config: SortConfig) -> Schema:
    return Schema(
        source=ADDRESS,
        counts=ADDRESS,  # those of one digit are side by side
        target=ADDRESS,
        axes=axis_list(config.rank, index_type(config.index64), stride=index_type(config.index64), keys=_NUMBER),
        size=_NUMBER,  # the keys to sort
        segments=_NUMBER,  # which bounds an index
        skipped=_NUMBER,  # this index gets the key after all others
        shift=_NUMBER,  # the digit's place in a key
        bins=_NUMBER,
        tiles=_NUMBER,
    )
