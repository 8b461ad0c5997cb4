"""Host time: of cached calls, of a shape that is new, and of ATen's calls under `enable()`."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from tabulate import tabulate

import torch_native
from bench.clocks import host_clock
from torch_native.drivers.cache import forget_plans


def _calls() -> Iterator[tuple[str, str, tuple[Any, ...]]]:
    x = torch.randn(256, 256, device="cuda", dtype=torch.bfloat16)
    for op in ("sum", "mean", "amax", "argmax", "var"):
        yield f"{op}(x, 1)", op, (x, 1)
    yield "sum(x, 0)", "sum", (x, 0)
    for count in (1, 2, 3, 30, 1000):
        yield f"cat of {count}", "cat", ([x[0].clone() for _ in range(count)],)
    yield "fill_(x, 1.5)", "fill_", (x.clone(), 1.5)


def new_shape_time(function: Callable[..., Any], dim: int) -> float:
    """The median time of a first call, with the kernels already loaded."""
    storage = torch.randn(1 << 20, device="cuda", dtype=torch.bfloat16)
    inputs = [storage[: rows * (700 - rows)].view(rows, -1) for rows in range(100, 600)]
    for _ in range(2):
        forget_plans()
        times = []
        for x in inputs:
            start = time.perf_counter()
            function(x, dim)
            times.append(1e6 * (time.perf_counter() - start))
    return statistics.median(times)


def main() -> None:
    rows = []
    for label, op, args in _calls():
        theirs = partial(getattr(torch.Tensor if op == "fill_" else torch, op), *args)
        ours = partial(getattr(torch_native, op), *args)
        calls = 20 if "1000" in label else 300
        ours()
        stock, direct = host_clock([lambda _, call=call: call() for call in (theirs, ours)], None, 9, calls)
        with torch_native.enabled("all"):
            (overridden,) = host_clock([lambda _, call=theirs: call()], None, 9, calls)
        rows.append([label, stock, direct, direct / stock, overridden, overridden / stock])
    print(tabulate(rows, ["call", "ATen µs", "direct µs", "ratio", "enabled µs", "ratio"], floatfmt=".2f"))
    for dim, name in enumerate(("columns", "rows")):
        print(f"a new shape, over {name}: {new_shape_time(torch_native.sum, dim):.1f} µs")


if __name__ == "__main__":
    main()
