"""A training step of each of some common models: stock, under `enable()`, fused as well, and with our peers.

Each model has a process of its own, where the peers' caches start empty. Its first steps mostly compile, so they are
taken side by side with other models', as far as the card's memory allows. All later steps have the card to themselves.
"""

from __future__ import annotations

import math
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch
from tabulate import tabulate
from tqdm import tqdm

import torch_native
from bench.fusion import context_for, in_turns, training_step
from bench.harness import record
from bench.harness.processes import seconds
from bench.models.catalogue import MODELS, versions_of
from bench.report.models import over_compiled
from bench.report.summary import Result, mean_of, training_table
from bench.report.targets import FUSED_MODEL_TARGET

ATEN_REDUCTIONS = re.compile(
    r"::reduce_kernel|LpNorm|lpnorm|oftMax|softmax_warp|_norm_|Moments|GammaBeta|bn_[fb]w|batchnorm"
)
SMALL_SHARE = 4  # at a quarter of the batch, the host is the bottleneck of some models
CARD_SHARE = 0.72  # of its memory, for the first steps; the rest is for the models that wait


class Trial:
    """One model and its contestants."""

    def __init__(self, name: str, peers: tuple[str, ...], folder: str) -> None:
        for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[variable] = os.path.join(folder, variable)
        os.environ["TORCH_NATIVE_IDLE_JOBS"] = "0"
        tqdm.set_lock(threading.RLock())  # its own is a semaphore, which this process would leak when it is killed
        self.name = name
        setup = MODELS[name]
        self.model = setup.make()
        step = partial(training_step, self.model, torch.optim.AdamW(self.model.parameters(), 1e-5, fused=True))
        usual, small = (setup.loss(self.model, batch) for batch in (setup.batch, max(1, setup.batch // SMALL_SHARE)))
        self.steps = {who: partial(step, partial(usual, each)) for who, each in versions_of(self.model, peers).items()}
        self.small_step = partial(step, partial(small, self.model))
        self.first_seconds: dict[str, float] = {}

    def count_modules(self) -> int:
        return len(list(self.model.modules()))

    def take_first_steps(self) -> None:
        for who, step in list(self.steps.items()):
            try:
                with context_for(who):
                    first = seconds(step)
                self.check_gradients()
                print(f"{self.name}, {who}: the first step took {first:.0f} s", flush=True)
                if not who.startswith("ours"):  # which counts on idle cores, and is timed alone by `bench.startup`
                    self.first_seconds[who] = first
            except Exception as error:
                if who.startswith(("stock", "ours")):
                    raise
                print(f"{who} is left out of {self.name}: {str(error)[:200]}", file=sys.stderr)
                del self.steps[who]
            self.release_memory()
        with torch_native.enabled(), torch_native.precompiling(2):
            for who, step in self.steps.items():
                if who.startswith("ours"):
                    step()  # ATen may have served its copies so far
            self.small_step()
        self.release_memory()

    def check_gradients(self) -> None:
        """A contestant that has lost them would be timed on less work."""
        gradients = [weight.grad for weight in self.model.parameters() if weight.grad is not None]
        if not 0 < (norm := torch.nn.utils.get_total_norm(gradients).item()) < math.inf:
            raise RuntimeError(f"its gradients have a norm of {norm}")

    def measure(self) -> Result:
        usual = in_turns(dict(self.steps), 5)
        small = in_turns(dict.fromkeys(("stock", "ours"), self.small_step), 5)
        left = self.reductions_left()  # last: once the profiler has run, it slows every launch
        self.release_memory()
        return {
            "ms": {who: milliseconds for who, (milliseconds, _) in usual.items()},
            "small ms": {who: milliseconds for who, (milliseconds, _) in small.items()},
            "GiB": {who: peak for who, (_, peak) in usual.items()},
            "first s": self.first_seconds,
            "left": left,
        }

    def reductions_left(self) -> Counter[str]:
        """The reduction kernels of ATen and cuDNN in one step under `enable()`."""
        with torch_native.enabled(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as run:
            seconds(self.steps["ours"])
        names = (event.name for event in run.events() if "torch_native" not in event.name)
        return Counter(name[:120] for name in names if ATEN_REDUCTIONS.search(name))

    def release_memory(self) -> None:
        self.model.zero_grad()
        torch.cuda.empty_cache()


_trial = cache(Trial)


def _call(method: Callable[[Trial], Any], *setup: Any) -> Any:
    return method(_trial(*setup))


def measure_all(names: list[str], peers: tuple[str, ...]) -> Iterator[tuple[str, Result]]:
    with ExitStack() as stack:
        folders = {name: stack.enter_context(tempfile.TemporaryDirectory()) for name in names}
        processes = {
            name: stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))) for name in names
        }

        def ask(name: str, method: Callable[[Trial], Any]) -> Future[Any]:
            return processes[name].submit(_call, method, name, peers, folders[name])

        workers = {name: process.submit(os.getpid) for name, process in processes.items()}
        modules = {name: ask(name, Trial.count_modules) for name in names}
        room = CARD_SHARE * torch.cuda.get_device_properties().total_memory / 2**30
        taken: dict[Future[None], int] = {}
        for name in sorted(names, key=lambda name: -modules[name].result()):  # the slowest to compile go first
            while running := {each: gib for each, gib in taken.items() if not each.done()}:
                if MODELS[name].gib + sum(running.values()) <= room:
                    break
                wait(running, return_when=FIRST_COMPLETED)
            taken[ask(name, Trial.take_first_steps)] = MODELS[name].gib
        for each in taken:
            each.result()
        for name in names:
            yield name, ask(name, Trial.measure).result()
            os.kill(workers[name].result(), signal.SIGKILL)  # an orderly exit is slow, and holds the card meanwhile
            processes[name].shutdown()


def main() -> None:
    parser = record.parser_for("python -m bench.training", __doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--peers", nargs="*", choices=("compile", "liger"), default=[])
    options = parser.parse_args()
    record.require_gpu()
    models = {}
    for name, result in measure_all(options.models, tuple(options.peers)):
        models[name] = result
        record.save(options, "training steps", models=models)
        print(*(f"{name}: {count} of {kernel}\n" for kernel, count in result["left"].items()), sep="", end="")
    print(training_table(models))
    if speeds := over_compiled(models):
        rows = [*speeds.items(), ("geometric mean", mean_of(speeds.values()))]
        print(tabulate(rows, ["fused", "over torch.compile"], floatfmt=".2f"))
    print(FUSED_MODEL_TARGET)


if __name__ == "__main__":
    main()
