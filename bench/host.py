"""Host time: of cached calls, of a shape that is new, and of ATen's calls under `enable()`."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from tabulate import tabulate

import torch_native
from bench.harness import record
from bench.harness.clocks import HOST_CALLS, host_time
from torch_native.dispatch.cards import forget_plans
from torch_native.dispatch.declaration import OPS

ROUNDS = 15


def _calls() -> Iterator[tuple[str, str, tuple[Any, ...]]]:
    x = torch.randn(256, 256, device="cuda", dtype=torch.bfloat16)
    for op in ("sum", "mean", "amax", "argmax", "var"):
        yield f"{op}(x, 1)", op, (x, 1)
    yield "sum(x, 0)", "sum", (x, 0)
    yield "sum(x)", "sum", (x,)
    for count in (1, 2, 3, 30, 1000):
        yield f"cat of {count}", "cat", ([x[0].clone() for _ in range(count)],)
    yield "fill_(x, 1.5)", "fill_", (x.clone(), 1.5)
    yield "contiguous(x.T)", "contiguous", (x.T,)
    yield "to(x, float32)", "to", (x, torch.float32)
    yield "clone(x), which enable() leaves to ATen", "clone", (x,)


def first_call_time(calls: Sequence[Callable[[], object]]) -> float:
    """The median time of calls that have no plan, with their kernels already loaded."""
    for _ in range(2):
        forget_plans()
        times = []
        for call in calls:
            start = time.perf_counter()
            call()
            times.append(1e6 * (time.perf_counter() - start))
    return statistics.median(times)


def new_shape_time(function: Callable[..., Any], dim: int) -> float:
    storage = torch.randn(1 << 20, device="cuda", dtype=torch.bfloat16)
    inputs = [storage[: rows * (700 - rows)].view(rows, -1) for rows in range(100, 600)]
    return first_call_time([partial(function, x, dim) for x in inputs])


def new_length_time(function: Callable[..., Any]) -> float:
    """The median time of a cat that appends a token to a KV cache of a length not seen before."""
    storage = torch.randn(1 << 20, device="cuda", dtype=torch.bfloat16)
    token = storage[:1024].view(8, 1, 128)
    caches = [storage[: 1024 * n].view(8, n, 128) for n in range(100, 600)]
    return first_call_time([partial(function, [cache, token], 1) for cache in caches])


def cached_call_times(op: str, args: tuple[Any, ...], calls: int) -> list[float]:
    """Medians for ATen, for a direct call and for ATen's call under `enable()`, taken in turn."""
    theirs = OPS[op].reference
    ours = getattr(torch_native, op)
    rounds = []
    for _ in range(ROUNDS):
        times = [host_time(partial(function, *args), calls) for function in (theirs, ours)]
        with torch_native.enabled("all"):
            rounds.append([*times, host_time(partial(theirs, *args), calls)])
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def main() -> None:
    options = record.parser_for("python -m bench.host", __doc__).parse_args()
    record.require_gpu()
    rows: list[list[Any]] = []
    for label, op, args in _calls():
        stock, direct, overridden = cached_call_times(op, args, 20 if "1000" in label else HOST_CALLS)
        rows.append([label, stock, direct, direct / stock, overridden, overridden / stock])
    for dim, name in enumerate(("columns", "rows")):
        stock, direct = (new_shape_time(function, dim) for function in (torch.sum, torch_native.sum))
        rows.append([f"sum over the {name} of a new shape", stock, direct, direct / stock, None, None])
    stock, direct = (new_length_time(function) for function in (torch.cat, torch_native.cat))
    with torch_native.enabled():
        overridden = new_length_time(torch.cat)
    rows.append(["cat of a new length", stock, direct, direct / stock, overridden, overridden / stock])
    headers = ["call", "ATen µs", "direct µs", "ratio", "enabled µs", "ratio"]
    print(tabulate(rows, headers, floatfmt=".2f"))
    record.save(options, "host time", headers=headers, rows=rows)


if __name__ == "__main__":
    main()
