"""Everyday functions of what lies between matrix products, typed as their users would."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

FP8_MAX = 448.0
FP8_GROUP = 128


def _heads(x: Tensor, width: int) -> Tensor:
    return x.view(*x.shape[:2], -1, width)


def _rotate_half(x: Tensor) -> Tensor:
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rotary_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    q = _heads(x, cos.shape[-1]).transpose(1, 2)
    return q * cos.unsqueeze(1) + _rotate_half(q) * sin.unsqueeze(1)


def _rotate_pairs(q: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    even, odd = q[..., ::2], q[..., 1::2]
    return torch.stack((even * cos - odd * sin, odd * cos + even * sin), dim=-1).flatten(-2)


def rotary_interleaved(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return _rotate_pairs(_heads(x, 2 * cos.shape[-1]).transpose(1, 2), cos, sin)


def head_norm_rotary_halves(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    q = _rms_norm(_heads(x, len(weight)), weight).transpose(1, 2)
    return q * cos.unsqueeze(1) + _rotate_half(q) * sin.unsqueeze(1)


def head_norm_rotary_interleaved(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return _rotate_pairs(_rms_norm(_heads(x, len(weight)), weight).transpose(1, 2), cos, sin)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def swiglu_of_chunks(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return functional.silu(gate) * up


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return functional.gelu(x + bias)


def gpt2_gelu(x: Tensor) -> Tensor:
    with torch.autocast("cuda", torch.bfloat16, enabled=x.is_cuda):
        return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def dropout_add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(functional.dropout(x, 0.1) + residual, x.shape[-1:], weight, bias)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    h = x + residual
    return _rms_norm(h, weight), h


def adaptive_layer_norm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale.unsqueeze(1)) + shift.unsqueeze(1)


def gated_residual(x: Tensor, branch: Tensor, gate: Tensor) -> Tensor:
    return x + gate.unsqueeze(1) * branch


def group_norm_silu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.silu(functional.group_norm(x, min(32, len(weight) // 2), weight, bias))


def batch_norm_add_relu(
    x: Tensor, skip: Tensor, weight: Tensor, bias: Tensor, running_mean: Tensor, running_var: Tensor
) -> Tensor:
    y = functional.batch_norm(x, running_mean, running_var, weight, bias, training=True)
    y += skip
    return functional.relu(y, inplace=True)


def excitation_gate(x: Tensor, logits: Tensor) -> Tensor:
    return x * torch.sigmoid(logits)[:, :, None, None]


def channel_layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    mean = x.mean(1, keepdim=True)
    variance = (x - mean).pow(2).mean(1, keepdim=True)
    return weight[:, None, None] * ((x - mean) / torch.sqrt(variance + 1e-6)) + bias[:, None, None]


def float8_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.abs().max(dim=-1, keepdim=True).values.float().clamp(min=1e-12) / FP8_MAX
    return (x.float() / scale).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn), scale


def float8_groups(x: Tensor) -> tuple[Tensor, Tensor]:
    groups = x.view(len(x), -1, FP8_GROUP)
    scale = groups.abs().float().amax(dim=2).clamp(min=1e-4) / FP8_MAX
    return (groups / scale.unsqueeze(2)).to(torch.float8_e4m3fn).view(x.shape), scale


def next_token_log_probabilities(logits: Tensor, tokens: Tensor) -> Tensor:
    return logits[:, :-1].float().log_softmax(-1).gather(-1, tokens[:, 1:].unsqueeze(-1)).squeeze(-1)


def masked_mean_loss(logits: Tensor, labels: Tensor, mask: Tensor) -> Tensor:
    losses = functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), reduction="none")
    return (losses.view_as(mask) * mask).sum() / mask.sum()


def softcap_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(30 * torch.tanh(logits.float() / 30), labels)


def jensen_shannon(student: Tensor, teacher: Tensor) -> Tensor:
    log_p = functional.log_softmax(teacher.float(), -1)
    log_q = functional.log_softmax(student.float(), -1)
    log_m = torch.log(0.5 * (log_p.exp() + log_q.exp()))
    from_p = functional.kl_div(log_m, log_p, reduction="batchmean", log_target=True)
    return 0.5 * (from_p + functional.kl_div(log_m, log_q, reduction="batchmean", log_target=True))


def cosine_similarity(a: Tensor, b: Tensor) -> Tensor:
    return functional.cosine_similarity(a, b, dim=-1)


def normalize(x: Tensor) -> Tensor:
    return functional.normalize(x, dim=-1)


def masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    return (scores * 0.125).masked_fill(~mask, -math.inf).softmax(-1)
