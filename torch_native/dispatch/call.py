"""What an op makes of its arguments."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_native.dispatch.arguments import PLAIN_TYPES, Args, Kwargs, tensors_of
from torch_native.errors import Declined
from torch_native.runtime.executable import Executable


class Call(NamedTuple):
    """A call that is ready to run. Preparing one changes nothing."""

    executable: Executable
    inputs: Sequence[Tensor]  # that the kernels read
    outputs: Sequence[Tensor | None] | None = None  # to write, with None for any or all that are to be allocated
    scalars: Sequence[int] | None = None  # None for the executable's own
    repeatable: bool = True  # false if it rests on the contents of a tensor
    results: Sequence[int | None] | None = None  # the outputs to return, or None in place of one; by default all
    program: object = None  # what `explain` prints of a traced function

    @property
    def versioned(self) -> list[Tensor]:
        """The outputs whose versions rise. As in ATen, that of an input which is updated does not."""
        return [each for each in self.outputs or () if each is not None and not any(each is x for x in self.inputs)]

    @property
    def returned(self) -> Sequence[int | None]:
        return self.results or list(range(len(self.executable.allocations)))


Prepare = Callable[..., Call]  # it may raise `Declined`


def prepare_direct(prepare: Prepare, args: Args, kwargs: Kwargs) -> Call:
    """For arguments that torch has not parsed or dispatched."""
    for tensor in tensors_of(args, kwargs):
        if type(tensor) not in PLAIN_TYPES:
            raise Declined(f"{type(tensor).__name__} is not a plain tensor")
    try:
        call = prepare(*args, **kwargs)
    except TypeError:
        try:
            inspect.signature(prepare).bind(*args, **kwargs)
        except TypeError as mismatch:
            raise Declined(f"its arguments do not fit: {mismatch}") from None
        raise
    if call.outputs and any(map(Tensor.is_inference, call.versioned)) and not torch.is_inference_mode_enabled():
        raise Declined("an inference tensor is changed outside inference mode")
    return call
