"""`fuse_model` on Qwen3, beside its peers."""

from __future__ import annotations

import copy
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor
from torch.nn import functional

import torch_native
from bench.harness import record
from examples.transformer import build, decode

Row = list[Any]

SAMPLING = {"do_sample": True, "min_new_tokens": 24, "max_new_tokens": 24, "pad_token_id": 0}


def _with_norms(model: Any, forward: Callable[..., Tensor]) -> Any:
    for module in model.modules():
        if type(module).__name__ == "Qwen3RMSNorm":
            module.forward = partial(forward, weight=module.weight, eps=module.variance_epsilon)
    return model


def liger_loss(logits: Tensor, labels: Tensor, vocab_size: int, **unused: Any) -> Any:
    from liger_kernel.transformers.functional import liger_cross_entropy

    targets = functional.pad(labels[..., 1:], (0, 1), value=-100)
    return liger_cross_entropy(logits.view(-1, vocab_size), targets.view(-1))


def contestants(stock: Any, peers: list[str]) -> dict[str, Any]:
    """Copies of the model. The one named "ours" runs under `enable()`."""
    models = {name: copy.deepcopy(stock) for name in ("ours", "F.rms_norm", *peers)}
    torch_native.fuse_model(models["ours"])
    _with_norms(models["F.rms_norm"], lambda x, weight, eps: functional.rms_norm(x, weight.shape, weight, eps))
    if "liger" in peers:
        from liger_kernel.transformers.functional import liger_rms_norm

        _with_norms(models["liger"], lambda x, weight, eps: liger_rms_norm(x, weight, eps)).loss_function = liger_loss
    if "compile" in peers:
        for layer in models["compile"].model.layers:
            layer.compile(dynamic=False)
        models["compile"].loss_function = torch.compile(stock.loss_function, dynamic=False)
    return {"stock": stock, **models}


def context_for(contestant: str) -> AbstractContextManager[None]:
    return torch_native.enabled() if contestant.startswith("ours") else nullcontext()


def in_turns(works: dict[str, Callable[[], object]], repeats: int) -> dict[str, tuple[float, float]]:
    """Each one's median milliseconds, and the GiB at its peak beyond what it holds between two runs."""
    runs: dict[str, list[tuple[float, float]]] = {name: [] for name in works}
    for _ in range(2 + repeats):
        for name, work in works.items():
            with context_for(name):
                torch.cuda.synchronize()
                torch.cuda.reset_peak_memory_stats()
                before = torch.cuda.memory_allocated()
                start = time.perf_counter()
                work()
                torch.cuda.synchronize()
                runs[name].append(
                    (1000 * (time.perf_counter() - start), (torch.cuda.max_memory_allocated() - before) / 2**30)
                )
    return {name: (statistics.median(time for time, _ in own[2:]), own[-1][1]) for name, own in runs.items()}


def _next_token_loss(model: Any, tokens: Tensor) -> Any:
    return model(tokens, labels=tokens, use_cache=False).loss


def training_step(model: Any, optimizer: torch.optim.Optimizer, loss: Callable[[], Tensor]) -> None:
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16, enabled=next(model.parameters()).dtype != torch.bfloat16):
        value = loss()
    value.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


def model_rows(peers: list[str]) -> Iterator[Row]:
    models = contestants(build(8, 2048, "cuda", vocabulary=151936), peers)
    tokens = torch.randint(models["stock"].config.vocab_size, (2, 4096), device="cuda")
    optimizers = {name: torch.optim.AdamW(model.parameters(), 1e-5, fused=True) for name, model in models.items()}
    losses = {name: partial(_next_token_loss, model, tokens) for name, model in models.items()}
    training = in_turns(
        {name: partial(training_step, models[name], optimizers[name], losses[name]) for name in models}, 7
    )
    models.pop("compile", None)  # it would compile again for each length of the cache
    prompt = tokens[:1, :512]
    graphs = {name: torch.cuda.CUDAGraph() for name in models}
    eager = in_turns({name: partial(model.eval().generate, prompt, **SAMPLING) for name, model in models.items()}, 15)
    for name, model in models.items():
        with context_for(name):
            decode(model, prompt, 24)
            with torch.cuda.graph(graphs[name]):
                decode(model, prompt, 24)
    graphed = in_turns({name: graph.replay for name, graph in graphs.items()}, 5)
    for name in training:
        speeds = (own["stock"][0] / own[name][0] if name in own else None for own in (training, eager, graphed))
        yield [name, *training[name], *speeds]


def main() -> None:
    parser = record.parser_for("python -m bench.fusion", __doc__)
    parser.add_argument("--peers", nargs="*", choices=("compile", "liger"), default=[], help="on the whole model")
    options = parser.parse_args()
    record.require_steady_state()
    headers = ["", "step ms", "its peak GiB", "training", "eager decoding", "graphed decoding"]
    rows = list(model_rows(options.peers))
    print(tabulate(rows, headers, floatfmt=".3f"))
    record.save(options, "fused model", headers=headers, rows=rows)


if __name__ == "__main__":
    main()
