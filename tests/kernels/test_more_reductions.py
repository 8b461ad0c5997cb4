"""`max`, `min`, `std`, `any`, `all`, `logsumexp`, `nansum`, `nanmean`, `prod`, `count_nonzero` and the norms."""

import math
from contextlib import nullcontext
from itertools import product

import torch

import torch_native
from examples import same_logprobs
from examples.transformer import build
from tests.support import GpuTest, OpTest, also_as_if_large, also_on_gpu, meta

half = torch.bfloat16
nan, inf = math.nan, math.inf
ALONG_A_DIM = ("max", "min", "std", "std_mean", "any", "all", "logsumexp", "nansum", "nanmean", "prod", "count_nonzero")


@also_as_if_large
@also_on_gpu
class Layouts(OpTest):
    def test_rows_columns_and_everything(self):
        x = (self.random(37, 1031) / 16 + 1).where(self.random(37, 1) < 1, 0)
        for name, args in product(ALONG_A_DIM, ((0,), (1,), ())):
            if args or name not in ("logsumexp", "prod"):
                with self.subTest(name, args=args):
                    self.assert_like_torch(name, x, *args)


@also_on_gpu
class Semantics(OpTest):
    def test_nans_infinities_zeros_and_ties(self):
        x = self.tensor(
            [[1, nan, 3, nan], [-inf] * 4, [2, inf, inf, 1], [-0.0, 0, -1, -1], [nan] * 4, [inf, -inf, 0, 1e-40]]
        )
        for name in set(ALONG_A_DIM) - {"std", "std_mean"}:
            with self.subTest(name):
                self.assert_like_torch(name, x, 1)
        self.assertTrue(torch_native.max(x, 1).values[3].signbit())

    def test_dtypes(self):
        for name, dtypes in {
            "max": (half, torch.int8, torch.bool, torch.float64),
            "any": (torch.uint8, torch.bool, torch.complex64),
            "logsumexp": (half, torch.int16, torch.float64),
            "nansum": (torch.int8, half),
            "nanmean": (torch.float16,),
            "prod": (torch.int8, torch.bool, torch.complex64),
            "count_nonzero": (torch.bool, torch.complex64),
            "std": (torch.complex64,),
        }.items():
            for dtype in dtypes:
                with self.subTest(name, dtype=dtype):
                    self.assert_like_torch(name, self.random(3, 5, dtype=dtype), 1)
        z = self.tensor([1 + 2j, complex(nan, 1), complex(1, nan), 3])
        self.assertEqual((torch_native.nansum(z).item(), torch_native.nanmean(z).item()), (4 + 2j, 2 + 1j))

    def test_empty_dims_and_errors(self):
        x = self.random(3, 0)
        for name in ("any", "all", "logsumexp", "nansum", "nanmean", "prod", "count_nonzero"):
            self.assert_like_torch(name, x, 1)
            self.assert_refused_like_torch(name, x, 2)
        for call in (("max", x), ("min", x, 1), ("prod", x, (0, 1)), ("nanmean", x.int()), ("vector_norm", x, -3)):
            self.assert_refused_like_torch(*call)
        self.assert_like_torch("any", self.random(3), ())
        self.assert_like_torch("max", self.random(3), self.random(3))

    def test_out(self):
        x, out = self.random(3, 5), (self.random(0), self.random(3, dtype=torch.int64))
        for _ in range(2):
            torch.testing.assert_close(tuple(torch_native.min(x, 1, out=out)), tuple(x.min(1)))
        self.assertEqual(torch_native.any(x, 1, out=self.random(3, dtype=torch.uint8)).tolist(), [1] * 3)

    def test_norms_of_any_order(self):
        x = self.random(4, 33)
        x[0, 0] = 0
        for order, dtype in product((3, 0.5, -1.5), (torch.float32, torch.float64, torch.complex64)):
            self.assert_like_torch("vector_norm", x.to(dtype), order, 1)
        self.assertEqual(torch_native.vector_norm(self.tensor([-1e30]), 3).item(), self.tensor(1e30).item())

    def test_enable_takes_them_over(self):
        x = self.random(3, 5)
        for name in set(ALONG_A_DIM) - {"nanmean"}:
            expected = getattr(torch, name)(x, 1)
            torch_native.report(reset=True)
            with torch_native.enabled():
                actual = getattr(torch, name)(x, 1)
            self.assertEqual(torch_native.report().served, {name: 1})
            torch.testing.assert_close(actual, expected)


@also_on_gpu
class Lists(OpTest):
    def check(self, tensors, *args):
        expected = [torch.linalg.vector_norm(each.double(), *args).to(each.dtype) for each in tensors]
        for context in (nullcontext(), self.only_replays()):
            with context:
                actual = torch_native.foreach_norm(tensors, *args)
            torch.testing.assert_close(actual, tuple(expected))

    def test_empty_strided_unaligned_and_mixed_tensors(self):
        x = self.random(70, 300)
        tensors = [x, x.T, x[:, ::2], x.flatten()[1:], x[:0], x[0, 0], x[:1].expand(3, 300), x.to(half), x.double()]
        for order in (2, 1, 3):
            self.check(tensors, order)
        self.check([x, x[3:]], inf)
        self.check([x[:0]])
        self.assert_refused_like_torch("foreach_norm", [x, x[:0]], inf)
        self.assert_refused_like_torch("foreach_norm", [x.int()])

    def test_thousands_of_tensors_take_a_few_launches(self):
        self.assertEqual(len(torch_native.explain("foreach_norm", [meta(4096)] * 2000).plan.launches), 8)
        self.check(list(self.random(1100 * 20).split(20)))

    def test_clip_grad_norm(self):
        parameters = [self.random(*shape).requires_grad_() for shape in ((9000,), (3, 5), (7,))]
        for each in parameters:
            each.grad = each.detach().clone()
        expected = torch.cat([each.grad.flatten() for each in parameters]).norm()
        torch_native.report(reset=True)
        with torch_native.enabled():
            totals = [torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True) for _ in range(2)]
        self.assertEqual(torch_native.report().served["foreach_norm"], 2)
        torch.testing.assert_close(totals, [expected, torch.ones_like(expected)])


@also_on_gpu
class LogProbabilities(OpTest):
    def test_the_recipe_computes_what_the_model_does(self):
        model, tokens = build(1, 32, self.device).float(), torch.randint(500, (3, 5), device=self.device)
        expected = same_logprobs.log_probabilities(model, tokens, False, False, False)
        torch.testing.assert_close(same_logprobs.log_probabilities(model, tokens, ours=False), expected)


class LogProbabilitiesOnDevice(GpuTest):
    def test_no_position_changes_with_the_batch(self):
        model, tokens = build(3, 2048, "cuda"), torch.randint(32768, (200, 25), device="cuda")
        self.assertEqual(same_logprobs.changed_positions(model, tokens, (2, 7, 32, 200)), 0)
