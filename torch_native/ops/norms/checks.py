"""The checks and the domains that the norms, softmax and the loss share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from torch_native.errors import Declined, Unfused
from torch_native.ir.domain import Dims, Domain
from torch_native.ir.formats import FLOATS, compute_type
from torch_native.ops.arguments import as_index, wrap_dim
from torch_native.ops.layouts import describe, layout_like
from torch_native.ops.norms.problem import Result


def floating_dtype(first: Tensor | None, *others: Tensor | None) -> torch.dtype:
    """The dtype that all of these have. The others may be absent."""
    dtypes = {describe(first).format.dtype, *[describe(each).format.dtype for each in others if each is not None]}
    if len(dtypes) > 1 or not dtypes <= FLOATS:
        raise Declined(f"there is no kernel for {' with '.join(sorted(map(str, dtypes)))}")
    return dtypes.pop()


def cast_to(dtype: torch.dtype | None, *tensors: Tensor | None) -> list[Tensor]:
    """Those that autocast would cast to this dtype, if there is one. Torch then saves the copies in their place."""
    return [each for each in tensors if dtype and each is not None and each.dtype != dtype]


def along_dim(input: Tensor, dim: int | None) -> Domain:
    """A 0-d tensor is one row."""
    shape = describe(input).shape
    wrapped = wrap_dim(as_index(dim), len(shape) or 1)
    return Domain.of(shape, [wrapped] if shape else [])


def along_last_dims(input: Tensor, normalized_shape: Sequence[int], *per_column: Tensor | None) -> Domain:
    if not isinstance(normalized_shape, list | tuple) or not normalized_shape:
        raise Declined("the normalized shape is not a list of at least one extent")
    row = tuple(map(as_index, normalized_shape))
    shape = describe(input).shape
    if shape[-len(row) :] != row or any(describe(each).shape != row for each in per_column if each is not None):
        raise Declined("a tensor does not have the normalized shape")
    return Domain.of(shape, range(len(shape) - len(row), len(shape)))


def full_result(x: Tensor, domain: Domain, dtype: torch.dtype, memory_format: torch.memory_format) -> Result:
    """With the shape and the strides that `torch.empty_like` gives."""
    return Result(domain.full, dtype, x.shape, layout_like(describe(x), memory_format).strides)


def per_row_result(x: Tensor, domain: Domain, dtype: torch.dtype) -> Result:
    """With the dims of `x`, of which those along a row have one element."""
    shape = [1 if dim in domain.per_column else extent for dim, extent in enumerate(x.shape)]
    return Result(domain.per_row, dtype, shape)


def wanted(mask: Sequence[bool], *results: Result) -> list[Result | None]:
    if len(mask) != len(results):
        raise Declined("the mask does not fit the results")
    return [result if is_wanted else None for result, is_wanted in zip(results, mask, strict=True)]


def gradient_results(
    domain: Domain, gradient: Tensor, mask: Sequence[bool], x: Tensor, *per_column: Tensor | None
) -> list[Result | None]:
    """The gradients of a norm's input and of its weights, where the mask asks for them."""
    floating_dtype(gradient)
    if gradient.shape != x.shape or len(mask) != 1 + len(per_column):
        raise Declined("the gradient or the mask does not fit the input")

    def like(tensor: Tensor | None, dims: Dims) -> Result:
        dtype = floating_dtype(tensor)  # which declines the gradient of an absent weight
        return Result(dims, dtype, cast(Tensor, tensor).shape)

    of_x = like(x, domain.full) if mask[0] else None
    pairs = zip(per_column, mask[1:], strict=True)
    return [of_x, *[like(weight, domain.per_column) if is_wanted else None for weight, is_wanted in pairs]]


def check_channels(x: Tensor, *vectors: Tensor | None) -> None:
    floating_dtype(x)
    if not x.numel():
        raise Unfused("there is nothing to compute")
    if x.dim() < 2 or any(describe(each).shape != x.shape[1:2] for each in vectors if each is not None):
        raise Declined("the input has no channels, or a vector has not one element for each")


def parameter_dtype(x: Tensor, *vectors: Tensor | None) -> torch.dtype | None:
    """That of the vectors which are given: the input's, or float32 beside a 16-bit input."""
    given = [each for each in vectors if each is not None]
    dtype = floating_dtype(*given) if given else None
    if dtype not in (None, x.dtype, compute_type(x.dtype)):
        raise Declined(f"a vector of {dtype} does not go with an input of {x.dtype}")
    return dtype
