"""Trials that each need a process of their own, and the machine to themselves while they are timed."""

from __future__ import annotations

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from typing import NamedTuple

import torch

AT_ONCE = 18  # processes that set up side by side, and then wait for their turn


class Trial(NamedTuple):
    set_up: Callable[..., Callable[[], object]]  # returns what is to be timed, which returns its figures
    arguments: tuple[object, ...]
    cache: str  # the folder for our disk cache


def run_in_turn(trials: Sequence[Trial]) -> Iterator[object]:
    context = multiprocessing.get_context("spawn")
    for first in range(0, len(trials), AT_ONCE):
        with ExitStack() as stack:
            turns = [(stack.enter_context(ProcessPoolExecutor(1, context)), each) for each in trials[first:][:AT_ONCE]]
            for ready in [process.submit(_set_up, trial) for process, trial in turns]:
                ready.result()
            for process, trial in turns:
                yield process.submit(_run, trial).result()
                process.shutdown()  # the end of a CUDA context can hold up the next trial


@cache
def _prepared(trial: Trial) -> Callable[[], object]:
    os.environ["TORCH_NATIVE_CACHE_DIR"] = trial.cache
    return trial.set_up(*trial.arguments)


def _set_up(trial: Trial) -> None:
    _prepared(trial)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def _run(trial: Trial) -> object:
    figures = _prepared(trial)()
    torch.cuda.empty_cache()
    return figures


def seconds(work: Callable[[], object]) -> float:
    """By the wall clock, until the device is done too."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start
