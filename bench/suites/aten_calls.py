"""Cases that are one of ATen's calls, which we serve under `enable()`."""

from __future__ import annotations

import json
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from bench.suites.case import Case, Input, short_name

ROW_SWEEP_BYTES = 64 << 20
CLUSTER_BYTES = 1 << 20
COPIES = ("copy_", "clone", "_to_copy", "constant_pad_nd", "roll", "flip")


@dataclass(frozen=True)
class Slot:
    """The place of one of a case's inputs among its arguments."""

    number: int


@dataclass(frozen=True)
class AtenCall(Case):
    """`torch.ops.aten.<op>(*args, **kwargs)`. The op `cross_entropy` stands for torch's function and its gradient."""

    args: Any = ()
    kwargs: Any = None

    @classmethod
    def of(cls, suite: str, name: str, op: str, args: Sequence[Any], kwargs: Any = None, group: str = "") -> AtenCall:
        """Each tensor among the arguments is given as an `Input`."""
        inputs: list[Input] = []

        def with_slots(argument: Any) -> Any:
            if isinstance(argument, Input):
                inputs.append(argument)
                return Slot(len(inputs) - 1)
            return list(map(with_slots, argument)) if isinstance(argument, list) else argument

        args = with_slots(list(args))
        kwargs = {keyword: with_slots(value) for keyword, value in (kwargs or {}).items()}
        return cls(suite, name, op, tuple(inputs), {}, group, args, kwargs)

    def make(self, device: str = "cuda") -> list[Tensor]:
        return [each.make(device) for each in self.inputs]

    def arguments(self, tensors: Sequence[Tensor]) -> Any:
        return tree_map_only(Slot, lambda slot: tensors[slot.number], self.args)

    def keywords(self, tensors: Sequence[Tensor]) -> Any:
        return tree_map_only(Slot, lambda slot: tensors[slot.number], self.kwargs)

    @property
    def function(self) -> Any:
        return torch.nn.functional.cross_entropy if self.op == "cross_entropy" else attrgetter(self.op)(torch.ops.aten)

    @property
    def reference(self) -> Callable[..., Any]:
        return self.calling(self.function)

    def calling(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """From the case's tensors to its results, by a function that takes ATen's arguments."""
        function = partial(_with_gradient, function) if self.op == "cross_entropy" else function
        return lambda tensors: function(*self.arguments(tensors), **self.keywords(tensors))

    @property
    def read_bytes(self) -> int:
        if self.op == "copy_":
            return self.inputs[1].distinct_bytes
        return super().read_bytes + (self.inputs[0].distinct_bytes if self.op == "cross_entropy" else 0)

    def in_float64(self, argument: Sequence[Tensor]) -> Any:
        wide = [tensor.double().contiguous() if tensor.is_floating_point() else tensor for tensor in argument]
        args = tree_map_only(torch.dtype, lambda dtype: torch.float64, self.args)
        return AtenCall(**vars(self) | {"args": args}).reference(wide)


def _with_gradient(loss_of: Callable[..., Tensor], logits: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    logits = logits.detach().requires_grad_()
    loss = loss_of(logits, *others)
    return loss.detach(), torch.autograd.grad(loss, logits)[0]


def errors(results: Any, exact: Any) -> list[float]:
    """The root mean square error of each result, over the root mean square of its exact value."""
    pairs = ((x, y.double()) for x, y in zip(tree_leaves(results), tree_leaves(exact), strict=False) if x is not None)
    return [((result.double().reshape(y.shape) - y).norm() / y.norm().clamp_min(1e-30)).item() for result, y in pairs]


def from_file(suite: str) -> Iterator[AtenCall]:
    def parse(value: Any) -> Any:
        if isinstance(value, dict):
            layout = tuple(value["shape"]), tuple(value["stride"]), value["offset"], getattr(torch, value["dtype"])
            return Input(*layout, value.get("positive", False), value.get("below"))
        if isinstance(value, str) and value.startswith("torch."):
            return getattr(torch, value.removeprefix("torch."))
        return list(map(parse, value)) if isinstance(value, list) else value

    for entry in json.loads((Path(__file__).parent / "cases" / f"{suite}.json").read_text()):
        kwargs = {name: parse(value) for name, value in entry.get("kwargs", {}).items()}
        args = parse(entry["args"])
        group = ""
        if "group_norm" in entry["op"] and args[0].distinct_bytes <= CLUSTER_BYTES * args[0].shape[0] * args[-2]:
            group = "fits a cluster"
        yield AtenCall.of(suite, entry["name"], entry["op"], args, kwargs, group)


def _row_calls(suite: str, label: str, x: Input, dim: int) -> Iterator[AtenCall]:
    """Each row op along one dim of `x`. The norms come only with the last."""
    length = x.shape[dim]
    gradient = Input.dense(*x.shape, dtype=x.dtype)
    target = Input.dense(*x.shape[:dim], *x.shape[dim + 1 :], dtype=torch.int64)._replace(below=length)
    calls: dict[str, list[Any]] = {
        "_softmax": [x, dim, False],
        "_log_softmax": [x, dim, False],
        "_softmax_backward_data": [gradient, x, dim, x.dtype],
        "_log_softmax_backward_data": [gradient, x, dim, x.dtype],
    }
    if dim == 1:
        calls["cross_entropy"] = [x, target]
    if dim == len(x.shape) - 1:
        weight = Input.dense(length, dtype=x.dtype)
        mean = Input.dense(*x.shape[:-1], 1, dtype=torch.float32)
        rstd = mean._replace(positive=True)
        calls["native_layer_norm"] = [x, [length], weight, weight, 1e-5]
        calls["native_layer_norm_backward"] = [gradient, x, [length], mean, rstd, weight, weight, [True] * 3]
        calls["_fused_rms_norm"] = [x, [length], weight, 1e-6]
        calls["_fused_rms_norm_backward"] = [gradient, x, [length], rstd, weight, [True] * 2]
    for op, args in calls.items():
        name = op.strip("_").removeprefix("native_").removeprefix("fused_").removesuffix("_data")
        yield AtenCall.of(suite, f"{name}_{label}", op, args, group=name)


def row_lengths() -> Iterator[AtenCall]:
    """64 MB in rows of every magnitude: powers of two, and an odd neighbour of each. The dtypes take turns."""
    for power in range(23):
        for odd, dtype in zip((0, 1), (torch.bfloat16, torch.float32)[:: 1 if power % 2 else -1], strict=True):
            length = (1 << power) + odd * (1 if power % 4 < 2 else -1) if power > 1 else (1, 1, 2, 3)[2 * power + odd]
            x = Input.dense(ROW_SWEEP_BYTES // dtype.itemsize // length, length, dtype=dtype)
            yield from _row_calls("row_lengths", f"{length}_{short_name(dtype)}", x, 1)


def row_layouts() -> Iterator[AtenCall]:
    """Rows that are not the contiguous last dim of an aligned tensor."""
    half = torch.bfloat16
    single = torch.float32
    layouts = {
        "channels_of_images": (Input.dense(16, 21, 256, 256, dtype=single), 1),
        "many_channels": (Input.dense(8, 150, 128, 128), 1),
        "channels_last": (Input((8, 150, 128, 128), (2457600, 1, 19200, 150), 0, half), 1),
        "middle_dim": (Input.dense(64, 1000, 197, dtype=single), 1),
        "long_columns": (Input.dense(16384, 1024), 0),
        "few_columns": (Input.dense(1 << 20, 3, dtype=single), 0),
        "transposed_short": (Input((64, 3136, 96), (301056, 1, 3136), 0, single), 2),
        "transposed_long": (Input((4096, 4096), (1, 4096), 0, half), 1),
        "sliced": (Input((8192, 2048), (6144, 1), 2048, half), 1),
        "unaligned": (Input((8192, 2048), (2048, 1), 1, half), 1),
        "stepped": (Input((8192, 1024), (2048, 2), 0, single), 1),
        "float64": (Input.dense(4096, 1024, dtype=torch.float64), 1),
    }
    for label, (x, dim) in layouts.items():
        calls = _row_calls("row_layouts", label, x, dim)
        yield from (call for call in calls if x.dtype != torch.float64 or "norm_backward" not in call.name)


def permutations(count: int = 200, seed: int = 0) -> Iterator[AtenCall]:
    """Dense tensors of 32 to 128 MB and of rank 2 to 8, permuted at random. Half have extents that are mostly even."""
    generator = random.Random(seed)
    for number in range(count):
        dtype = generator.choice((torch.uint8, torch.bfloat16, torch.float32, torch.float64))
        rank = generator.randint(2, 8)
        multiple = generator.choice((1, 8))
        elements = 2 ** generator.uniform(25, 27) / dtype.itemsize
        weights = sorted(generator.random() for _ in range(rank))
        shape: list[int] = []
        for position, weight in enumerate(weights):
            extent = max(2, math.ceil((elements / math.prod(shape)) ** (weight / sum(weights[position:]))))
            shape.append(extent if extent < multiple else -(-extent // multiple) * multiple)
        generator.shuffle(shape)
        order = list(range(rank))
        dense = Input.dense(*shape, dtype=dtype)
        while order == sorted(order):
            generator.shuffle(order)
        x = dense._replace(shape=tuple(shape[dim] for dim in order), stride=tuple(dense.stride[dim] for dim in order))
        name = f"{number}_{''.join(map(str, order))}_{'x'.join(map(str, shape))}_{short_name(dtype)}"
        yield AtenCall.of(
            "permutations", name, "clone", [x], {"memory_format": torch.contiguous_format}, name.split("_")[-1]
        )


def rearrangements() -> Iterator[AtenCall]:
    """Pads, rolls, flips and broadcasts of about 2 MB and 64 MB, with short, odd and long rows."""
    for dtype, size, side in product((torch.uint8, torch.bfloat16, torch.float32), (2 << 20, 64 << 20), (14, 113, 256)):
        x = Input.dense(max(1, size // (8 * side * side * dtype.itemsize)), 8, side, side, dtype=dtype)
        contiguous = {"memory_format": torch.contiguous_format}
        calls: dict[str, tuple[Any, ...]] = {
            "pad": ("constant_pad_nd", [x, [1, 1, 1, 1]]),
            "crop": ("constant_pad_nd", [x, [0, -1, 0, -1]]),
            "roll": ("roll", [x, [3, 3], [2, 3]]),
            "flip": ("flip", [x, [3]]),
            "flip_outer": ("flip", [x, [2]]),
            "broadcast": ("clone", [x._replace(stride=(8, 1, 0, 0))], contiguous),
            "transpose": ("clone", [x._replace(stride=(*x.stride[:2], 1, side))], contiguous),
        }
        for label, (op, args, *kwargs) in calls.items():
            name = f"{label}_{'x'.join(map(str, x.shape))}_{short_name(dtype)}"
            yield AtenCall.of("rearrangements", name, op, args, dict(*kwargs), label)


def channel_layouts() -> Iterator[AtenCall]:
    """Norms over channels in both formats, with small, odd and large planes, and outside training too."""
    for shape, is_last in product(
        ((2, 320, 64, 64), (128, 64, 56, 56), (256, 720, 7, 7), (256, 528, 14, 14), (32, 24, 75, 75), (8, 64, 8, 8)),
        (False, True),
    ):
        _, channels, _, side = shape
        x = Input.dense(*shape)
        x = x._replace(stride=(x.stride[0], 1, side * channels, channels)) if is_last else x
        own = Input.dense(channels)
        vector = Input.dense(channels, dtype=torch.float32)._replace(positive=True)
        calls: dict[str, tuple[str, list[Any]]] = {"group_norm": ("group_norm", [x, 8, own, own, 1e-5])}
        for label, training in (("batch_norm", True), ("frozen_batch_norm", False)):
            calls[label] = "native_batch_norm", [x, *[vector] * 4, training, 0.1, 1e-5]
        calls["batch_norm_backward"] = "native_batch_norm_backward", [x, x, *[vector] * 5, True, 1e-5, [True] * 3]
        for label, (op, args) in calls.items():
            name = f"{label}_{'x'.join(map(str, shape))}{'_channels_last' * is_last}"
            yield AtenCall.of("channel_layouts", name, op, args, group=label)
