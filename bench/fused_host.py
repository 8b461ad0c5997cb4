"""Host time of fused functions and of a direct call with its backward pass, against eager torch."""

from __future__ import annotations

import math
import multiprocessing
import random
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from unittest import mock

import torch
from tabulate import tabulate
from torch import Tensor
from torch.nn import functional
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import torch_native
from bench.harness import clocks, record
from bench.report.targets import FUSED_HOST_TARGET
from torch_native.fusion import captures

ROUNDS = 15
TIMED_CALLS = 200
WARM_UPS = (200, 2000, 5000)  # calls at other sizes, before each set of timed ones

Row = tuple[str, float, float, int | None]  # what is timed, eager's time, ours, and the traces so far


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _both_ways(function: Callable[[Tensor], Tensor], weights: Sequence[Tensor], x: Tensor) -> object:
    return torch.autograd.grad(function(x), [x, *weights], x.detach())


def _repeated_calls() -> Iterator[Row]:
    norm = LlamaRMSNorm(2048).to("cuda", torch.bfloat16)
    norms = norm.forward, partial(torch_native.fuse(LlamaRMSNorm.forward), norm)
    for title, x in (("one row", _random(1, 1, 2048)), ("2 x 8 rows", _random(2, 8, 2048))):
        with torch.no_grad():
            eager, ours = clocks.host_clock(norms, x, ROUNDS)
        yield f"transformers' RMS norm, {title}", eager, ours, None

    x = _random(2, 8, 2048).requires_grad_()
    eager, ours = clocks.host_clock([partial(_both_ways, each, [norm.weight]) for each in norms], x, ROUNDS)
    yield "the same with its backward pass", eager, ours, None

    affine = {name: _random(2048).requires_grad_() for name in ("weight", "bias")}
    layer_norms = [partial(each.layer_norm, normalized_shape=[2048], **affine) for each in (functional, torch_native)]
    eager, ours = clocks.host_clock([partial(_both_ways, each, [*affine.values()]) for each in layer_norms], x, ROUNDS)
    yield "a direct layer_norm with its backward pass", eager, ours, None


def masked_softmax(scores: Tensor, is_padding: Tensor, scale: float) -> Tensor:
    return (scores * scale).masked_fill(is_padding, -1e4).softmax(-1)


def _mean_time(function: Callable[..., object], calls: Sequence[Sequence[object]]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for arguments in calls:
        function(*arguments)
    return 1e6 * (time.perf_counter() - start) / len(calls)


def _changing_calls() -> Iterator[Row]:
    """No pair of a batch size and a length comes twice."""
    sizes = [(batch, length) for batch in range(1, 17) for length in range(16, 384)]
    random.Random(0).shuffle(sizes)
    storage = _random(16 * 4 * 384 * 384)

    def arguments(batch: int, length: int, scale: float = 0.125) -> Sequence[object]:
        shape = batch, 4, length, length
        return storage[: math.prod(shape)].view(shape), torch.rand(batch, 1, 1, length, device="cuda") > 0.8, scale

    functions = masked_softmax, torch_native.fuse(masked_softmax)
    with mock.patch.object(captures, "capture", side_effect=captures.capture) as traces:
        done = 0
        for warm_up in WARM_UPS:
            calls = [arguments(*size) for size in sizes[done : warm_up + TIMED_CALLS]]
            for function in functions:
                _mean_time(function, calls[:-TIMED_CALLS])
            eager, ours = (_mean_time(function, calls[-TIMED_CALLS:]) for function in functions)
            yield f"a masked softmax at new sizes, after {warm_up:,} others", eager, ours, traces.call_count
            done = warm_up + TIMED_CALLS

        calls = [arguments(8, 64, 1 / (step + 3)) for step in range(10 + TIMED_CALLS)]
        _mean_time(functions[1], calls[:-TIMED_CALLS])
        eager, ours = (_mean_time(function, calls[-TIMED_CALLS:]) for function in functions)
        yield "the same with a new scale in each call", eager, ours, traces.call_count


def _fill_disk_cache() -> None:
    record.require_steady_state()
    list(_changing_calls())


def main() -> None:
    options = record.parser_for("python -m bench.fused_host", __doc__).parse_args()
    record.require_steady_state()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:  # this one is to have seen no size
        process.submit(_fill_disk_cache).result()
    figures = [*_repeated_calls(), *_changing_calls()]
    rows = [[title, eager, ours, ours / eager, traces] for title, eager, ours, traces in figures]
    headers = ["call", "eager µs", "our µs", "ratio", "traces"]
    print(tabulate(rows, headers, floatfmt=".2f"))
    print(FUSED_HOST_TARGET)
    record.save(options, "fused host time", headers=headers, rows=rows)


if __name__ == "__main__":
    main()
