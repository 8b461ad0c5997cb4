"""`fuse_model`: `fuse` on those modules of a model that are row programs, and the fused loss."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from torch_native.dispatch.arguments import Args, Kwargs
from torch_native.fusion.fused import Fused
from torch_native.runtime import devices
from torch_native.torch_private import LocalDispatchMode, OpOverload, own_tensors, with_own_tensors

_PROBE_LENGTH = 64  # of the rows that a module with no parameters is tried on
_REDUCTIONS = frozenset((
    "sum", "mean", "amax", "amin", "var", "var_mean", "std", "logsumexp", "linalg_vector_norm", "_softmax",
    "_log_softmax", "native_layer_norm", "_fused_rms_norm",
))  # fmt: skip

_fused = cache(Fused)  # modules of one class share their captures


class FusedForward:
    """Stands in a module's `__dict__`, in front of its class's `forward`."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self, *args: object, **kwargs: object) -> object:
        kind = type(self.module)
        if is_dynamo_compiling():
            return kind.forward(self.module, *args, **kwargs)
        return _fused(kind.forward, kind.__name__).run((self.module, *args), kwargs)


def causal_lm_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **unused: Any,
) -> Tensor:
    """The next-token loss, with the arguments that transformers passes. It is float32, but the logits are not cast."""
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    rows = logits.reshape(-1, vocab_size)
    targets = shift_labels.reshape(-1).to(logits.device)
    reduction = 1 if num_items_in_batch is None else 2  # ATen's numbers for mean and sum
    if type(rows) is not Tensor or not (rows.is_cuda or (rows.is_cpu and devices.interpreting)):
        loss = torch.ops.aten.cross_entropy_loss(rows.float(), targets, None, reduction, ignore_index)
    else:
        rows = rows.float() if rows.dtype == torch.float64 else rows
        loss = torch.ops.torch_native.cross_entropy(rows, targets, None, reduction, ignore_index, 0.0, torch.float32)[0]
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(loss.device)
    return loss if num_items_in_batch is None else loss / num_items_in_batch  # type: ignore[no-any-return]


@dataclass
class Fusion:
    """What `fuse_model` did. Print it."""

    modules: dict[str, nn.Module] = field(default_factory=dict)  # by their names in the model
    losses: list[nn.Module] = field(default_factory=list)  # the models whose loss is fused

    def undo(self) -> None:
        for module in self.modules.values():
            vars(module).pop("forward", None)
        for model in self.losses:
            vars(model).pop("_loss_function", None)
        self.modules = {}
        self.losses = []

    def __str__(self) -> str:
        counts = Counter(type(module).__name__ for module in self.modules.values())
        lines = [f"{count:>6}  {name}" for name, count in counts.most_common()]
        lines += [f"{1:>6}  the loss of {type(model).__name__}" for model in self.losses]
        return "\n".join(["fused:", *lines]) if lines else "nothing was fused"

    __repr__ = __str__


def fuse_model(model: nn.Module) -> Fusion:
    """Fuses, in place, each leaf module that reduces along its input's last dim, and a causal language model's loss."""
    fusion = Fusion()
    probed: dict[Hashable, bool] = {}
    for name, module in model.named_modules():
        if isinstance(vars(module).get("forward"), FusedForward) or _is_row_program(module, probed):
            module.forward = vars(module).get("forward") or FusedForward(module)
            fusion.modules[name] = module
        elif _has_causal_loss(module):
            module.loss_function = causal_lm_loss
            fusion.losses.append(module)
    return fusion


def _is_row_program(module: nn.Module, probed: dict[Hashable, bool]) -> bool:
    """`probed` has the answers for modules that print alike."""
    if any(True for _ in module.children()) or "forward" in vars(module):
        return False
    own = [each for each in own_tensors(module).values() if each is not None]
    if any(nn.parameter.is_lazy(each) or (each.dim() > 1 and each.numel() != each.shape[-1]) for each in own):
        return False
    likeness: Hashable = id(type(module)), repr(module), tuple((each.shape, each.dtype) for each in own)
    if likeness not in probed:
        probed[likeness] = _reduces_rows(module, own)
    return probed[likeness]


class _Reductions(LocalDispatchMode):
    """Notes whether any op reduces."""

    found = False

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        self.found |= op.overloadpacket.__name__ in _REDUCTIONS
        return op(*args, **kwargs or {})


@devices.without_starting_cuda()
def _reduces_rows(module: nn.Module, own: Sequence[Tensor]) -> bool:
    """Runs it on rows as long as its parameters. A guess can do without Dynamo, which would start CUDA."""
    parameters = inspect.signature(module.forward).parameters.values()
    count = sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters)
    length = max((each.shape[-1] for each in own if each.dim()), default=_PROBE_LENGTH)
    dtype = next((each.dtype for each in own if each.is_floating_point()), torch.float32)
    rows = torch.empty(2, 3, length, dtype=dtype, device="meta")
    stand_ins = [
        each if each is None else torch.empty_like(each, device="meta") for each in own_tensors(module).values()
    ]
    try:
        with (reductions := _Reductions()):
            type(module).forward(with_own_tensors(module, stand_ins), *[rows] * count)
    except Exception:  # it takes other inputs
        return False
    return reductions.found


def _has_causal_loss(module: Any) -> bool:
    """Whether it is a model of transformers whose `forward` calls the usual next-token loss."""
    if not isinstance(getattr(type(module), "loss_function", None), property) or module.config.is_encoder_decoder:
        return False
    if "loss_function" not in inspect.unwrap(type(module).forward).__code__.co_names:
        return False
    return getattr(module.loss_function, "__name__", "") in ("ForCausalLMLoss", causal_lm_loss.__name__)
