"""A linear layer whose widths are padded with zeros.

cuBLAS has its fast kernels only for 16-bit matrices whose rows are whole vectors. A vocabulary such as GPT-2's 50,257
gets one that takes several times as long, which is far more than the copies to and from padded rows cost.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from torch_native.planning.host_tuning import HOST

_VECTOR = 8  # elements
_PADDED_MULTIPLE = 64  # so that each row starts on a cache line


def has_odd_width(weight_shape: Sequence[int]) -> bool:
    """Whether a layer with such a weight gains from padding, given enough rows."""
    is_large = len(weight_shape) == 2 and min(weight_shape) >= HOST.least_padded_width
    return is_large and any(width % _VECTOR for width in weight_shape)


def padding_for(width: int) -> int:
    return -width % _PADDED_MULTIPLE if width % _VECTOR else 0


def with_zeros(tensor: Tensor, *counts: int) -> Tensor:
    """So many more at the end of each of its last dims, in their order. A negative count cuts elements off."""
    if not any(counts):
        return tensor
    return functional.pad(tensor, [each for count in reversed(counts) for each in (0, count)])


def padded_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear` for a product in 16 bits. The result is contiguous, as torch's is."""
    if not _gains(input, weight, bias):
        return functional.linear(input, weight, bias)
    more_outputs, more_inputs = map(padding_for, weight.shape)
    padded_input = with_zeros(input, more_inputs)
    padded_weight = with_zeros(weight, more_outputs, more_inputs)
    padded_bias = None if bias is None else with_zeros(bias, more_outputs)
    return with_zeros(functional.linear(padded_input, padded_weight, padded_bias), -more_outputs)


def _gains(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    rows = x.numel() // weight.shape[1]
    if rows < HOST.least_padded_rows or rows * weight.numel() < HOST.least_padded_products:
        return False
    return bias is None or bias.shape == weight.shape[:1]
