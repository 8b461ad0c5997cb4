"""Launches loaded kernels from Python. `dispatch/cpp/records.h` has the same loop."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from torch_native.ir.configs.parameters import HEADER
from torch_native.ir.plan import Config
from torch_native.ir.schema import WORD_BYTES
from torch_native.runtime.artifact import HostFunction


class LoadedKernel(NamedTuple):
    function: HostFunction
    handle: int  # the same function, for C
    operand_words: list[int]  # the words that hold a position among a call's operands, and are to hold that operand

    @classmethod
    def of(cls, config: Config, function: HostFunction) -> LoadedKernel:
        first = HEADER.size // WORD_BYTES
        return cls(function, function.__chandle__(), [first + at for at in config.schema.operand_words])


class LoadedLaunch(NamedTuple):
    kernel: LoadedKernel
    block: bytes  # the header and the parameter block


def launch_all(launches: Sequence[LoadedLaunch], operands: Sequence[int], stream: int) -> None:
    for kernel, block in launches:
        words = array("Q", block)
        for at in kernel.operand_words:
            words[at] = operands[words[at]]
        address, _ = words.buffer_info()
        kernel.function(address, stream)
