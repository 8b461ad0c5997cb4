"""Which modules of a model may be captured whole. Nothing runs to find that out.

A stack is a list of layers, and the trunk is all that holds one. The trunk stays eager: capturing it would trace each
layer anew, and transformers builds slower attention masks under Dynamo. Any other module may be a block.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import cast

from torch import nn

from torch_native.fusion.padded_linear import has_odd_width

_MATRIX_PRODUCTS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def may_be_a_block(module: nn.Module) -> bool:
    if type(module).forward is nn.Module.forward or type(module).__module__.startswith(("torch.jit", "torch._dynamo")):
        return False
    return not (_is_one_op(module) or _only_leads_to_its_last(module) or any(map(_is_a_stack, module.modules())))


def build_of(module: nn.Module) -> Hashable:
    """What modules that are built alike agree in. Tuples are strides and the like, which are to stay constants."""
    parts = [(type(part), *filter(_is_tuple_of_ints, vars(part).values())) for part in module.modules()]
    shapes = [each.shape for each in module.parameters() if not nn.parameter.is_lazy(each)]
    return cast(Hashable, (*parts, *shapes))


def _is_tuple_of_ints(value: object) -> bool:
    return type(value) is tuple and all(type(each) is int for each in value)


def _is_one_op(module: nn.Module) -> bool:
    """Torch's RMS norm is several if the dtypes differ, and so is a linear layer that is padded."""
    if isinstance(module, nn.RMSNorm):
        return False
    if isinstance(module, nn.Linear) and has_odd_width((module.out_features, module.in_features)):
        return False
    is_torchs = type(module).forward.__module__.startswith("torch.nn.modules.")
    return is_torchs and not any(True for _ in module.children())


def _only_leads_to_its_last(module: nn.Module) -> bool:
    return type(module) is nn.Sequential and all(type(each) in _MATRIX_PRODUCTS for each in list(module)[:-1])


def _is_a_stack(module: nn.Module) -> bool:
    """A Sequential is one only if it repeats, since it also serves to write a single layer."""
    if not isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential):
        return False
    layers = Counter(type(child) for child in module.children() if _is_a_layer(child))
    return max(layers.values(), default=0) >= (2 if isinstance(module, nn.Sequential) else 1)


def _is_a_layer(module: nn.Module) -> bool:
    return sum(not nn.parameter.is_lazy(each) and each.dim() > 1 for each in module.parameters()) > 1
