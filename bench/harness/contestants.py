"""Each contestant's function for a case."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
from tqdm import tqdm

import torch_native
from bench.harness import row_peers
from bench.harness.clocks import Function
from bench.harness.processes import seconds
from bench.suites.aten_calls import AtenCall
from bench.suites.case import Case
from examples.logsumexp import LogSumExp, logsumexp
from torch_native.ir.plan import Plan

MAX_COMPILED_INPUTS = 100  # torch.compile takes minutes over a longer list
HOST_SECONDS = 1e-3  # more than any call of ATen's takes the host
LOADING_SECONDS = 0.3  # and than the loading of its kernels
COMPILING_PEERS = ("compile", "quack", "liger")


def _bind(function: Callable[..., Any], case: Case) -> Function:
    options = case.options
    if "value" in options:
        return lambda x: function(x, options["value"])
    return lambda x: function(x, **options)


def ours(case: Case) -> Function:
    if isinstance(case, AtenCall):
        return torch_native.enabled()(aten(case))
    return _bind(logsumexp if case.op == "logsumexp" else getattr(torch_native, case.op), case)


def aten(case: Case) -> Function:
    return _bind(case.reference, case)


def deterministic(case: Case) -> Function | None:
    """ATen in torch's deterministic mode, without the filling of new tensors that comes with that.

    On a skewed index it can take seconds. So it is left out where it is ten times as slow as the default mode.
    """
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    function = aten(case)

    def call(argument: object) -> object:
        torch.use_deterministic_algorithms(True)
        try:
            return function(argument)
        finally:
            torch.use_deterministic_algorithms(False)

    argument = case.make()
    bound = 10 * seconds(partial(function, argument)) + HOST_SECONDS
    if seconds(partial(call, argument)) > bound + LOADING_SECONDS:
        return None
    return call if seconds(partial(call, argument)) <= bound else None


def compiled(case: Case) -> Function | None:
    """Static shapes and the default mode: a kernel for this case alone."""
    torch.compiler.reset()
    if len(case.inputs) > MAX_COMPILED_INPUTS:
        return None
    compile = partial(torch.compile, dynamic=False, options={"autotune_local_cache": False})
    if isinstance(case, AtenCall):
        return case.calling(compile(lambda *args, function=case.function, **kwargs: function(*args, **kwargs)))
    return compile(aten(case))


def cudnn(case: Case) -> Function | None:
    """Its batch norm in training, which torch does not offer for bfloat16."""

    def backward(gradient: Any, x: Any, *rest: Any) -> Any:
        *vectors, _, eps, _ = rest
        return torch.ops.aten.cudnn_batch_norm_backward(x, gradient, *vectors, eps, x.new_empty(0, dtype=torch.uint8))

    functions = {
        "native_batch_norm": lambda *args: torch.ops.aten.cudnn_batch_norm(*args)[:3],
        "native_batch_norm_backward": backward,
    }
    if not isinstance(case, AtenCall) or case.op not in functions:
        return None
    is_training = case.args[-3]
    return case.calling(functions[case.op]) if is_training and case.inputs[0].dtype != torch.bfloat16 else None


CONTESTANTS: dict[str, Callable[[Case], Function | None]] = {
    "ours": ours,
    "aten": aten,
    "compile": compiled,
    "deterministic": deterministic,
    "cudnn": cudnn,
    "quack": row_peers.quack,
    "liger": row_peers.liger,
}


def plan_of(case: Case, argument: Any = None) -> Plan:
    """Our plan for the case, on this argument or on meta tensors."""
    argument = case.make("meta") if argument is None else argument
    if isinstance(case, AtenCall):
        plans = [
            torch_native.explain(
                "to" if case.op == "_to_copy" else case.op.partition(".")[0],
                *case.arguments(argument),
                **case.keywords(argument),
            ).plan
        ]
        if case.op == "cross_entropy":
            x, target = argument
            saved = target.to(torch.promote_types(x.dtype, torch.float32))
            backward = x.new_empty(()), x, target, None, 1, -100, 0.0, saved, saved, saved.new_empty(())
            plans.append(torch_native.explain("cross_entropy_backward", *backward).plan)
        return Plan(tuple(launch for plan in plans if plan for launch in plan.launches))
    op, *extra = ("reduce", LogSumExp()) if case.op == "logsumexp" else (case.op,)
    return torch_native.explain(op, argument, *extra, **case.options).plan or Plan(())


def _warm(peer: str, case: Case) -> None:
    if function := CONTESTANTS[peer](case):
        function(case.make())
    torch.cuda.empty_cache()


def warm_up(peer: str, cases: Sequence[Case], jobs: int) -> None:
    """Fills a peer's own disk cache in parallel, so that the timed run does not compile one case after another.

    What its autotuner picks on so crowded a card is not kept: it picks again in the timed run.
    """
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        for future in tqdm([pool.submit(_warm, peer, case) for case in cases], f"compiling {peer}", disable=None):
            future.exception()  # a peer that fails here fails again in the timed run, which reports it
