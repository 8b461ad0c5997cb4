"""The same log-probabilities for a sequence in any batch, and which part of the recipe does what."""

import inspect
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

import torch_native
from examples.fused import token_log_probability
from examples.transformer import ON_GPU, build

BLOCK_ROWS = 256


def linear_in_blocks(x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """cuBLAS picks its kernel by the shape, so it only ever gets one."""
    rows = x.flatten(0, -2)
    blocks = functional.pad(rows, (0, 0, 0, -len(rows) % BLOCK_ROWS)).split(BLOCK_ROWS)
    results = torch.cat([functional.linear(block, *args, **kwargs) for block in blocks])
    return results[: len(rows)].unflatten(0, x.shape[:-1])


def attention_by_sequence(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, **kwargs: Any) -> Tensor:
    count = len(query)
    masks = [None] * count if attn_mask is None else attn_mask.expand(count, -1, -1, -1).split(1)
    sequences = zip(query.split(1), key.split(1), value.split(1), masks, strict=True)
    return torch.cat([functional.scaled_dot_product_attention(*each, **kwargs) for each in sequences])


@dataclass
class FixedShapes(TorchFunctionMode):
    """Gives linear layers and attention shapes that do not depend on the batch."""

    linear: bool = True
    attention: bool = True

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.linear and func is functional.linear:
            func = linear_in_blocks
        elif self.attention and func is functional.scaled_dot_product_attention:
            func = attention_by_sequence
        return func(*args, **kwargs or {})


@torch.no_grad()
def log_probabilities(
    model: Any, tokens: Tensor, ours: bool = True, linear: bool = True, attention: bool = True
) -> Any:
    """Of each token but the first. `fuse_model` would add nothing, since blocks run as written under a mode."""
    with torch_native.enabled() if ours else nullcontext():
        with FixedShapes(linear, attention):
            logits = model(tokens[:, :-1], use_cache=False).logits
        return (token_log_probability if ours else inspect.unwrap(token_log_probability))(logits, tokens[:, 1:])


def changed_positions(model: Any, tokens: Tensor, batches: tuple[int, ...], **parts: bool) -> int:
    """Of the first sequence, between running alone and in any of these batches."""
    alone, *others = (log_probabilities(model, tokens[:batch], **parts)[0] for batch in (1, *batches))
    return int((torch.stack(others) != alone).any(0).sum())


def milliseconds(model: Any, tokens: Tensor, **parts: bool) -> float:
    times = []
    for _ in range(5 if ON_GPU else 1):
        start = time.perf_counter()
        log_probabilities(model, tokens, **parts).cpu()
        times.append(1000 * (time.perf_counter() - start))
    return min(times)


RECIPES = {
    "stock": (False, False, False),
    "torch_native": (True, False, False),
    "torch_native, linear in blocks": (True, True, False),
    "torch_native, attention by sequence": (True, False, True),
    "linear in blocks, attention by sequence": (False, True, True),
    "all three": (True, True, True),
}
HEADERS = ["", "changed, of 24 positions", "of 4", "ms at batch 1", "ms at the largest"]


def compare(device: str, width: int, batches: tuple[int, ...]) -> list[list[Any]]:
    torch.manual_seed(0)
    model = build(3, width, device).eval()
    tokens = torch.randint(model.config.vocab_size, (batches[-1], 25), device=device)
    rows = []
    for title, (ours, linear, attention) in RECIPES.items():
        parts = {"ours": ours, "linear": linear, "attention": attention}
        changed = [changed_positions(model, each, batches, **parts) for each in (tokens, tokens[:, :5])]
        with torch_native.enabled() if ours else nullcontext():  # once, as a program would, and not for each call
            times = [milliseconds(model, each, **parts) for each in (tokens[:1], tokens)]
        rows.append([title, *changed, *times])
    return rows


if __name__ == "__main__":
    print(
        tabulate(
            compare("cuda", 2048, (2, 7, 32, 200)) if ON_GPU else compare("cpu", 32, (2, 7)), HEADERS, floatfmt=".1f"
        )
    )
