"""The three clocks and the limit. Times are in microseconds."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver

Function = Callable[[Any], Any]

ROTATED_BYTES = 200 << 20  # four times an H100's L2
LONG_SECONDS = 0.1  # once each action has taken so long, three repeats are enough
HOST_CALLS = 300
CYCLES_PER_MICROSECOND = 2000


def calls_for(size: int) -> int:
    """How many calls on distinct inputs go into one graph."""
    return min(32, max(4, -(-ROTATED_BYTES // max(1, size))))


@cache
def _evictor() -> torch.Tensor:
    return torch.randn(ROTATED_BYTES // 4, device="cuda")


def _evict_l2() -> None:
    """Lines that a peer loaded with `evict_last` outlast any amount of reading, and would speed up every contestant."""
    torch.cuda.synchronize()
    (error,) = driver.cuCtxResetPersistingL2Cache()
    if error:
        raise RuntimeError(f"L2 could not be reset: {error!r}")
    _evictor().sum()


@cache
def _capture_site() -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """A stream to capture on, and a graph that keeps one memory pool alive for all others."""
    anchor = torch.cuda.CUDAGraph()
    with torch.cuda.graph(anchor):
        torch.zeros(1, device="cuda")
    return torch.cuda.Stream(), anchor


def _medians(actions: Sequence[Callable[[], object]], repeats: int, wait: float) -> list[float]:
    """Times the actions in turn, each after L2 has been evicted, and queued behind a wait that hides the host."""
    events: list[list[Any]] = [[] for _ in actions]
    order = random.Random(0)  # a fixed order would let a cost that recurs every few launches fall on one action
    began = time.perf_counter()
    for repeat in range(repeats):
        if repeat >= 3 and time.perf_counter() - began > LONG_SECONDS * len(actions):
            break
        for turn in order.sample(range(len(actions)), len(actions)):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            _evict_l2()
            torch.cuda._sleep(int(wait * CYCLES_PER_MICROSECOND))
            start.record()
            actions[turn]()
            end.record()
            events[turn].append((start, end))
    torch.cuda.synchronize()
    return [statistics.median(1000 * start.elapsed_time(end) for start, end in own) for own in events]


def graph_clock(functions: Sequence[Function], arguments: Sequence[Any], repeats: int = 9) -> list[float]:
    """Each function's time per call, over a CUDA graph with one call for each argument."""
    stream, anchor = _capture_site()
    graphs = []
    outputs = []
    for function in functions:
        for argument in arguments:  # what a function prepares once for an argument is not to be captured
            function(argument)
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.stream(stream):
            graphs[-1].capture_begin(anchor.pool())
            try:
                outputs.append([function(argument) for argument in arguments])
            finally:
                graphs[-1].capture_end()
        graphs[-1].replay()
    return [each / len(arguments) for each in _medians([graph.replay for graph in graphs], repeats, 150)]


def single_clock(functions: Sequence[Function], argument: Any, repeats: int = 31) -> list[float]:
    """Each function's time for one eager call."""
    actions = [partial(function, argument) for function in functions]
    return _medians(actions, repeats, 250 + 2 * max(host_time(action, 2) for action in actions))


def host_time(action: Callable[[], object], calls: int = HOST_CALLS) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        action()
    return 1e6 * (time.perf_counter() - start) / calls


def host_clock(functions: Sequence[Function], argument: Any, repeats: int = 5) -> list[float]:
    """Each function's wall time per eager call."""
    rounds = [[host_time(partial(function, argument)) for function in functions] for _ in range(repeats)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


class Rates(NamedTuple):
    """The best rates that a card reaches, in bytes per microsecond. A copy counts bytes read plus bytes written."""

    read: float
    write: float
    copy: float

    def limit(self, read: int, written: int) -> float:
        """A microsecond to launch, and then every byte at the best rate."""
        both = min(read, written)
        return 1 + 2 * both / self.copy + (read - both) / self.read + (written - both) / self.write


H100_RATES = Rates(3.19e6, 3.30e6, 3.06e6)


def measure_rates(libraries: Sequence[Any]) -> Rates:
    """The best that any of these libraries does on 2 GB."""
    x = torch.randn(1 << 17, 1 << 12, device="cuda")

    def best(size: int, call: Callable[[Any, Any], Any]) -> float:
        return size / (min(graph_clock([partial(call, library) for library in libraries], [x] * 4)) - 1)

    read = best(x.nbytes, lambda library, x: library.sum(x, 1))
    copy = best(2 * x.nbytes, lambda library, x: library.cat([x]))
    return Rates(read, best(x.nbytes, lambda library, x: library.fill_(x, 1.5)), copy)
