"""Softmax and cross-entropy: special values, options and errors."""

import math
from itertools import product

import torch
from torch.nn import functional

import torch_native
from tests.row_support import RowTest, with_gradients
from tests.support import GpuTest, also_on_gpu

NAMES = ("softmax", "log_softmax")
half = torch.bfloat16


@also_on_gpu
class Softmax(RowTest):
    def test_special_values(self):
        for name, length in product(NAMES, (49, 2304, 40001)):
            x = self.random(6, length)
            x[0, : length - 3], x[1], x[2, 5], x[3, -1], x[4] = -math.inf, -math.inf, math.nan, math.inf, -3.4028234e38
            actual = getattr(torch_native, name)(x, 1)
            torch.testing.assert_close(actual, getattr(torch, name)(x.double(), 1).float(), equal_nan=True)
            self.assertEqual(actual.isnan().all(1).tolist(), [False, True, True, True, False, False])

    def test_the_safe_softmax_of_nothing_but_minus_infinity_is_zero(self):
        x = self.random(3, 49)
        x[0], x[1, 0] = -math.inf, math.nan
        expected = torch.ops.aten._safe_softmax(x, 1)
        torch_native.report(reset=True)
        with torch_native.enabled():
            actual = torch.ops.aten._safe_softmax(x, 1)
        torch.testing.assert_close(actual, expected, equal_nan=True)
        self.assertEqual(torch_native.report().served, {"safe_softmax": 1})

    def test_equal_large_logits(self):
        for length in (1, 49, 2304):
            x = torch.full((2, length), 1e7, device=self.device)
            self.assertTrue(torch.equal(torch_native.log_softmax(x, 1), torch.full_like(x, -math.log(length))))

    def test_a_confident_row_keeps_its_small_values(self):
        x = self.tensor([[0.0, -9.0, -95.0, -200.0]])
        torch.testing.assert_close(torch_native.log_softmax(x, 1), x.log_softmax(1), rtol=1e-6, atol=0)
        self.assertGreater(torch_native.softmax(x, 1)[0, 2].item(), 0)

    def test_dtype_casts_first_and_the_gradient_has_the_inputs(self):
        x = self.random(5, 64, dtype=half)
        result, gradient = self.assert_accurate("softmax", x, 1, dtype=torch.float32)
        self.assertEqual((result.dtype, gradient.dtype), (torch.float32, half))
        for x, dtype in ((self.random(5, 64) * 30, half), (self.random(5, 64, dtype=torch.int32), torch.float32)):
            torch.testing.assert_close(
                torch_native.log_softmax(x, 1, dtype), x.to(dtype).double().log_softmax(1).to(dtype)
            )

    def test_empty_and_0_d(self):
        for shape in ((0, 49), (3, 0), ()):
            self.assert_accurate("softmax", self.random(*shape), -1)

    def test_an_implicit_dim_goes_to_torch_which_warns_each_time(self):
        x = self.random(5, 64)
        self.assertIn("deprecated", torch_native.explain("softmax", x).reason)
        for requires_grad in (False, False, True, True):
            with self.assertWarnsRegex(UserWarning, "Implicit dim"):
                actual = torch_native.softmax(x.requires_grad_(requires_grad))
            self.assert_same_bits(actual.detach(), x.detach().softmax(1))

    def test_errors(self):
        x = self.random(5, 64)
        for args in ((x, 2), (x, -3), (x, 1.0), (x, (0, 1)), (x.long(), 1), (x.cfloat(), 1), (x, 1, 3, torch.int32)):
            self.assert_refused("softmax", *args)


@also_on_gpu
class CrossEntropy(RowTest):
    def test_options(self):
        x, weight = self.random(9, 49), self.random(49).abs()
        target = self.tensor([3, 48, 0, 3, 7, 7, 1, 20, 3])
        for reduction, weights, smoothing in product(("none", "mean", "sum"), ((), (weight,)), (0, 0.2)):
            with self.subTest(reduction=reduction, weights=len(weights), smoothing=smoothing):
                options = {"reduction": reduction, "label_smoothing": smoothing, "ignore_index": 3}
                self.assert_accurate("cross_entropy", x, target, *weights, **options)

    def test_extra_dims_strided_targets_and_a_single_row(self):
        target = torch.randint(5, (6, 8, 3), device=self.device)[:, ::2].permute(2, 1, 0)
        target[0, 0] = -100
        self.assert_accurate("cross_entropy", self.random(3, 5, 4, 6), target, reduction="none")
        self.assert_accurate("cross_entropy", self.random(49), self.tensor(4))
        self.assert_accurate("cross_entropy", self.random(2, 49), self.tensor([4, 48], torch.uint8))

    def test_with_no_row_that_counts_the_mean_is_nan_and_the_gradient_zero(self):
        for rows in (0, 3):
            loss, gradient = self.assert_accurate(
                "cross_entropy", self.random(rows, 49), self.tensor([-100] * rows, torch.int64)
            )
            self.assertTrue(loss.isnan() and not gradient.any())

    def test_large_and_masked_logits(self):
        x = self.random(3, 49) + 1e7
        x[0, 10:] = -math.inf
        self.assert_accurate("cross_entropy", x, self.tensor([1, 2, 3]))

    def test_a_mean_sums_in_float32(self):
        x = torch.zeros(40000, 8, dtype=torch.float16, device=self.device)
        loss = torch_native.cross_entropy(x, torch.zeros(40000, dtype=torch.int64, device=self.device))
        self.assertEqual(loss.item(), self.tensor(math.log(8), torch.float16).item())

    def test_enable_fuses_torchs_function_and_saves_no_log_probabilities(self):
        x, target, saved = self.random(9, 49).requires_grad_(), torch.arange(9, device=self.device), []
        expected = with_gradients(functional.cross_entropy, (x, target), {}, torch.ones(()))
        torch_native.report(reset=True)
        with (
            torch_native.enabled(),
            torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each),
        ):
            loss = torch.nn.CrossEntropyLoss()(x, target)
            with torch.inference_mode():
                self.assert_same_bits(functional.cross_entropy(x.clone(), target), loss.detach())
        self.assertEqual(torch_native.report().served, {"cross_entropy": 2})
        self.assertEqual([each.data_ptr() for each in saved if each.numel() > 9], [x.data_ptr()])
        torch.testing.assert_close([loss, *torch.autograd.grad(loss, x)], expected)

    def test_probabilities_take_torchs_route_even_in_strict_mode(self):
        x, target = self.random(9, 49), self.random(9, 49).softmax(1)
        expected = with_gradients(functional.cross_entropy, (x, target), {})
        torch.testing.assert_close(with_gradients(torch_native.cross_entropy, (x, target), {}), expected)
        with torch_native.enabled():
            torch.testing.assert_close(with_gradients(functional.cross_entropy, (x, target), {}), expected)

    def test_deprecated_arguments_go_to_torch(self):
        x, target = self.random(9, 49), torch.arange(9, device=self.device)
        for options in ({"size_average": False}, {"reduce": False}, {"reduce": True, "reduction": "sum"}):
            self.assertIn("deprecated", torch_native.explain("cross_entropy", x, target, **options).reason)
            with self.assertWarnsRegex(UserWarning, "size_average"):
                actual = torch_native.cross_entropy(x, target, **options)
            with self.assertWarns(UserWarning):
                torch.testing.assert_close(actual, functional.cross_entropy(x, target, **options))

    def test_errors(self):
        x, target, weight = self.random(9, 49), torch.arange(9, device=self.device), self.random(49)
        for args in (
            (x, target[1:]),
            (x, target.int()),
            (x, target[:, None]),
            (x.long(), target),
            (x[0, 0], target[0]),
        ):
            self.assert_refused("cross_entropy", *args)
        for bad in (weight[1:], weight.double(), weight.clone().requires_grad_()):
            self.assert_refused("cross_entropy", x.requires_grad_(), target, bad)
        for options in ({"reduction": "most"}, {"label_smoothing": 1.5}, {"ignore_index": 0.5}):
            self.assert_refused("cross_entropy", x, target, **options)


class LossOnDevice(RowTest, GpuTest):
    def test_it_takes_the_memory_of_the_gradient_and_one_percent(self):
        for shape in ((4096, 1000), (1024, 50257)):
            x, target = self.arguments(
                "cross_entropy", torch.randn(shape, dtype=half, device="cuda", requires_grad=True)
            )
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_stats()["requested_bytes.all.current"]
            with torch_native.enabled():
                functional.cross_entropy(x, target).backward()
            extra = (torch.cuda.memory_stats()["requested_bytes.all.peak"] - before) / x.nbytes
            print("memory of the loss over its gradient", shape, extra)
            self.assertLess(extra, 1.01)

    def test_it_never_waits_for_the_device(self):
        arguments = self.arguments("cross_entropy", self.random(9, 49).requires_grad_())
        self.addCleanup(torch.cuda.set_sync_debug_mode, "default")
        torch.cuda.set_sync_debug_mode("error")
        torch_native.cross_entropy(*arguments).backward()
        self.assertIsNotNone(arguments[0].grad)

    def test_half_to_float(self):
        arguments = self.random(5, 64, dtype=torch.float16), 1
        expected = with_gradients(functional.softmax, arguments, {"dtype": torch.float32})
        with torch_native.enabled():
            torch.testing.assert_close(
                with_gradients(functional.softmax, arguments, {"dtype": torch.float32}), expected
            )
