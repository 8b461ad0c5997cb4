"""`fuse_model`: `fuse` on those modules of a model that are row programs, and the fused loss."""

from __future__ import annotations

import dis
import inspect
import operator
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from torch_native.dispatch.arguments import tensors_of
from torch_native.errors import Declined
from torch_native.fusion.fused import Fused, TorchGuard
from torch_native.fusion.versions import Version
from torch_native.runtime import devices
from torch_native.torch_private import PLACEHOLDER_TYPES, own_tensors, with_own_tensors

_PROBE_LENGTH = 64  # of the rows that a module with no parameters is tried on


def _forward_of(module: nn.Module) -> Any:
    forward: Any = type(module).forward
    return forward.function if isinstance(forward, Fused) else forward


class _ModuleGuard(TorchGuard):
    """A module's parameters and buffers are arguments of its program, so they may be replaced at any time."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        super().__init__(module)
        self._watch(lambda: tuple(own_tensors(module)))
        self._visit(self._watch(lambda: type(module).forward), "forward", module)

    def _visit_function(self, function: Any, receiver: object) -> None:
        super()._visit_function(function, receiver)
        if receiver is self.module and any(each.opname == "STORE_ATTR" for each in dis.get_instructions(function)):
            self.unwatched.append("an attribute that it also assigns")

    def _follow(self, value: Any, path: tuple[str, ...]) -> None:
        if value is not self.module or len(path) < 2 or path[1] not in own_tensors(value):
            super()._follow(value, path)


class FusedForward(Fused):
    """Stands in a module's `__dict__`, in front of its class's `forward`."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        super().__init__(self.with_tensors)
        self.__name__ = type(module).__name__
        del self.__wrapped__  # type: ignore[attr-defined]

    def with_tensors(self, tensors: tuple[Any, ...], *args: Any, **kwargs: Any) -> Any:
        """The module's own `forward`, on other parameters and buffers."""
        is_traced = any(isinstance(each, PLACEHOLDER_TYPES) for each in tensors_of((tensors, *args), kwargs))
        is_own = all(map(operator.is_, tensors, own_tensors(self.module).values()))
        module = self.module if is_own and not is_traced else with_own_tensors(self.module, tensors)
        return _forward_of(module)(module, *args, **kwargs)

    def new_version(self) -> Version:
        return Version(self.function, _ModuleGuard(self.module), self.__name__, self.warned)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return type(self.module).forward(self.module, *args, **kwargs)
        return self.run((tuple(own_tensors(self.module).values()), *args), kwargs)

    def __reduce__(self) -> Any:
        return FusedForward, (self.module,)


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
    for name, module in model.named_modules():
        if isinstance(vars(module).get("forward"), FusedForward) or _is_row_program(module):
            module.forward = vars(module).get("forward") or FusedForward(module)
            fusion.modules[name] = module
        elif _has_causal_loss(module):
            module.loss_function = causal_lm_loss
            fusion.losses.append(module)
    return fusion


@devices.without_starting_cuda()
def _is_row_program(module: nn.Module) -> bool:
    """Traces it on rows as long as its first parameter."""
    if any(True for _ in module.children()) or "forward" in vars(module):
        return False
    own = [each for each in own_tensors(module).values() if each is not None]
    if any(nn.parameter.is_lazy(each) or (each.dim() > 1 and each.numel() != each.shape[-1]) for each in own):
        return False
    parameters = inspect.signature(module.forward).parameters.values()
    count = sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters)
    length = max((each.shape[-1] for each in own if each.dim()), default=_PROBE_LENGTH)
    stand_ins = tuple(
        each if each is None else torch.empty(each.shape, dtype=each.dtype, device="meta")
        for each in own_tensors(module).values()
    )
    dtype = next((each.dtype for each in own if each.is_floating_point()), torch.float32)
    rows = [torch.empty(2, 3, length, dtype=dtype, device="meta") for _ in range(count)]
    try:
        _forward_of(module)(with_own_tensors(module, stand_ins), *rows)  # tracing would log a failure at length
    except Exception:  # it takes other inputs
        return False
    try:
        return count > 0 and FusedForward(module).current().programs((stand_ins, *rows), {}).is_reducing
    except Declined:
        return False


def _has_causal_loss(module: Any) -> bool:
    """Whether it is a model of transformers whose `forward` calls the usual next-token loss."""
    if not isinstance(getattr(type(module), "loss_function", None), property) or module.config.is_encoder_decoder:
        return False
    if "loss_function" not in inspect.unwrap(type(module).forward).__code__.co_names:
        return False
    return getattr(module.loss_function, "__name__", "") in ("ForCausalLMLoss", causal_lm_loss.__name__)
