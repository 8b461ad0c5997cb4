"""The built-in reductions other than sum and mean."""

import math
import warnings

import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_native
from tests import strategies
from tests.support import OpTest, also_as_if_large, also_on_gpu, seeded

EXTREMES = ("amax", "amin", "aminmax", "argmax", "argmin")
MOMENTS = ("var", "var_mean", "vector_norm")


@also_as_if_large
@also_on_gpu
class Statistics(OpTest):
    def test_variance_of_many_short_columns(self):
        for length in (20, 23):
            self.assert_like_torch("var_mean", self.random(length, 9001, dtype=torch.float16), 0)

    def test_rows_columns_and_everything(self):
        for name in EXTREMES + MOMENTS:
            for shape, dim in (((5, 777), 1), ((300, 24), 0), ((600, 1024), None)):
                with self.subTest(name, dim=dim):
                    self.assert_like_torch(name, self.random(*shape, dtype=torch.bfloat16), dim=dim)

    def test_dtypes(self):
        for name in ("aminmax", "argmin", "var_mean", "vector_norm"):
            for dtype in (
                torch.float16,
                torch.float64,
                torch.uint8,
                torch.int8,
                torch.int64,
                torch.bool,
                torch.complex64,
            ):
                with self.subTest(name, dtype=dtype):
                    x, is_inexact = self.random(4, 64, dtype=dtype), dtype.is_floating_point or dtype.is_complex
                    if name in MOMENTS and not is_inexact:
                        self.assert_refused_like_torch(name, x, dim=1)
                    elif name in EXTREMES and (dtype.is_complex or (name, dtype) == ("argmin", torch.bool)):
                        self.assertRaises((RuntimeError, TypeError), getattr(torch_native, name), x, dim=1)
                        self.assertIn("no order", torch_native.explain(name, x, dim=1).reason)
                    else:
                        self.assert_like_torch(name, x, dim=1)

    def test_nans_ties_and_infinities(self):
        nan, inf = math.nan, math.inf
        rows = [
            [1, nan, 3, -nan],
            [2, 5, 5, 2],
            [-inf] * 4,
            [inf] * 4,
            [-0.0, 0.0, -0.0, 0.0],
            [0.0, -0.0, 0, 0],
            [inf, -inf, -nan, 0],
        ]
        for dtype in (torch.float32, torch.float64):
            for name in EXTREMES:
                with self.subTest(name, dtype=dtype):
                    self.assert_like_torch(name, self.tensor(rows, dtype), dim=1)
        for extreme in (-(2**63), 2**63 - 1):
            self.assert_like_torch("argmin", self.tensor([[extreme] * 64]), dim=1)

    def test_ties_go_to_the_first_in_logical_order(self):
        x = torch.zeros(300, 1000, device=self.device)
        x[7, 900] = x[200, 3] = x[299, 3] = 1
        self.assertEqual(torch_native.argmax(x).item(), 7 * 1000 + 900)
        self.assertEqual(torch_native.argmax(x.T).item(), 3 * 300 + 200)
        self.assertEqual(torch_native.argmax(x, 0)[3].item(), 200)

    def test_empty_dims(self):
        for name in EXTREMES + MOMENTS:
            for dim in (0, 1, None):
                with self.subTest(name, dim=dim), warnings.catch_warnings(action="ignore"):
                    is_valid = self.compare_with_torch(name, self.random(0, 3), dim=dim)
                    self.assertEqual(is_valid, name in MOMENTS or dim == 1)
        self.assert_refused_like_torch("vector_norm", self.random(0, 3), math.inf, 0)

    def test_variance_signatures(self):
        x = self.random(4, 64)
        for name in ("var", "var_mean"):
            for args, kwargs in (
                ((False,), {}),
                ((), {"unbiased": False}),
                ((1, False, True), {}),
                ((1,), {"correction": 2.5}),
                ((1,), {"correction": -1}),
            ):
                self.assert_like_torch(name, x, *args, **kwargs)
            self.assert_refused_like_torch(name, x, 1, True, correction=1)
            self.assert_refused_like_torch(name, x, 1, correction=[1])

    def test_variance_of_one_element_or_an_infinity_is_nan(self):
        with self.assertWarnsRegex(UserWarning, "degrees of freedom"):
            self.assertTrue(torch_native.var(self.tensor([3.0])).isnan())
        self.assertTrue(torch_native.var(self.tensor([math.inf]), correction=0).isnan())
        self.assertTrue(torch_native.var(self.tensor([1, math.inf, 2])).isnan())

    def test_no_degrees_of_freedom_are_warned_of_at_every_call(self):
        for x, options in ((self.random(0, 3), {}), (self.random(3, 0), {}), (self.random(2, 3), {"correction": 3})):
            for function in (torch.var, torch_native.var, torch_native.var, torch_native.var_mean):
                with self.assertWarnsRegex(UserWarning, "degrees of freedom"):
                    function(x, 1, **options)

    def test_the_mean_beside_a_variance_keeps_an_infinity(self):
        inf = math.inf
        for dtype in (torch.float32, torch.float64, torch.complex64):
            for length in (2, 5, 300, 20000):
                x = self.random(5, length, dtype=dtype)
                x[0, -1], x[1, 0], x[2, 0], x[2, 1], x[3], x[4, 0] = inf, -inf, inf, -inf, inf, math.nan
                for variance, mean in (torch_native.var_mean(x, 1), torch_native.var_mean(x.T.contiguous(), 0)):
                    self.assertEqual(str(mean.real.tolist()), "[inf, -inf, nan, inf, nan]")
                    self.assertTrue(variance.isnan().all())

    def test_every_op_on_one_special_value_and_on_pairs(self):
        values = [0.0, -0.0, 1.0, -3e20, 1e-30, 1e-45, math.inf, -math.inf, math.nan]
        singles = self.tensor(values)[:, None]
        pairs = self.tensor([[a, b] for a in values for b in values if abs(a) != 3e20 and abs(b) != 3e20])
        calls = [(name, {}) for name in ("sum", "mean", *EXTREMES)] + [("var", {"correction": 0})]
        calls += [("vector_norm", {"ord": order}) for order in (0, 1, 2, math.inf, -math.inf)]
        for name, options in calls:
            with self.subTest(name, **options):
                self.assert_like_torch(name, singles, dim=1, **options)
                self.assert_like_torch(name, pairs, dim=1, **options)
        self.assert_same_bits(torch_native.vector_norm(singles[3:6], dim=1), singles[3:6, 0].abs())
        self.assert_like_torch("vector_norm", self.tensor([[complex(math.inf, math.nan), 1]]), dim=1)
        self.assert_like_torch("vector_norm", self.tensor([[3e20j], [1e-30]]), dim=1)

    def test_tied_zeros_have_a_fixed_sign(self):
        zeros = self.tensor([[0.0, -0.0], [-0.0, 0.0]])
        self.assertEqual(
            str((torch_native.amax(zeros, 1).tolist(), torch_native.amin(zeros, 1).tolist())),
            "([0.0, 0.0], [-0.0, -0.0])",
        )

    def test_variance_survives_a_large_mean(self):
        x = self.random(3, 5000) + 1e4
        torch.testing.assert_close(torch_native.var(x, 1).double(), x.double().var(1), rtol=1e-3, atol=0)
        self.assertEqual(torch_native.var(self.tensor([1e30] * 5)).item(), 0)

    def test_norm_orders_and_dtype(self):
        for order in (0, 1, 2, 2.0, math.inf, -math.inf):
            self.assert_like_torch("vector_norm", self.random(4, 64).relu(), order, 1)
        self.assert_like_torch("vector_norm", self.random(4, 64, dtype=torch.complex64) * 1e30, math.inf, 1)
        self.assert_like_torch("vector_norm", self.random(4, 64, dtype=torch.bfloat16), dtype=torch.float32)
        self.assert_refused_like_torch("vector_norm", self.random(4, 64), dtype=torch.float16)

    def test_derivatives_that_look_for_the_result_among_the_elements(self):
        real, complex = self.random(60, 5), self.random(60, 5, dtype=torch.complex64)
        complex[0] = self.tensor([0.1 + 0.2j, 0, 0, 0, 0])
        functions = [lambda x, order=order: torch.linalg.vector_norm(x, order, 1) for order in (math.inf, -math.inf)]
        functions.append(lambda x: torch._foreach_norm([x[0], x[1]], math.inf)[0])
        of_real = [lambda x: x.amax(1), lambda x: x.amin(1), torch.max, torch.min, *functions]
        for function, x in (*((each, real) for each in of_real), *((each, complex) for each in functions)):
            expected = torch.autograd.grad(function(x.requires_grad_()).sum(), x)
            with torch_native.enabled():
                torch.testing.assert_close(torch.autograd.grad(function(x).sum(), x), expected)

    def test_two_outs_with_their_own_strides(self):
        x, low, high = self.random(5, 16), self.random(16), self.random(32)[::2]
        result = torch_native.aminmax(x, dim=0, out=(low, high))
        self.assertIs(result.max, high)
        torch.testing.assert_close((low, high), tuple(x.aminmax(dim=0)))
        self.assert_refused_like_torch("argmax", x, 0, out=low)

    def test_two_outs_that_would_grow_into_each_other_go_to_torch(self):
        x, whole = self.random(5, 16), self.random(40)
        self.assertIn("overlap", torch_native.explain("aminmax", x, dim=0, out=(whole[:0], whole[8:8])).reason)
        self.assertIn("overlap", torch_native.explain("aminmax", x, dim=0, out=(whole[8:24], whole[:2])).reason)
        torch_native.aminmax(x, dim=0, out=(whole[:0], whole[16:16]))
        self.assert_same_bits(whole[:32], torch.cat(x.aminmax(dim=0)))

    def test_random_calls(self):
        @seeded(60)
        @given(st.data())
        def check(data):
            shape = data.draw(strategies.shapes())
            x = self.strided(*data.draw(strategies.layouts(shape)), torch.float32)
            name, dim = data.draw(st.sampled_from(["argmax", "var_mean"])), data.draw(strategies.dims(len(shape)))
            with warnings.catch_warnings(action="ignore"):
                self.compare_with_torch(
                    name,
                    x.round_() if name == "argmax" and 0 not in x.stride() else x,
                    dim=dim,
                    keepdim=data.draw(st.booleans()),
                )

        check()
