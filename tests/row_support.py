"""What the tests of row programs share: a call with its gradients, held against float64."""

import torch
from torch.nn import functional

import torch_native
from tests.support import TORCH_ERRORS, OpTest

NORMS = ("layer_norm", "rms_norm")
ROW_OPS = ("softmax", "log_softmax", *NORMS, "cross_entropy")


def is_float(argument):
    return isinstance(argument, torch.Tensor) and argument.is_floating_point()


def with_gradients(function, args, kwargs, gradient=None):
    """The result, and the gradient of each float argument but a loss's class weights."""
    count = 1 if function.__name__ == "cross_entropy" else len(args)
    args = [each.detach().requires_grad_(at < count) if is_float(each) else each for at, each in enumerate(args)]
    result = function(*args, **kwargs)
    if gradient is None:
        gradient = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    leaves = [each for each in args[:count] if is_float(each)]
    return [result.detach(), *torch.autograd.grad(result, leaves, gradient.to(result))]


class RowTest(OpTest):
    def arguments(self, name, x):
        """A usual call along the last dim."""
        length = x.shape[-1]
        if name == "cross_entropy":
            return x, torch.randint(length, x.shape[:-1], device=self.device)
        weights = [self.random(length, dtype=x.dtype) for _ in range(2 if name == "layer_norm" else 1)]
        return (x, (length,), *weights, 1e-5) if name in NORMS else (x, -1)

    def assert_accurate(self, name, *args, gradient=None, **kwargs):
        """Our result and gradients have torch's shapes and dtypes, and are within a few roundings of float64's."""
        reference = getattr(functional, name)
        actual = with_gradients(getattr(torch_native, name), args, kwargs, gradient)
        self.assert_same_kind(actual[0], reference(*args, **kwargs), strides=name != "rms_norm")
        wide = [each.double() if is_float(each) else each for each in args]
        exact = with_gradients(
            reference, wide, {key: value for key, value in kwargs.items() if key != "dtype"}, gradient
        )
        for ours, wanted in zip(actual, exact, strict=True):
            epsilon = max(torch.finfo(ours.dtype).eps, torch.finfo(actual[0].dtype).eps)
            tolerance = 2 * epsilon + 30 * min(epsilon, 2**-23)
            scale = wanted.nan_to_num(0, 0, 0).abs().max().item() if wanted.numel() else 0
            scale = max(scale, 1) if args[0].dim() and args[0].shape[-1] < 8 else scale  # so few values can cancel
            torch.testing.assert_close(ours.double(), wanted, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
        return actual

    def assert_refused(self, name, *args, **kwargs):
        with self.assertRaises(TORCH_ERRORS) as expected:
            getattr(functional, name)(*args, **kwargs)
        with self.assertRaises(type(expected.exception)) as caught:
            getattr(torch_native, name)(*args, **kwargs)
        self.assertNotIsInstance(caught.exception, torch_native.StrictError)
