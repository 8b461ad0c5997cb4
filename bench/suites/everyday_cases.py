"""The arguments of the everyday functions, at a model's sizes or at any others."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from bench.suites import everyday

Shape = tuple[int, ...]


class Argument(NamedTuple):
    shape: Shape
    dtype: torch.dtype = torch.bfloat16
    is_learnt: bool = True  # it gets a gradient
    is_reread: bool = True  # the backward pass has to read it, or as many bytes in its place
    below: int = 0  # the bound of an integer
    memory_format: torch.memory_format = torch.contiguous_format

    def make(self, device: str) -> Tensor:
        if self.dtype == torch.bool:
            return torch.rand(self.shape, device=device) < 0.9
        if self.below:
            return torch.randint(self.below, self.shape, device=device)
        values = torch.randn(self.shape, device=device).to(self.dtype)
        return values.contiguous(memory_format=self.memory_format).requires_grad_(self.is_learnt)


class Case(NamedTuple):
    name: str
    function: Callable[..., object]
    arguments: tuple[Argument, ...]


class Sizes(NamedTuple):
    """By default those of Llama 3 8B, GPT-2, BERT, DiT-XL, Stable Diffusion's U-Net, ResNet-50 and ConvNeXt."""

    hidden: Shape = (4, 2048, 4096)
    head: int = 128
    gated: Shape = (4, 1024, 14336)
    expanded: Shape = (16, 1024, 3072)
    narrow: Shape = (64, 512, 768)
    patches: Shape = (32, 1024, 1152)
    latents: Shape = (32, 320, 64, 64)
    features: Shape = (128, 512, 28, 28)
    stem: Shape = (128, 192, 28, 28)
    logits: Shape = (4, 512, 32000)
    scores: Shape = (16, 12, 512, 512)


RESNET_SHAPES = ((256, 256, 56, 56), (256, 512, 28, 28), (256, 1024, 14, 14), (256, 2048, 7, 7))  # after each skip


def _case(function: Callable[..., object], *arguments: Argument, suffix: str = "") -> Case:
    return Case(function.__name__ + suffix, function, arguments)


def _fixed(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Argument:
    return Argument(shape, dtype, is_learnt=False)


def _of_transformers(sizes: Sizes) -> Iterator[Case]:
    batch, length, width = sizes.hidden
    hidden = Argument(sizes.hidden)
    angles = [_fixed(1, length, sizes.head)] * 2
    half_angles = [_fixed(length, sizes.head // 2)] * 2
    yield _case(everyday.rotary_halves, hidden._replace(is_reread=False), *angles)
    yield _case(everyday.rotary_interleaved, hidden._replace(is_reread=False), *half_angles)
    yield _case(everyday.head_norm_rotary_halves, hidden, Argument((sizes.head,)), *angles)
    yield _case(everyday.head_norm_rotary_interleaved, hidden, Argument((sizes.head,)), *half_angles)
    yield _case(everyday.swiglu, Argument(sizes.gated), Argument(sizes.gated))
    yield _case(everyday.swiglu_of_chunks, Argument((*sizes.gated[:2], 2 * sizes.gated[2])))
    yield _case(everyday.bias_gelu, Argument(sizes.expanded), Argument(sizes.expanded[2:]))
    yield _case(everyday.gpt2_gelu, Argument(sizes.expanded))
    narrow = Argument(sizes.narrow)
    affine = [Argument(sizes.narrow[2:])] * 2
    yield _case(everyday.dropout_add_layer_norm, narrow, narrow, *affine)
    yield _case(everyday.add_rms_norm, hidden, hidden._replace(is_reread=False), Argument((width,)))
    patches = Argument(sizes.patches)
    per_sample = Argument(sizes.patches[::2])
    yield _case(everyday.adaptive_layer_norm, patches, per_sample, per_sample)
    yield _case(everyday.gated_residual, patches._replace(is_reread=False), patches, per_sample)
    yield _case(everyday.float8_rows, _fixed(batch * length, width))
    yield _case(everyday.float8_groups, _fixed(batch * length, width))
    rows = Argument((batch * length, width))
    yield _case(everyday.cosine_similarity, rows, rows)
    yield _case(everyday.normalize, rows)
    mask = _fixed(sizes.scores[0], 1, 1, sizes.scores[3], dtype=torch.bool)
    yield _case(everyday.masked_softmax, Argument(sizes.scores), mask)


def batch_norm_case(shape: Shape, memory_format: torch.memory_format, suffix: str) -> Case:
    x = Argument(shape, memory_format=memory_format)
    affine = [Argument(shape[1:2], torch.float32)] * 2
    running = [_fixed(shape[1], dtype=torch.float32)] * 2
    return _case(everyday.batch_norm_add_relu, x, x, *affine, *running, suffix=suffix)


def _of_images(sizes: Sizes, memory_format: torch.memory_format, suffix: str) -> Iterator[Case]:
    latents, features, stem = (
        Argument(shape, memory_format=memory_format) for shape in (sizes.latents, sizes.features, sizes.stem)
    )
    yield _case(everyday.group_norm_silu, latents, *[Argument(sizes.latents[1:2])] * 2, suffix=suffix)
    yield batch_norm_case(sizes.features, memory_format, suffix)
    yield _case(everyday.excitation_gate, features, Argument(sizes.features[:2]), suffix=suffix)
    yield _case(everyday.channel_layer_norm, stem, *[Argument(sizes.stem[1:2])] * 2, suffix=suffix)


def _of_losses(sizes: Sizes) -> Iterator[Case]:
    batch, length, vocabulary = sizes.logits
    logits = Argument(sizes.logits)
    tokens = Argument((batch, length), torch.int64, below=vocabulary)
    yield _case(everyday.next_token_log_probabilities, logits, tokens)
    yield _case(everyday.masked_mean_loss, logits, tokens, _fixed(batch, length, dtype=torch.bool))
    rows = Argument((batch * length, vocabulary))
    yield _case(everyday.softcap_cross_entropy, rows, tokens._replace(shape=(batch * length,)))
    yield _case(everyday.jensen_shannon, rows, rows._replace(is_learnt=False))


def everyday_cases(sizes: Sizes) -> Iterator[Case]:
    yield from _of_transformers(sizes)
    yield from _of_images(sizes, torch.contiguous_format, "")
    yield from _of_images(sizes, torch.channels_last, ", channels_last")
    yield from _of_losses(sizes)


def resnet_cases() -> Iterator[Case]:
    for shape in RESNET_SHAPES:
        yield batch_norm_case(shape, torch.channels_last, f", {' x '.join(map(str, shape))}")
