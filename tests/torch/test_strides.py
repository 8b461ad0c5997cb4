"""Under `enable()`, outputs and gradients have torch's strides, since the next op may branch on them."""

import os
from itertools import permutations, product
from unittest import mock

import torch
from torch.nn import functional

import torch_native
from tests.support import GpuTest, OpTest, also_on_gpu


def in_order(x, order):
    """With these dims from the outermost to the innermost."""
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


def channels_last(x):
    return in_order(x, (0, *range(2, x.dim()), 1)) if x.dim() > 1 else x


def group_norm(x, weight):
    return functional.group_norm(x, 1, weight.to(x.dtype), weight.to(x.dtype))


def batch_norm(x, weight):
    return functional.batch_norm(x, None, None, weight, weight, training=True)


def unweighted_batch_norm(x, weight):
    return functional.batch_norm(x, None, None, training=True)


def frozen_batch_norm(x, weight):
    return functional.batch_norm(x, weight.detach(), weight.detach().abs(), weight, weight)


def instance_norm(x, weight):
    return functional.instance_norm(x, None, None, weight, weight)


CHANNEL_NORMS = (group_norm, batch_norm, unweighted_batch_norm, frozen_batch_norm, instance_norm)
OTHER_OPS = (
    lambda x, weight: x.softmax(1),
    lambda x, weight: x.log_softmax(-1),
    lambda x, weight: torch.ops.aten._safe_softmax(x, 1),
    lambda x, weight: functional.layer_norm(x, x.shape[-1:]),
    lambda x, weight: functional.rms_norm(x, x.shape[-1:]),
    lambda x, weight: functional.cross_entropy(x, torch.zeros_like(x[:, 0], dtype=torch.int64), reduction="none"),
    lambda x, weight: x.sum(0, keepdim=True),
    lambda x, weight: x.var(-1, keepdim=True),
    lambda x, weight: x.logsumexp(-1, keepdim=True),
    lambda x, weight: x.norm(dim=-1, keepdim=True),
    lambda x, weight: x.max(0, keepdim=True).values,
    lambda x, weight: x.nansum(0, keepdim=True),
    lambda x, weight: x.flip(0),
    lambda x, weight: x.roll(1, 1),
    lambda x, weight: functional.pad(x, (1, 1)),
    lambda x, weight: torch.cat([x, x], 1),
    lambda x, weight: torch.stack([x, x], -2),
)


class StrideTest(OpTest):
    def assert_same_strides(self, function, x, lay_out_gradient):
        def run():
            leaf = x.detach().requires_grad_()
            y = function(leaf, weight)
            (gradient,) = torch.autograd.grad(y, leaf, lay_out_gradient(torch.ones_like(y).contiguous()))
            return y.stride(), gradient.stride()

        weight = self.random(x.shape[1]).requires_grad_()
        try:
            expected = run()
        except ValueError:  # a channel has one value
            return
        with torch_native.enabled():
            self.assertEqual(run(), expected, (x.shape, x.stride(), x.dtype, lay_out_gradient.__name__))


@also_on_gpu
class Strides(StrideTest):
    def test_a_pool_after_a_group_norm(self):
        x = channels_last(self.random(2, 64, 24, 24)).requires_grad_()
        gradient = self.random(*x.shape)

        def pooled():
            return torch.autograd.grad(functional.avg_pool2d(functional.group_norm(x, 1), 3, 1, 1), x, gradient)

        expected = pooled()
        with torch_native.enabled():
            torch.testing.assert_close(pooled(), expected)

    def test_a_vectorised_jacobian_of_a_group_norm(self):
        x = self.random(2, 4, 3, 3, dtype=torch.bfloat16)
        x = channels_last(x) if x.is_cuda else x  # on which the CPU's own raises

        def jacobian(norm, x):
            with torch.autocast("cuda", torch.bfloat16, enabled=x.is_cuda):
                return torch.autograd.functional.jacobian(lambda x: norm(x, 2), x, vectorize=True)

        self.enterContext(mock.patch.dict(os.environ, TORCH_NATIVE_STRICT="0"))  # batched gradients are torch's
        expected = jacobian(functional.group_norm, x)
        with torch_native.enabled():
            for actual in (jacobian(functional.group_norm, x), jacobian(torch_native.group_norm, x.contiguous())):
                torch.testing.assert_close(actual, expected, rtol=2e-2, atol=2e-2)

    def test_norms_over_channels(self):
        inputs = self.random(4, 8, 16).transpose(1, 2), channels_last(self.random(2, 8, 4, 4, dtype=torch.bfloat16))
        for norm, x, lay_out in product(CHANNEL_NORMS, inputs, (torch.Tensor.contiguous, channels_last)):
            with self.subTest(norm.__name__):
                self.assert_same_strides(norm, x, lay_out)


class EveryLayoutOnDevice(StrideTest, GpuTest):
    def inputs(self, dtype):
        for shape in ((4, 8), (4, 8, 2), (4, 8, 1), (2, 8, 4, 2), (4, 8, 1, 1), (2, 1, 4, 2), (1, 8, 4, 1)):
            x = self.random(*shape, dtype=dtype)
            yield from (in_order(x, order) for order in permutations(range(x.dim())))
        yield channels_last(self.random(2, 8, 2, 2, 2, dtype=dtype))
        yield channels_last(self.random(2, 16, 4, 2, dtype=dtype))[:, :8]
        yield self.random(2, 8, 4, 4, dtype=dtype)[..., ::2]
        yield self.random(2, 8, 1, 1, dtype=dtype).expand(2, 8, 4, 2)

    def check(self, function, dtype):
        for x, lay_out in product(self.inputs(dtype), (torch.Tensor.contiguous, channels_last)):
            with self.subTest(function.__name__, line=function.__code__.co_firstlineno):
                self.assert_same_strides(function, x, lay_out)

    def test_norms_over_channels_in_float32(self):
        for norm in CHANNEL_NORMS:
            self.check(norm, torch.float32)

    def test_norms_over_channels_under_autocast(self):
        with torch.autocast("cuda", torch.bfloat16):
            for norm in CHANNEL_NORMS:
                self.check(norm, torch.bfloat16)

    def test_row_ops(self):
        for function in OTHER_OPS[:6]:
            self.check(function, torch.float32)

    def test_reductions_and_copies(self):
        for function in OTHER_OPS[6:]:
            self.check(function, torch.float32)

    def test_a_group_norm_under_autocast_makes_one_copy_in_16_bits(self):
        x = channels_last(self.random(2, 64, 24, 24, dtype=torch.bfloat16)).requires_grad_()
        norm, gradient = torch.nn.GroupNorm(8, 64, device="cuda"), self.random(*x.shape)

        def run():
            with torch.autocast("cuda", torch.bfloat16):
                y = norm(x)
            return y, torch.autograd.grad(y, [x, *norm.parameters()], gradient)

        expected = run()
        torch_native.report(reset=True)
        with torch_native.enabled():
            actual = run()
        torch.testing.assert_close(actual, expected, rtol=1e-2, atol=1e-3)
        if expected[0].is_contiguous():
            self.assertEqual(torch_native.report().served, {"group_norm": 1, "copy_": 1})
            self.assertEqual(actual[0].grad_fn.name(), "torch_native::group_norm_backward", "its node is Python's")
