"""A fused function is the function as written: on special values, on dims of size 1, and where results go unused."""

import math
import os
import warnings
from collections import Counter
from unittest import mock

import torch
from hypothesis import given, strategies

from tests import random_functions
from tests.support import OpTest, also_on_gpu, seeded
from torch_native import fuse


class LoweringTest(OpTest):
    def assert_exact(self, function, *args):
        torch.testing.assert_close(fuse(function)(*args), function(*args), rtol=0, atol=0, equal_nan=True)

    def assert_exact_as_written(self, function, *args):
        with mock.patch.dict(os.environ, TORCH_NATIVE_STRICT="0"), warnings.catch_warnings(action="ignore"):
            self.assert_exact(function, *args)


@also_on_gpu
class UnusedResults(LoweringTest):
    def check(self, function, *args):
        """Only the first result gets a gradient."""

        def gradients(function):
            leaves = [x.detach().requires_grad_() for x in args]
            return torch.autograd.grad(function(*leaves)[0].sum(), leaves, allow_unused=True)

        actual = gradients(fuse(function))
        torch.testing.assert_close(actual, gradients(function))
        return actual

    def test_an_infinite_slope_behind_one_poisons_nothing(self):
        zeros = self.random(3, 8) * 0
        self.assertTrue((self.check(lambda a: (a * 2, a.square().sum(-1).sqrt()), zeros)[0] == 2).all())
        self.check(lambda a: (a * 2, a.sqrt().floor()), zeros)
        self.check(lambda a: (a * 2, a.sqrt() ** 0), zeros)
        self.check(lambda a: torch.var_mean(a, -1)[::-1], zeros[:, :1])

    def test_an_entropy_that_is_only_logged(self):
        def policy(logits):
            log_probabilities = logits.log_softmax(-1)
            return log_probabilities.amax(-1), -(log_probabilities.exp() * log_probabilities).sum(-1)

        logits = self.random(3, 8)
        logits[:, 2] = -math.inf
        self.assertTrue(self.check(policy, logits)[0].isfinite().all())

    def test_an_input_that_feeds_only_one_gets_none(self):
        x, weight = self.random(3, 8), self.random(8)
        self.assertIsNone(self.check(lambda x, weight: (x.exp(), x * weight), x, weight)[1])
        self.check(lambda x, weight: (x * weight, (x * weight.log()).sum()), x, weight)


@also_on_gpu
class Totals(LoweringTest):
    def test_a_step_after_a_total_is_applied_once(self):
        x = torch.full((10, 4), 0.21, device=self.device)
        self.assertEqual(fuse(lambda x: x.sum().long())(x).item(), 8)
        self.assert_exact(lambda x: (x.sum().bool(), x.mean() > 0.2, x.sum().floor()), x)

    def test_a_factor_is_not_distributed_over_the_rows(self):
        x = self.tensor([[3.0, 1.0], [-1.0, 0.0], [0.0, 0.0]])
        self.assert_exact(lambda x: x.sum() * math.inf, x)
        self.assert_exact(lambda x, count: x.sum() / count, x, self.tensor(0))
        self.assert_exact(lambda x: (x * 20000).sum() / 4, x.abs().half())  # which overflows

    def test_a_step_after_a_sum_over_some_rows(self):
        x = torch.full((2, 5, 4), 0.21, device=self.device)
        self.assert_exact_as_written(lambda x: x.sum((1, 2)).long().sum(), x)


@also_on_gpu
class ExactFunctions(LoweringTest):
    def test_powers_of_two_and_ten(self):
        for dtype, least, most in ((torch.float32, -149, 127), (torch.float64, -1074, 1023)):
            exponents = self.tensor(list(range(least, most + 1)), dtype)
            powers = self.tensor([2.0**each for each in range(least, most + 1)], dtype)
            self.assertTrue(torch.equal(fuse(lambda x: x.log2())(powers), exponents))
            self.assertTrue(torch.equal(fuse(lambda x: x.exp2())(exponents), powers))
            tens = self.tensor([10.0**each for each in range(23)], dtype)
            self.assertEqual(fuse(lambda x: x.log10())(tens).tolist(), list(range(23)))

    def test_the_exponential_is_right_in_all_but_its_last_bit(self):
        x = torch.cat(
            [torch.linspace(-87, 88.5, 2041), torch.tensor([-100, -104, -1e30, 89, 1e30, -math.inf, math.inf])]
        )
        actual = fuse(lambda x: x.exp())(x.to(self.device)).cpu()
        torch.testing.assert_close(actual, x.double().exp().float(), rtol=2.5e-7, atol=2e-45)

    def test_a_quotient_has_torchs_bits_however_it_is_computed(self):
        specials = [0.0, -0.0, math.inf, -math.inf, math.nan, 1e-39, 3e38]
        for dtype in (torch.float32, torch.bfloat16):
            x = torch.cat([self.random(64, 57), self.tensor(specials).expand(64, 7)], 1).to(dtype)
            divisors = torch.cat([self.random(57), self.tensor(specials)]).to(dtype)[:, None].repeat(1, 64)
            actual = fuse(lambda x, y: x / y.amax(-1, keepdim=True))(x, divisors)
            expected = x / divisors
            is_tiny = (torch.minimum(expected.abs(), x.abs()) < 1e-30) & (expected != 0)
            torch.testing.assert_close(actual, expected, rtol=2**-22, atol=2e-45, equal_nan=True)
            torch.testing.assert_close(actual[~is_tiny], expected[~is_tiny], rtol=0, atol=0, equal_nan=True)
            self.assertTrue(torch.equal(actual[expected == 0].signbit(), expected[expected == 0].signbit()))

    def test_steps_on_pairs_of_halves_have_torchs_bits(self):
        def function(x, y):
            return x + y, x - y, x * y, torch.maximum(x, y), torch.minimum(x, -y), (x * y).abs().relu()

        for dtype in (torch.bfloat16, torch.float16):
            x = torch.arange(0, 1 << 16, 13, device=self.device)[:4096].short().view(dtype)
            for y in (x.flip(0), x.roll(5), x[1:].repeat(2)[:4096]):
                self.assert_exact(function, x, y)
                self.assert_exact(function, x[::2][:35], y[:35])

    def test_integer_powers(self):
        self.assert_exact(lambda x: (x**17, x**40), self.tensor([7, -3, 0, 1]))
        self.assertEqual(fuse(lambda x: x**20)(self.tensor([2.0, -2.0])).tolist(), [2**20, 2**20])
        self.assertEqual(fuse(lambda x: x**17)(self.tensor([7, -7], torch.float64)).tolist(), [7**17, -(7**17)])

    def test_powers_of_special_values(self):
        x = self.tensor([-math.inf, -4, -1, -0.0, 0, 1, math.inf, math.nan])
        for exponent in (1.5, -1.5, 0.5, -0.5, 0.3, -3, 4097, math.inf, -math.inf, math.nan):
            with self.subTest(exponent):
                actual = fuse(lambda x, exponent: x**exponent)(x, exponent)
                torch.testing.assert_close(actual, x**exponent, equal_nan=True)


@also_on_gpu
class Picks(LoweringTest):
    def test_a_scatter_writes_the_first_column_of_a_wide_source(self):
        x, source, index = self.random(3, 8), self.random(3, 8), self.tensor([[5], [0], [7]])
        self.assert_exact(lambda x, i, y: (x.scatter(-1, i, y), x.scatter_add(-1, i, y * 2)), x, index, source)

    def test_rows_of_one_element(self):
        x, index = self.random(3, 1), self.tensor([[0], [0], [0]])
        self.assert_exact(lambda x, i: (x.gather(-1, i), x.scatter_add(-1, i, x).squeeze(-1)), x, index)
        self.assert_exact(lambda x: x.norm(dim=-1), x)
        self.assert_exact(lambda x, count: x.sum() / count, x.round(), self.tensor(4.0))

    def test_a_dim_of_size_1_is_squeezed_and_seen(self):
        self.assert_exact(lambda x: x.amax(-1).squeeze(1), self.random(4, 1, 16))
        self.assert_exact(lambda x: x * (3 if len(x) == 1 else 5), self.random(1, 16))


@also_on_gpu
class Numbers(LoweringTest):
    def test_one_beside_a_float64_that_no_argument_has(self):
        self.assert_exact(lambda x: x.double() + 0.1, self.random(3, 8))

    def test_one_that_its_dtype_cannot_hold(self):
        x = self.tensor([[-5, 0, 7]], torch.int32)
        self.assert_exact_as_written(lambda x: x > 2**40, x)
        self.assert_exact_as_written(lambda x: x.to(torch.uint8) == -5, x)
        with warnings.catch_warnings(action="ignore"), self.assertRaisesRegex(RuntimeError, "without overflow"):
            fuse(lambda x: x.masked_fill(x > 0, -1e9))(x.half())


@also_on_gpu
class RandomFunctions(OpTest):
    def test_values_shapes_dtypes_and_gradients(self):
        outcomes = Counter()

        @seeded(40)
        @given(strategies.integers(0, 2**32))
        def check(seed):
            outcomes[random_functions.check(seed, self.device)] += 1

        check()
        self.assertGreater(outcomes["fused"], 20)
