"""The suites: case files, and others that are generated."""

from __future__ import annotations

import json
import math
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bench.suites import aten_calls, pools, segments
from bench.suites.case import ROUNDED_SCANS, Case, Input

BUILT_INS = ("amax", "amin", "aminmax", "argmax", "argmin", "var", "var_mean", "vector_norm")
SWEEP_ELEMENTS = 1 << 25


def _from_file(suite: str) -> Iterator[Case]:
    for entry in json.loads((Path(__file__).parent / "cases" / f"{suite}.json").read_text()):
        inputs = tuple(
            Input(tuple(each["shape"]), tuple(each["stride"]), each["offset"], getattr(torch, each["dtype"]))
            for each in entry["inputs"]
            for _ in range(each.get("repeat", 1))
        )
        options = {name: entry[name] for name in ("dim", "ord", "value", "k") if entry.get(name) is not None}
        if entry["keepdim"]:
            options["keepdim"] = True
        if entry["dtype"]:
            options["dtype"] = getattr(torch, entry["dtype"])
        yield Case(suite, entry["name"], entry["op"].removeprefix("linalg_"), inputs, options, entry.get("group", ""))


def _built_ins() -> Iterator[Case]:
    for rows, columns in ((4096, 4096), (8192, 8191)):
        for op in BUILT_INS:
            for group, options in (("row", {"dim": 1}), ("column", {"dim": 0}), ("full", {})):
                yield Case(
                    "builtins", f"{op}_{group}_{rows}x{columns}", op, (Input.dense(rows, columns),), options, group
                )
    yield Case("builtins", "logsumexp_row_4096x32000", "logsumexp", (Input.dense(4096, 32000),), {"dim": 1}, "example")


def _lengths() -> Iterator[Case]:
    """64 MB of bfloat16, cut into rows of every magnitude: powers of two, and their odd neighbours."""
    for length in sorted({(1 << power) + odd for power in range(25) for odd in (0, 1)}):
        rows = SWEEP_ELEMENTS // length
        yield Case("lengths", f"row_{length}", "sum", (Input.dense(rows, length),), {"dim": 1}, "row")
        yield Case("lengths", f"column_{length}", "sum", (Input.dense(rows, length),), {"dim": 0}, "column")
        yield Case("lengths", f"cat_{length}", "cat", (Input.dense(max(1, rows // 2), length),) * 2, {"dim": 1}, "cat")


def _random_input(generator: random.Random, shape: list[int], dtype: torch.dtype) -> Input:
    """Mostly dense; sometimes permuted, or a slice of longer rows."""
    order = list(range(len(shape)))
    kind = generator.random()
    if kind < 0.2:
        generator.shuffle(order)
    strides = [0] * len(shape)
    stride = 1
    for dim in reversed(order):
        strides[dim] = stride
        stride *= shape[dim] * (2 if kind > 0.85 and dim == order[-1] and shape[dim] >= 64 else 1)
    return Input(tuple(shape), tuple(strides), 0, dtype)


def _random_shape(generator: random.Random, elements: float) -> list[int]:
    """Of rank 2 to 4. Half of the shapes have extents that are multiples of 8."""
    weights = [generator.uniform(0.2, 1) for _ in range(generator.randint(2, 4))]
    multiple = generator.choice((1, 8))
    shape: list[int] = []
    for position, weight in enumerate(weights):
        extent = (elements / math.prod(shape)) ** (weight / sum(weights[position:]))
        shape.append(max(2, round(extent)) if extent < 8 else round(extent / multiple) * multiple)
    return shape


def _random(count: int = 300, seed: int = 0) -> Iterator[Case]:
    """Sizes are log-uniform from 64 KB to 256 MB."""
    generator = random.Random(seed)
    for number in range(count):
        op = generator.choice(("sum", "sum", "mean", "mean", "cat", "cat", "stack", "fill_", *BUILT_INS))
        dtype = generator.choice((torch.bfloat16, torch.float16, torch.float32))
        parts = generator.randint(2, 4) if op in ("cat", "stack") else 1
        shape = _random_shape(generator, 2 ** generator.uniform(16, 28) / dtype.itemsize / parts)
        options: dict[str, Any] = {"value": 1.5} if op == "fill_" else {"dim": generator.randrange(len(shape))}
        if op in ("sum", "mean") and generator.random() < 0.4:
            options["dim"] = sorted(generator.sample(range(len(shape)), generator.randint(2, len(shape))))
        inputs = tuple(_random_input(generator, shape, dtype) for _ in range(parts))
        yield Case("random", f"{number}_{op}_{'x'.join(map(str, shape))}", op, inputs, options)


def _along_a_random_dim(suite: str, ops: Sequence[str], count: int = 100, seed: int = 0) -> Iterator[Case]:
    """The sizes, layouts and dtypes of the suite `random`. A top-k has a log-uniform k of up to 1,024."""
    generator = random.Random(seed)
    for number in range(count):
        op = generator.choice(ops)
        dtype = generator.choice((torch.bfloat16, torch.float16, torch.float32))
        shape = _random_shape(generator, 2 ** generator.uniform(16, 28) / dtype.itemsize)
        options = {"dim": generator.randrange(len(shape))}
        name = f"{number}_{op}_{'x'.join(map(str, shape))}_dim_{options['dim']}"
        if op == "topk":
            options["k"] = round(min(1024, shape[options["dim"]]) ** generator.random())
            name += f"_k_{options['k']}"
        yield Case(suite, name, op, (_random_input(generator, shape, dtype),), options, "random")


def _scans() -> Iterator[Case]:
    yield from _from_file("scans")
    yield from _along_a_random_dim("scans", ("cumsum", "cumsum", *ROUNDED_SCANS, "cummax", "cummin"))


def _topk() -> Iterator[Case]:
    yield from _from_file("topk")
    yield from _along_a_random_dim("topk", ("topk",))


SUITES: dict[str, Callable[[], Iterator[Case]]] = {
    **{name: partial(_from_file, name) for name in ("published", "models", "cliffs")},
    "builtins": _built_ins,
    "lengths": _lengths,
    "random": _random,
    "fused_rows": partial(aten_calls.from_file, "fused_rows"),
    "row_lengths": aten_calls.row_lengths,
    "row_layouts": aten_calls.row_layouts,
    **{
        name: partial(aten_calls.from_file, name)
        for name in ("channel_norms", "copies", "transposes", "more_reductions")
    },
    "channel_layouts": aten_calls.channel_layouts,
    "permutations": aten_calls.permutations,
    "rearrangements": aten_calls.rearrangements,
    "scans": _scans,
    "topk": _topk,
    "segments": segments.segments,
    "indexed": segments.indexed,
    "pools": pools.pools,
}
