"""The memory formats that torch gives batch norm's results. They depend on which of its kernels runs."""

from __future__ import annotations

import torch
from torch import Tensor

from torch_native.ops.layouts import CHANNELS_LAST_FORMATS
from torch_native.torch_private import suggest_memory_format


def has_a_format(x: Tensor) -> bool:
    return x.is_contiguous(memory_format=suggest_memory_format(x))


def output_format(x: Tensor, on_cuda: torch.memory_format) -> torch.memory_format:
    return _format_on_the_cpu(x) if x.is_cpu else on_cuda


def atens_gradient_format(x: Tensor, gradient: Tensor, training: bool) -> torch.memory_format:
    if x.is_cpu:
        return _format_on_the_cpu(x, gradient)
    if not training or not _is_channels_last(x):
        return torch.contiguous_format
    kernel = _kernel_format(x)
    if kernel is None or kernel != _kernel_format(gradient):
        return suggest_memory_format(x)
    return torch.preserve_format if kernel == torch.channels_last else kernel


def _is_channels_last(x: Tensor) -> bool:
    has_format = x.dim() in CHANNELS_LAST_FORMATS and x.is_contiguous(memory_format=CHANNELS_LAST_FORMATS[x.dim()])
    return has_format or (x.is_contiguous() and x.stride(1) == 1)


def _kernel_format(x: Tensor) -> torch.memory_format | None:
    """Which of ATen's two special CUDA kernels can read it, if any."""
    if x.is_contiguous():
        return torch.channels_last if x.stride(1) == 1 else torch.contiguous_format
    return torch.channels_last if x.is_contiguous(memory_format=torch.channels_last) else None


def _format_on_the_cpu(x: Tensor, *others: Tensor) -> torch.memory_format:
    """ATen's there, for the interpreter."""
    tensors = (x, *others)
    formats = set(map(suggest_memory_format, tensors))
    if len(formats) > 1 or not all(each.is_contiguous() or _is_channels_last(each) for each in tensors):
        return suggest_memory_format(x)
    return torch.contiguous_format if x.is_contiguous() else CHANNELS_LAST_FORMATS[x.dim()]
