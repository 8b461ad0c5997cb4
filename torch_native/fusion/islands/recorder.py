"""Watches one step of a survey as it runs on fake tensors."""

from __future__ import annotations

from typing import cast

import torch
from torch import Tensor

from torch_native.dispatch.arguments import Args, Kwargs, tensors_of
from torch_native.ops.norms.batch_norm_formats import output_format
from torch_native.torch_private import (
    LocalDispatchMode,
    OpOverload,
    compute_elementwise_output_strides,
    is_composite,
    schema_of,
)

_LOGICAL = (torch.ops.aten.logical_and.default, torch.ops.aten.logical_or.default, torch.ops.aten.logical_xor.default)
_SCALING = (torch.ops.aten.add.Tensor, torch.ops.aten.sub.Tensor, torch.ops.aten.rsub.Tensor)  # by `alpha`
_IN_STEPS = (torch.ops.aten.xlogy.Tensor, torch.ops.aten.clamp.Tensor)
_BATCH_NORMS = (
    torch.ops.aten.native_batch_norm,
    torch.ops.aten._native_batch_norm_legit,
    torch.ops.aten._native_batch_norm_legit_no_training,
)


class Recorder(LocalDispatchMode):
    """Notes the ops of one step, and the tensors that they write to."""

    def __init__(self) -> None:
        self.ops: list[OpOverload] = []
        self.written: list[Tensor] = []
        self.reshaped: list[Tensor] = []  # in place
        self.updated: list[Tensor] = []
        self.reads: list[tuple[Tensor, torch.dtype | None]] = []  # each with the dtype that the op only casts it to

    def only_cast_of(self, tensor: object) -> torch.dtype | None:
        """The dtype, if all that the ops do with a tensor is one cast."""
        casts = [dtype for each, dtype in self.reads if each is tensor]
        return casts[0] if len(casts) == 1 else None

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if op.namespace == "prim" or op.overloadpacket.__name__.startswith("sym_"):
            return op(*args, **kwargs)
        if is_composite(op):  # which autograd takes apart, but not in inference mode
            with self:
                return op.decompose(*args, **kwargs)
        self.ops.append(op)
        dtype = cast("torch.dtype | None", kwargs.get("dtype")) if op is torch.ops.aten._to_copy.default else None
        self.reads += [(each, dtype) for each in tensors_of(args, kwargs)]
        parameters = schema_of(op).arguments
        named = dict(zip([each.name for each in parameters], args, strict=False)) | kwargs
        if named.get("training") and "running_mean" in named:
            self.updated += tensors_of([named["running_mean"], named["running_var"]], {})
        else:
            written = [named.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write]
            (self.reshaped if torch.Tag.inplace_view in op.tags else self.written).extend(tensors_of(written, {}))
        return _on_fakes(op, args, kwargs)


def _on_fakes(op: OpOverload, args: Args, kwargs: Kwargs) -> object:
    """With the real op's shape and strides, where its rule for fakes has others."""
    if op in _LOGICAL:  # which lays its result out otherwise if an operand is broadcast
        return torch.ops.aten.ne.Tensor(*args)
    if op in _SCALING:  # which lays out the scaled operand anew
        return op(*args)
    if op in _IN_STEPS:  # which are one elementwise kernel, but several steps on fakes
        result = cast(Tensor, op(*args, **kwargs))
        operands = [each.expand(result.shape) for each in tensors_of(args, kwargs)]
        return result.new_empty_strided(result.shape, compute_elementwise_output_strides(*operands))
    if op is torch.ops.aten.linalg_vector_norm.default and len(args) > 2 and args[2]:
        x, order, dims, *rest = cast("tuple[Tensor, float, list[int], bool]", args)
        from_the_start = [dim % (x.dim() or 1) for dim in dims]  # or torch 2.11 keeps a dim of size 1
        return op(x, order, from_the_start, *rest, **kwargs)
    if op.overloadpacket in _BATCH_NORMS:
        x = cast(Tensor, args[0])
        return op(x.clone(memory_format=output_format(x, torch.preserve_format)), *args[1:])
    return op(*args, **kwargs)
