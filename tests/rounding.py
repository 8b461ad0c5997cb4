"""Tells a wrong result from one that only rounds differently, by how far torch's own moves when its roundings do."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

# Their results are elements of their inputs, or integers.
EXACT = (
    "abs", "amax", "amin", "ceil", "clamp", "clone", "floor", "gather", "hardtanh", "masked_fill", "maximum", "minimum",
    "neg", "relu", "round", "scalar_tensor", "scatter", "sgn", "sign", "trunc", "where", "_to_copy", "lift_fresh",
    "cat", "stack", "roll", "flip", "max", "min", "repeat", "constant_pad_nd", "slice_backward", "select_backward",
    "arange", "_unsafe_view",
)  # fmt: skip
# Their errors follow the size of their inputs, however much those cancel.
CANCELLING = ("sum", "mean", "softmax", "norm", "backward", "gelu", "softplus", "var", "std", "loss", "mm")
# The hardware's exponential takes a power of two, whose rounding it magnifies.
EXPONENTIAL = ("exp", "expm1", "sigmoid", "silu", "elu", "pow")
TRIALS = 24


def _largest_finite(tensors):
    reals = [x for x in tensors if isinstance(x, torch.Tensor) and not x.is_complex() and x.numel()]
    return max((x.double().nan_to_num(0, 0, 0).abs().max().item() for x in reals), default=0)


class Jitter(TorchDispatchMode):
    """Moves the result of each op that rounds by up to a few units in the last place."""

    def __init__(self, seed):
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)

    def apply(self, function):
        with self:
            return function()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if name in EXACT or func.is_view or name.endswith("_") or not _largest_finite(args):
            return results
        scale = _largest_finite(args) if any(part in name for part in CANCELLING) else 0
        if name in ("native_layer_norm", "native_group_norm", "native_batch_norm"):
            scale *= max(1, _largest_finite(results[2:]))  # the inverse deviations
        units = 4 + (min(_largest_finite(args), 100) if name in EXPONENTIAL else 0)

        def moved(x):
            if not x.is_floating_point():
                return x
            noise = (torch.rand(x.shape, generator=self.generator, dtype=torch.float64) * 2 - 1).to(x.device)
            epsilon = torch.finfo(x.dtype).eps
            error = x.double().abs().nan_to_num(0, 0, 0) * (epsilon + units * min(epsilon, 2**-23))
            if name in ("add", "sub", "rsub") and x.is_cpu and isinstance(args[1], int | float):  # which rounds that
                error += epsilon * min(abs(args[1]), 1e30)
            if "_norm" in name and x.is_cpu:  # which rounds its statistics to 16 bits
                error += epsilon * scale
            if name == "logsumexp":  # which rounds the logarithm to 16 bits, and then adds the maximum
                error += epsilon * scale
            if name == "_log_softmax" and x.is_cpu:  # which rounds its sum to 16 bits
                error += epsilon
            return (x.double() + noise * (error + scale * 2 * min(epsilon, 2**-23))).to(x.dtype)

        return tree_map_only(torch.Tensor, moved, results)


def _distance(a, b):
    a, b = a.double(), b.double()
    is_same = (a == b) | (a.isnan() & b.isnan())
    return torch.where(is_same, 0, (a - b).abs().nan_to_num(torch.inf, torch.inf))


def assert_within_rounding(actual, reference):
    """`reference` computes the list of tensors that `actual` should be. Either may hold None."""
    expected = reference()
    kinds = [[x if x is None else (x.shape, x.dtype) for x in each] for each in (actual, expected)]
    assert kinds[0] == kinds[1], f"{kinds[0]} is not {kinds[1]}"
    for position, (ours, wanted) in enumerate(zip(actual, expected, strict=True)):
        if ours is None:
            continue
        error, allowed = _distance(ours, wanted), torch.zeros_like(wanted, dtype=torch.float64)
        if wanted.is_floating_point():
            limits = torch.finfo(wanted.dtype)
            allowed += wanted.double().abs().nan_to_num(0, 0, 0) * limits.eps * 2 + limits.tiny
        for seed in range(TRIALS):
            if (error <= allowed).all():
                break
            moved = Jitter(seed).apply(reference)[position]
            allowed = torch.maximum(allowed, 4 * _distance(moved, wanted))
        wrong = error > allowed
        assert not wrong.any(), f"tensor {position} has {ours[wrong].tolist()[:4]} for {wanted[wrong].tolist()[:4]}"
