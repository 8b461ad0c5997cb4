"""A training step of each of some common models, stock and under `enable()`, and what is left to ATen in it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import timm
import torch
import transformers
from tabulate import tabulate
from torch import Tensor, nn

import torch_native
from bench import record
from bench.fusion import in_turns, training_step
from examples.transformer import build

ATEN_REDUCTIONS = re.compile(
    r"::reduce_kernel|LpNorm|lpnorm|oftMax|softmax_warp|_norm_|Moments|GammaBeta|bn_[fb]w|batchnorm"
)
SMALL_SHARE = 4  # at a quarter of the batch, the host is the bottleneck of some models

Loss = Callable[[], Tensor]


class Model(NamedTuple):
    build: Callable[[], Any]
    batch: int
    tokens: int = 0  # or it takes images
    memory_format: torch.memory_format = torch.contiguous_format

    def loss(self, model: Any, batch: int) -> Loss:
        """On one random batch."""
        if self.tokens:
            tokens = torch.randint(model.config.vocab_size, (batch, self.tokens), device="cuda")
            return lambda: model(tokens, labels=tokens).loss
        images = torch.randn(batch, 3, 224, 224, device="cuda").contiguous(memory_format=self.memory_format)
        labels = torch.randint(1000, (batch,), device="cuda")
        return lambda: nn.functional.cross_entropy(model(images), labels)


def _of_timm(name: str) -> Callable[[], Any]:
    return partial(timm.create_model, name)


MODELS = {
    "Qwen3": Model(lambda: build(8, 2048, "cuda", vocabulary=151936), 2, 4096),
    "GPT-2": Model(lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config()), 16, 1024),
    "BERT": Model(lambda: transformers.BertForMaskedLM(transformers.BertConfig()), 32, 512),
    "ViT-B": Model(_of_timm("vit_base_patch16_224"), 128),
    "Swin-S": Model(_of_timm("swin_small_patch4_window7_224"), 256),
    "ResNet-50": Model(_of_timm("resnet50"), 256, memory_format=torch.channels_last),
    "ResNet-50, group norm": Model(_of_timm("resnet50_gn"), 128, memory_format=torch.channels_last),
    "EfficientNet-B2": Model(_of_timm("tf_efficientnet_b2"), 256),
}


def steps_of(name: str) -> list[Callable[[], None]]:
    """At the model's batch, and at a small one."""
    setup = MODELS[name]
    with torch.device("cuda"):
        model = setup.build().to(memory_format=setup.memory_format).train()
    if setup.tokens:
        model.config.use_cache = False
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    batches = setup.batch, max(1, setup.batch // SMALL_SHARE)
    return [partial(training_step, model, optimizer, setup.loss(model, batch)) for batch in batches]


def reductions_left(work: Callable[[], None]) -> Counter[str]:
    """The reduction kernels of ATen and cuDNN in one step under `enable()`."""
    with torch_native.enabled(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        work()
        torch.cuda.synchronize()
    names = (event.name for event in profiler.events() if "torch_native" not in event.name)
    return Counter(name[:120] for name in names if ATEN_REDUCTIONS.search(name))


def main() -> None:
    parser = record.parser_for("python -m bench.training", __doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    options = parser.parse_args()
    record.require_gpu()
    rows, steps = [], {name: steps_of(name) for name in options.models}
    with torch_native.enabled(), torch_native.precompiling():
        for work in chain.from_iterable(steps.values()):
            work()
    for name, works in steps.items():  # all timing comes first: once the profiler has run, it slows every launch
        usual, small = (in_turns({"stock": work, "ours": work}, 5) for work in works)
        speeds = (each["stock"][0] / each["ours"][0] for each in (usual, small))
        rows.append([name, usual["stock"][0], usual["ours"][0], *speeds, usual["stock"][1], usual["ours"][1]])
    for row, works in zip(rows, steps.values(), strict=True):
        left = reductions_left(works[0])
        row.append(left.total())
        print(*(f"{row[0]}: {count} of {kernel}\n" for kernel, count in left.items()), sep="", end="")
    headers = ["model", "stock ms", "enabled ms", "speed-up", "at a small batch", "stock GiB", "enabled GiB"]
    headers.append("ATen reductions left")
    print(tabulate(rows, headers, floatfmt=".3f"))
    record.save(options, "training steps", headers=headers, rows=rows)


if __name__ == "__main__":
    main()
