"""`linear_cross_entropy`, against the two calls that it stands for."""

import itertools
from dataclasses import replace
from unittest import mock

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.support import GpuTest, OpTest, also_on_gpu
from torch_native import StrictError, linear_cross_entropy
from torch_native.fusion import linear_loss
from torch_native.planning.host_tuning import HOST

CLASSES = 101


def as_written(x, linear_weight, target, linear_bias=None, softcap=None, weight=None, **options):
    logits = functional.linear(x, linear_weight, linear_bias)
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    weight = None if weight is None else weight.to(logits.dtype)
    losses = functional.cross_entropy(logits.view(-1, len(linear_weight)), target.flatten(), weight, **options)
    return losses.view(target.shape) if losses.dim() else losses


@also_on_gpu
class LinearLoss(OpTest):
    def setUp(self):
        super().setUp()
        in_threes = replace(HOST, logit_chunk_bytes=2048, logit_chunk_multiple=4)
        self.enterContext(mock.patch.object(linear_loss, "HOST", in_threes))
        self.chunks = self.enterContext(mock.patch.object(linear_loss, "_chunk", side_effect=linear_loss._chunk))
        self.layer = self.random(2, 5, 16), self.random(CLASSES, 16) / 4, self.random(CLASSES)
        self.target = torch.randint(CLASSES, (2, 5), device=self.device)
        self.target[0, 1] = -100

    def outcome(self, function, dtype=torch.float32, wanted=(True, True, True), scale=3, **options):
        x, weight, bias = (
            each.to(dtype, copy=True).requires_grad_(own) for each, own in zip(self.layer, wanted, strict=True)
        )
        loss = function(x, weight, self.target, linear_bias=bias, **options)
        tangent = scale + torch.arange(loss.numel(), device=self.device).view(loss.shape)
        with torch.autocast(self.device, enabled=False):
            (loss * tangent).sum().backward()
        return loss.detach(), x.grad, weight.grad, bias.grad

    def assert_as_written(self, **options):
        self.chunks.reset_mock()
        found, expected = (self.outcome(each, **options) for each in (linear_cross_entropy, as_written))
        self.assertGreater(self.chunks.call_count, 1)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, equal_nan=True)

    def test_each_reduction_with_no_option_and_with_all(self):
        everything = {"weight": self.random(CLASSES).abs(), "label_smoothing": 0.1, "softcap": 2.0}
        for reduction, options in itertools.product(("mean", "sum", "none"), ({}, everything)):
            self.assert_as_written(reduction=reduction, **options)

    def test_only_what_requires_a_gradient_gets_one(self):
        for wanted in ((True, False, False), (False, True, False), (False, False, True)):
            self.assert_as_written(wanted=wanted)

    def test_ignored_rows(self):
        self.target.fill_(7)
        self.assert_as_written(ignore_index=7)
        self.target[1] = 8
        self.assert_as_written(ignore_index=7, weight=self.random(CLASSES).abs())

    def test_16_bits_are_as_precise_as_torchs(self):
        for dtype, scale in ((torch.bfloat16, 1), (torch.float16, 1024)):
            self.layer = [each.to(dtype) for each in self.layer]
            exact = self.outcome(as_written, torch.float64, scale=scale)
            for is_autocast in (False, True):
                with torch.autocast(self.device, dtype, enabled=is_autocast):
                    own = torch.float32 if is_autocast else dtype
                    ours, theirs = (self.outcome(each, own, scale=scale) for each in (linear_cross_entropy, as_written))
                for found, eager, wanted in zip(ours, theirs, exact, strict=True):
                    self.assertEqual(found.dtype, eager.dtype)
                    self.assertLessEqual((found - wanted).norm(), 2 * (eager - wanted).norm() + 1e-6 * wanted.norm())

    def test_backward_twice_a_second_derivative_and_a_checkpoint(self):
        x, weight = (each.requires_grad_() for each in self.layer[:2])

        def derivatives(function):
            loss = function(x, weight, self.target)
            firsts = [torch.autograd.grad(loss * 2, x, retain_graph=True) for _ in range(2)]
            (first,) = torch.autograd.grad(loss, x, create_graph=True)
            again = checkpoint(function, x, weight, self.target, use_reentrant=False)
            return firsts, torch.autograd.grad(first.square().sum(), weight), torch.autograd.grad(again, weight)

        torch.testing.assert_close(derivatives(linear_cross_entropy), derivatives(as_written))

    def test_no_gradient_is_computed_under_no_grad(self):
        x, weight = (each.requires_grad_() for each in self.layer[:2])
        with torch.no_grad(), mock.patch.object(linear_loss, "_add_product", side_effect=AssertionError):
            torch.testing.assert_close(linear_cross_entropy(x, weight, self.target), as_written(x, weight, self.target))

    def test_one_row_no_rows_and_a_transform(self):
        x, weight, _ = self.layer
        for rows in ((0, 0), slice(0)):
            found, expected = (each(x[rows], weight, self.target[rows]) for each in (linear_cross_entropy, as_written))
            torch.testing.assert_close(found, expected, equal_nan=True)
        found, expected = (torch.func.grad(each)(x, weight, self.target) for each in (linear_cross_entropy, as_written))
        torch.testing.assert_close(found, expected)

    def test_bad_arguments(self):
        x, weight, _ = self.layer
        for error, arguments, options in (
            (ValueError, (x, weight, self.target.T), {}),
            (ValueError, (x, weight, self.target), {"reduction": "max"}),
            (ValueError, (x, weight, self.target), {"softcap": 0}),
            (RuntimeError, (x, weight[:, :3], self.target), {}),
            (RuntimeError, (x, weight.double(), self.target), {}),
            (RuntimeError, (x, weight, self.target.float()), {}),
            (RuntimeError, (x, weight, self.target), {"weight": weight[0]}),
        ):
            with self.assertRaises(error) as caught:
                linear_cross_entropy(*arguments, **options)
            self.assertNotIsInstance(caught.exception, StrictError)


class Memory(GpuTest):
    def test_it_never_holds_all_logits(self):
        x = self.random(32768, 64, dtype=torch.bfloat16).requires_grad_()
        weight = self.random(50257, 64, dtype=torch.bfloat16).requires_grad_()
        target = torch.randint(len(weight), x.shape[:1], device="cuda")
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        linear_cross_entropy(x, weight, target).backward()
        self.assertLess(torch.cuda.max_memory_allocated() - before, 2.5 * HOST.logit_chunk_bytes)
