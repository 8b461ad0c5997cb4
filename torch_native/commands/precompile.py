"""Finds the kernels that ops commonly need, by planning a spread of calls on meta tensors, and compiles them."""

from __future__ import annotations

import math
import re
import tempfile
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import torch

from torch_native.hw_caps import H100, PRESETS
from torch_native.kernels.configs import Config
from torch_native.ops.explaining import explain
from torch_native.ops.tensors import planning_for
from torch_native.runtime import store
from torch_native.runtime.library import precompile

DTYPES = (
    "bfloat16",
    "float16",
    "float32",
    "float64",
    "bool",
    "uint8",
    "int8",
    "int16",
    "int32",
    "int64",
    "complex64",
    "complex128",
)
MAX_BYTES = 16 << 30  # no larger tensor needs a kernel of its own
# Policies change at powers of two and at a few points between, and with alignment.
EXTENTS = sorted({(factor << power) + odd for power in range(31) for factor in (1, 3, 7, 11) for odd in (0, 1)})


def _calls(op: str, dtype: torch.dtype) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    def meta(*shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    def fits(*shape: int) -> bool:
        return math.prod(shape) * dtype.itemsize < MAX_BYTES

    half_aligned = product(EXTENTS[:30], [8 * extent + 4 for extent in EXTENTS])
    matrices = [meta(*shape) for shape in (*product(EXTENTS, repeat=2), *half_aligned) if fits(*shape)]
    batches = [
        meta(*shape) for shape in product((2, 32, 1024), EXTENTS[:100:3], (3, 49, 64, 768, 4096)) if fits(*shape)
    ]
    if op in ("cat", "stack"):
        for x, count, dim in product(matrices[::11] + batches, (2, 3), (0, -1)):
            yield ([x] * count, dim), {}
        for x in batches:  # a cache that grows, and the halves of attention heads
            yield ([x, x[:, :1]], 1), {}
            yield ([x.transpose(0, 1)] * 2, -1), {}
        for count, dim, length in product((8, 100, 300), (0, -1), (1, 16, 1001, 4096)):
            yield ([meta(64, length)] * count, dim), {}
            yield ([meta(64, length), meta(128, length) if dim == 0 else meta(64, 2 * length)] * (count // 2), dim), {}
    elif op in ("fill", "fill_", "zero_"):
        for x in matrices[::11]:
            for view in (x, x[:, 1:], x[:, : x.shape[1] // 2]):
                yield (view,) if op == "zero_" else (view, 1), {}
    else:
        for x, dims in (*product(matrices, (0, 1)), *product(batches, (1, (0, 2)))):
            yield (x,), {"dim": dims}


def configs_for(ops: Sequence[str], dtypes: Sequence[str], architecture: str) -> list[Config]:
    token = planning_for.set(next((caps for caps in PRESETS.values() if caps.architecture == architecture), H100))
    try:
        calls = ((op, call) for op, dtype in product(ops, dtypes) for call in _calls(op, getattr(torch, dtype)))
        plans = (explain(op, *args, **kwargs).plan for op, (args, kwargs) in calls)
        return list(dict.fromkeys(launch.config for plan in plans if plan for launch in plan.launches))
    finally:
        planning_for.reset(token)


def precompile_ops(ops: Sequence[str], dtypes: Sequence[str], architecture: str, jobs: int | None) -> None:
    if not re.fullmatch(r"sm_(90|1\d\d)a?", architecture):
        raise ValueError(f"expected an architecture from sm_90a on, not {architecture}")
    architecture = architecture.removesuffix("a") + "a"  # what a device asks for
    store.directory().mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=store.directory()).close()  # fails now if the folder is read-only
    configs = configs_for(ops, dtypes, architecture)
    compiled = precompile(configs, architecture, jobs)
    print(f"{len(configs)} kernels for {architecture} are in {store.directory()}; {compiled} were compiled now")
