"""What an op makes of its arguments."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_native.dispatch.arguments import PLAIN_TYPES, Args, Kwargs, tensors_of
from torch_native.dispatch.nodes import Node
from torch_native.dispatch.stand_ins import original_of
from torch_native.errors import Declined
from torch_native.runtime.executable import Executable

_SHORT_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32", torch.float64: "fp64"}


class Call(NamedTuple):
    """A call that is ready to run. Preparing one changes nothing."""

    executable: Executable
    inputs: Sequence[Tensor]  # that the kernels read
    outputs: Sequence[Tensor | None] | None = None  # to write, with None for any or all that are to be allocated
    scalars: Sequence[int] | None = None  # None for the executable's own
    repeatable: bool = True  # false if it rests on the contents of a tensor
    results: Sequence[int | None] | None = (
        None  # what to return, among the outputs and then the inputs; by default all outputs
    )
    program: object = None  # what `explain` prints of a traced function
    name: str = ""  # of its kernels in a profile, if that is not the op's
    node: Node | None = None  # if it records gradients

    @property
    def versioned(self) -> list[Tensor]:
        """The outputs whose versions rise. As in ATen, that of an input which is updated on the side does not."""
        given = [(number, each) for number, each in enumerate(self.outputs or ()) if each is not None]
        return [each for number, each in given if number in self.returned or not any(each is x for x in self.inputs)]

    @property
    def returned(self) -> Sequence[int | None]:
        return list(range(len(self.executable.allocations))) if self.results is None else self.results

    def kernel_name(self, op: str) -> str:
        """What a profiler shows, such as `torch_native_layer_norm_backward_bf16`."""
        dtype = self.inputs[0].dtype if self.inputs else self.executable.allocations[0].dtype
        short = _SHORT_NAMES.get(dtype) or str(dtype).removeprefix("torch.")
        return f"torch_native_{(self.name or op).strip('_')}_{short}"


Prepare = Callable[..., Call]  # it may raise `Declined`


def require_plain(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if type(original_of(tensor)) not in PLAIN_TYPES:
            raise Declined(f"{type(tensor).__name__} is not a plain tensor")


def prepare_direct(prepare: Prepare, args: Args, kwargs: Kwargs) -> Call:
    """For arguments that torch has not parsed or dispatched."""
    require_plain(tensors_of(args, kwargs))
    try:
        call = prepare(*args, **kwargs)
    except TypeError:
        try:
            inspect.signature(prepare).bind(*args, **kwargs)
        except TypeError as mismatch:
            raise Declined(f"its arguments do not fit: {mismatch}") from None
        raise
    if call.outputs and any(each.is_inference() for each in call.versioned) and not torch.is_inference_mode_enabled():
        raise Declined("an inference tensor is changed outside inference mode")
    return call
