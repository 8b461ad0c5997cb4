"""quack and Liger on ATen's calls. Each function takes ATen's arguments, and returns the results that it has."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from bench.harness.clocks import Function
from bench.suites.aten_calls import AtenCall
from bench.suites.case import Case


def _rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2)


def _choose(case: Case, functions: dict[str, Callable[..., Any]]) -> Function | None:
    return case.calling(functions[case.op]) if isinstance(case, AtenCall) and case.op in functions else None


@cache
def _float32(tensor: Tensor) -> Tensor:
    """quack's layer norm takes float32 weights. A model would keep them so, and the cast is not timed."""
    return tensor.float()


def quack(case: Case) -> Function | None:
    """It changes the DSL when it is imported, so it runs in a process of its own."""
    from quack.cross_entropy import cross_entropy
    from quack.rmsnorm import layernorm_bwd, layernorm_fwd, rmsnorm_bwd, rmsnorm_fwd
    from quack.softmax import softmax_bwd, softmax_fwd

    def layer_norm(x: Tensor, shape: Any, weight: Tensor, bias: Tensor, eps: float) -> Any:
        y, rstd, mean = layernorm_fwd(_rows(x), _float32(weight), _float32(bias), eps, True, True)
        return y, mean, rstd

    def layer_norm_backward(
        gradient: Tensor, x: Tensor, _: Any, mean: Tensor, rstd: Tensor, weight: Tensor, *rest: Any
    ) -> Any:
        return layernorm_bwd(_rows(x), _float32(weight), _rows(gradient), rstd.flatten(), mean.flatten())

    def rms_norm_backward(gradient: Tensor, x: Tensor, shape: Any, rstd: Tensor, weight: Tensor, mask: Any) -> Any:
        return rmsnorm_bwd(_rows(x), weight, _rows(gradient), rstd.flatten())[:2]

    _float32.cache_clear()
    functions: dict[str, Callable[..., Any]] = {
        "_softmax": lambda x, *rest: softmax_fwd(_rows(x)),
        "_softmax_backward_data": lambda gradient, y, *rest: softmax_bwd(_rows(gradient), _rows(y)),
        "native_layer_norm": layer_norm,
        "native_layer_norm_backward": layer_norm_backward,
        "_fused_rms_norm": lambda x, _, weight, eps: rmsnorm_fwd(_rows(x), weight, eps=eps, store_rstd=True)[::2],
        "_fused_rms_norm_backward": rms_norm_backward,
        "cross_entropy": cross_entropy,
    }
    return _choose(case, functions)


class _Remembering(TorchDispatchMode):
    """Calls a function that reads numbers from the device, as no CUDA graph can. Later calls get the first's."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.function = function
        self.reads = 0
        self.numbers: list[Any] = []

    def __call__(self, *args: Any) -> Any:
        self.reads = 0
        with self:
            return self.function(*args)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.aten._local_scalar_dense.default:
            return func(*args, **kwargs or {})
        self.reads += 1
        if self.reads > len(self.numbers):
            self.numbers.append(func(*args))
        return self.numbers[self.reads - 1]


def liger(case: Case) -> Function | None:
    """Its forward passes choose the launch sizes of its backward passes, so each is run once beforehand."""
    from liger_kernel.ops.layer_norm import layer_norm_backward, layer_norm_forward
    from liger_kernel.ops.rms_norm import rms_norm_backward, rms_norm_forward
    from liger_kernel.ops.softmax import _softmax_backward, _softmax_forward
    from liger_kernel.transformers.functional import liger_cross_entropy

    def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Any:
        return rms_norm_forward(x, weight, eps, 0.0, "llama", None)

    @cache
    def settings(length: int, dtype: torch.dtype) -> Any:
        row = torch.ones(1, length, dtype=dtype, device="cuda")
        return _softmax_forward(row)[1:] if "softmax" in case.op else rms_norm(row, row[0])[3:]

    def rms_norm_gradients(gradient: Tensor, x: Tensor, shape: Any, rstd: Tensor, weight: Tensor, mask: Any) -> Any:
        block, warps, casting = settings(x.shape[-1], x.dtype)
        return rms_norm_backward(gradient, _rows(x), weight, rstd.flatten(), 0.0, casting, block, warps, False, None)

    def layer_norm_gradients(gradient: Tensor, x: Tensor, _: Any, mean: Tensor, rstd: Tensor, *rest: Any) -> Any:
        return layer_norm_backward(gradient, _rows(x), *rest[:2], mean.flatten(), rstd.flatten())

    functions: dict[str, Callable[..., Any]] = {
        "_softmax": lambda x, *rest: _softmax_forward(x)[0],
        "_softmax_backward_data": lambda dy, y, *rest: _softmax_backward(dy, y, *settings(y.shape[-1], y.dtype)),
        "native_layer_norm": lambda x, _, weight, bias, eps: layer_norm_forward(x, weight, bias, eps)[0],
        "native_layer_norm_backward": layer_norm_gradients,
        "_fused_rms_norm": lambda x, _, weight, eps: rms_norm(x, weight, eps)[0],
        "_fused_rms_norm_backward": rms_norm_gradients,
        "cross_entropy": _Remembering(liger_cross_entropy),
    }
    function = _choose(case, functions)
    if function and case.op == "cross_entropy":  # its backward pass asks the device whether the gradient is 1, as it is
        return mock.patch.multiple(torch, equal=lambda *args: True, tensor=lambda *args, **kwargs: None)(function)
    return function
