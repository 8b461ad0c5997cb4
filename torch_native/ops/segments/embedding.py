"""The gradient of an embedding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod

import torch
from torch import Tensor

from torch_native.dispatch.arguments import Args, Kwargs
from torch_native.dispatch.call import Call
from torch_native.dispatch.overloads import Overload
from torch_native.dispatch.routing import declare
from torch_native.errors import Declined, Unfused
from torch_native.ir.domain import strides_of_view
from torch_native.ir.formats import FLOATS
from torch_native.ir.problems import Grouping
from torch_native.ops.arguments import as_index
from torch_native.ops.examples import ragged
from torch_native.ops.layouts import Layout, card_for, describe
from torch_native.ops.segments.named import FromInitial, Named
from torch_native.ops.segments.problem import Segments, plan_reduced
from torch_native.planning.cache import planned
from torch_native.runtime.executable import Executable


def _viewed_as(layout: Layout, shape: Sequence[int]) -> Layout:
    try:
        return layout._replace(shape=tuple(shape), strides=tuple(strides_of_view(layout.shape, layout.strides, shape)))
    except Declined:
        raise Unfused("torch copies the indices or the gradient into one list") from None


def _plan(gradient: Layout, indices: Layout, weights: int, padding: int, is_mean: bool) -> Executable:
    if gradient.format.dtype not in FLOATS:
        raise Declined(f"there is no embedding of {gradient.format.dtype}")
    if not gradient.shape or tuple(gradient.shape[:-1]) != tuple(indices.shape) or weights < 1:
        raise Unfused("the gradient does not have a row for each index, or there are no weights")
    count = prod(indices.shape)
    segments = Segments.along(Grouping.INDEX, _viewed_as(indices, [count]), 0, 2, weights)
    reduction = FromInitial("mean", 0.0) if is_mean else Named("sum")
    skipped = padding if 0 <= padding < weights else -1
    return plan_reduced(
        reduction, _viewed_as(gradient, [count, gradient.shape[-1]]), segments._replace(skipped=skipped)
    )


def _under_enable(gradient: Tensor, indices: Tensor, weights: int, padding: int, is_mean: bool) -> Call:
    if indices.numel() <= card_for(describe(indices)).tuning.sorts.few_embedded and not is_mean:
        raise Unfused("ATen needs no sort for so few, and no atomics")
    return _call(gradient, indices, weights, padding, is_mean)


def _call(gradient: Tensor, indices: Tensor, weights: int, padding: int, is_mean: bool) -> Call:
    if type(is_mean) is not bool:
        raise Declined("scale_grad_by_freq is not a bool")
    executable = planned(_plan, describe(gradient), describe(indices), as_index(weights), as_index(padding), is_mean)
    return Call(executable, [gradient, indices])


def _examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for gradient, indices, _ in ragged(dtype):
        for weights in (2, 512, 50000, 500000):
            yield (gradient, indices, weights, -1, False), {}


_BACKWARD = Overload("embedding_dense_backward", prepare_override=_under_enable)


@declare(torch.ops.aten.embedding_dense_backward, [_BACKWARD], _examples)
def embedding_dense_backward(
    grad_output: Tensor, indices: Tensor, num_weights: int, padding_idx: int, scale_grad_by_freq: bool
) -> Call:
    """ATen's op of this name, which the backward pass of `torch.nn.Embedding` calls."""
    return _call(grad_output, indices, num_weights, padding_idx, scale_grad_by_freq)
