"""Host time: of repeated calls, direct and under `enable()`, and of shapes that are new."""

from __future__ import annotations

import math
import random
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor
from torch.nn import functional

import torch_native
from bench.harness import record
from bench.harness.clocks import HOST_CALLS, host_time
from bench.report.targets import NEW_SHAPE_TARGET
from torch_native.dispatch.declaration import OPS

ROUNDS = 15
WARM_UP_SHAPES = 200
TURN_SHAPES = 30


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


def _new_shapes() -> Iterator[tuple[str, Callable[[int], Callable[[], object]]]]:
    """For each kind of call, torch's own at a size."""
    storage = torch.randn(1 << 23, device="cuda", dtype=torch.bfloat16)
    labels = torch.zeros(1024, device="cuda", dtype=torch.int64)
    weight = storage[:768].detach().requires_grad_()

    def view(*shape: int) -> Tensor:
        return storage[: math.prod(shape)].view(shape).detach()

    def forward(function: Callable[[Tensor], Tensor], x: Tensor) -> Callable[[], object]:
        return partial(function, x)

    def both_ways(function: Callable[[Tensor], Tensor], x: Tensor) -> Callable[[], object]:
        gradient = torch.ones_like(function(x))
        x.requires_grad_()
        return lambda: torch.autograd.grad(function(x), [x, weight], gradient, allow_unused=True)

    yield "sum of rows", lambda n: partial(torch.sum, view(n, 700 - n), 1)
    yield "sum of columns", lambda n: partial(torch.sum, view(n, 700 - n), 0)
    yield "cat to a KV cache", lambda n: partial(torch.cat, [view(8, n, 128), view(8, 1, 128)], 1)
    yield "transpose, small", lambda n: view(n, 700 - n).T.contiguous
    yield "transpose, in tiles", lambda n: view(8 * n, 1024).T.contiguous
    yield "transpose of heads", lambda n: view(8, n, 12, 64).transpose(1, 2).contiguous
    functions: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[int], Tensor]]] = {
        "softmax": (partial(torch.softmax, dim=-1), lambda n: view(8, n, n)),
        "layer norm": (lambda x: functional.layer_norm(x, [768], weight, weight), lambda n: view(n, 768)),
        "RMS norm": (lambda x: functional.rms_norm(x, [768], weight), lambda n: view(n, 768)),
        "group norm": (lambda x: functional.group_norm(x, 32, weight, weight), lambda n: view(2, 768, n)),
        "batch norm": (lambda x: functional.batch_norm(x, None, None, weight, weight, True), lambda n: view(n, 768)),
        "loss": (lambda x: functional.cross_entropy(x, labels[: len(x)]), lambda n: view(n, 1000)),
    }
    for name, (function, input_of) in functions.items():
        for title, call in ((name, forward), (f"{name} and its backward pass", both_ways)):
            yield title, partial(_applied, call, function, input_of)


def _applied(
    call: Callable[..., Callable[[], object]], function: object, input_of: Callable[[int], Tensor], size: int
) -> Callable[[], object]:
    return call(function, input_of(size))


def new_shape_times(call_for: Callable[[int], Callable[[], object]]) -> list[float]:
    """The median times of ATen and of the override, at sizes for which there is no record.

    Calls at other sizes come first, so that there are rules and kernels.
    """
    sizes = random.Random(0).sample(range(100, 600), 500)
    with torch_native.enabled():
        for size in sizes[:WARM_UP_SHAPES]:
            call_for(size)()
    calls = list(map(call_for, sizes[WARM_UP_SHAPES:]))
    times: list[list[float]] = [[], []]
    for turn, first in enumerate(range(0, len(calls), TURN_SHAPES)):
        for is_ours in (0, 1) if turn % 2 else (1, 0):
            torch.cuda.synchronize()
            with torch_native.enabled() if is_ours else nullcontext():
                for call in calls[first : first + TURN_SHAPES]:
                    start = time.perf_counter()
                    call()
                    times[is_ours].append(1e6 * (time.perf_counter() - start))
    return list(map(statistics.median, times))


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
    record.require_steady_state()
    rows: list[list[Any]] = []
    for label, op, args in _calls():
        stock, direct, overridden = cached_call_times(op, args, 20 if "1000" in label else HOST_CALLS)
        rows.append([label, stock, direct, direct / stock, overridden, overridden / stock])
    headers = ["call", "ATen µs", "direct µs", "ratio", "enabled µs", "ratio"]
    print(tabulate(rows, headers, floatfmt=".2f"))
    record.save(options, "host time", headers=headers, rows=rows)

    rows = []
    for title, call_for in _new_shapes():
        stock, overridden = new_shape_times(call_for)
        rows.append([title, stock, overridden, overridden / stock])
    headers = ["a new shape of", "ATen µs", "enabled µs", "ratio"]
    print(tabulate(rows, headers, floatfmt=".2f"))
    print(NEW_SHAPE_TARGET)
    record.save(options, "new shapes", headers=headers, rows=rows)


if __name__ == "__main__":
    main()
