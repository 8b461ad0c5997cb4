"""Start-up: the import and `enable()`, the C++ build, and each model's first step on an empty and a full cache."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import cast

import torch
from tabulate import tabulate
from torch import nn

import torch_native
from bench.fusion import SAMPLING, training_step
from bench.harness import record
from bench.harness.processes import Trial, run_in_turn, seconds
from bench.models.catalogue import MODELS, Model
from bench.report.targets import STARTUP_TARGET
from examples.transformer import build
from torch_native.runtime import kernel_cache

Started = tuple[nn.Module, Callable[[], object]]  # a model, and its step


def _training(setup: Model) -> Started:
    model = setup.make()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    return model, partial(training_step, model, optimizer, partial(setup.loss(model, setup.batch), model))


def _decoding(setup: Model) -> Started:
    model = setup.build().eval()
    return model, partial(model.generate, torch.randint(model.config.vocab_size, (1, 512), device="cuda"), **SAMPLING)


_DEEP_QWEN3 = MODELS["Qwen3"]._replace(build=partial(build, 32, 2048, "cuda", 151936))
STARTERS = {name: partial(_training, setup) for name, setup in MODELS.items()} | {
    "Qwen3 decoding": partial(_decoding, MODELS["Qwen3"]),
    "Qwen3 decoding, 32 layers": partial(_decoding, _DEEP_QWEN3),
    "Qwen3, 32 layers": partial(_training, _DEEP_QWEN3),
}

_IMPORT = """
import time, torch
start = time.perf_counter()
import torch_native
torch_native.enable()
print(time.perf_counter() - start)
torch_native.dispatch.native.wait()
print(time.perf_counter() - start)
"""


def import_seconds(folder: str) -> list[float]:
    """Until `enable()` has returned, and until the extension is loaded. Python's own bytecode is cached, as by pip."""
    subprocess.run([sys.executable, "-m", "compileall", "-q", *torch_native.__path__], check=True)
    environment = os.environ | {"TORCH_NATIVE_CACHE_DIR": folder}
    output = subprocess.check_output([sys.executable, "-c", _IMPORT], env=environment)
    return list(map(float, output.split()))


def _first_step(name: str, is_fused: bool, is_ours: bool, fills_cache: bool) -> Callable[[], tuple[float, int]]:
    """It gives the seconds, and the kernels that it has waited for."""
    model, step = STARTERS[name]()

    def enable_and_step() -> None:
        if is_ours:
            torch_native.enable()
        if is_ours and is_fused:
            torch_native.fuse_model(model)
        step()

    def run() -> tuple[float, int]:
        figures = seconds(enable_and_step), kernel_cache.compiled_count
        if fills_cache:
            with torch_native.precompiling():
                step()
        return figures

    return run


def main() -> None:
    parser = record.parser_for("python -m bench.startup", __doc__)
    parser.add_argument("--models", nargs="*", choices=STARTERS, default=list(STARTERS))
    parser.add_argument("--fused", action="store_true", help="with fuse_model as well")
    options = parser.parse_args()
    record.require_gpu()
    headers = ["model", "stock, s", "more on an empty cache, s", "kernels waited for", "more on a full cache, s"]
    rows = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        imports = [[f"{state} cache", *import_seconds(f"{folder}/import")] for state in ("empty", "full")]
        import_headers = ["", "import and enable(), s", "until calls stay in C++, s"]
        print(tabulate(imports, import_headers, floatfmt=".2f"), flush=True)
        record.save(options, "import", headers=import_headers, rows=imports)

        runs = ((True, True), (True, False), (False, False))  # stock is last, when torch's libraries have been read
        trials = [
            Trial(_first_step, (name, options.fused, *run), f"{folder}/{name}")
            for name in options.models
            for run in runs
        ]
        figures = cast("Iterator[tuple[float, int]]", run_in_turn(trials))
        for name in options.models:
            (empty, kernels), (full, _), (stock, _) = (next(figures) for _ in runs)
            rows.append([name, stock, empty - stock, kernels, full - stock])
            print(*rows[-1], file=sys.stderr, flush=True)
            record.save(options, "first steps" + ", fused" * options.fused, headers=headers, rows=rows)
    print(tabulate(rows, headers, floatfmt=".2f"))
    print(STARTUP_TARGET)


if __name__ == "__main__":
    main()
