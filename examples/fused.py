"""Five everyday row kernels, each written as plain torch."""

import torch
from torch import Tensor

from torch_native import fuse

FP8_MAX = 448.0


@fuse
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6) -> tuple[Tensor, Tensor]:
    """The normed sum, and the sum as the next residual."""
    h = x + residual
    return h * torch.rsqrt(h.float().square().mean(-1, keepdim=True) + eps).to(h.dtype) * weight, h


@fuse
def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each row in float8, and the scale that restores it."""
    x = x.detach().float()
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / FP8_MAX
    return (x * scale.reciprocal()).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn), scale


@fuse
def token_log_probability(logits: Tensor, tokens: Tensor) -> Tensor:
    return logits.gather(-1, tokens.unsqueeze(-1)).squeeze(-1).float() - logits.float().logsumexp(-1)


@fuse
def kl_divergence(student: Tensor, teacher: Tensor) -> Tensor:
    """Of each row of the student's logits from the teacher's."""
    log_p = teacher.float().log_softmax(-1)
    log_q = student.float().log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1)


@fuse
def softcapped_loss(logits: Tensor, labels: Tensor, cap: float = 30.0, z_weight: float = 1e-4) -> Tensor:
    """The mean cross-entropy of softly capped logits, with a penalty that keeps their log-sum-exp near 0."""
    capped = cap * torch.tanh(logits.float() / cap)
    log_z = capped.logsumexp(-1)
    return (log_z - capped.gather(-1, labels.unsqueeze(-1)).squeeze(-1) + z_weight * log_z.square()).mean()
