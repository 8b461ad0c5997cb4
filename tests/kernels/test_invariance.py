"""A contiguous row's bits depend on its values, its length and its dtype alone."""

from dataclasses import replace
from functools import partial

import torch

import torch_native
from examples.logsumexp import logsumexp
from tests.support import GpuTest, OpTest, also_on_gpu, bits
from torch_native.dispatch.cards import planning_with
from torch_native.hw_caps import H100

LENGTHS = (3, 7, 16, 49, 200, 256, 1000, 4096, 8191, 40000, 200003)
BUILT_INS = ("mean", "amax", "amin", "aminmax", "argmax", "argmin", "var", "var_mean", "vector_norm")


class Invariance(OpTest):
    def check(self, op, length, dtype, rows, **options):
        def results(x):
            found = op(x, dim=-1, **options)
            return torch.cat(
                [bits(each).view(x[..., 0].numel(), -1) for each in ([found] if torch.is_tensor(found) else found)], 1
            )

        row = (self.random(length) * 3).exp().mul(self.random(length).sign()).clamp(-6e4, 6e4).to(dtype)
        alone = results(row[None])[0]
        for offset, stride, count in ((0, length, rows), (1, length + 1, min(rows, 9)), (5, length + 8, 2)):
            batch = self.strided((count, length), (stride, 1), offset, dtype).copy_(row)
            self.assertTrue((results(batch) == alone).all(), f"offset {offset}, {count} rows")
        nested = self.strided((2, 2, length), (length, 3 * length, 1), 0, dtype).copy_(row)
        self.assertTrue((results(nested) == alone).all())


@also_on_gpu
class Rows(Invariance):
    def test_sum_in_any_batch_at_any_address(self):
        for dtype in (torch.float32, torch.bfloat16):
            for length in LENGTHS:
                with self.subTest(dtype=dtype, length=length):
                    self.check(partial(torch_native.sum, dtype=torch.float32), length, dtype, max(3, 100_000 // length))

    def test_every_built_in(self):
        for op in (*(getattr(torch_native, name) for name in BUILT_INS), logsumexp):
            with self.subTest(op.__name__):
                self.check(op, 100, torch.float32, 5)

    def test_the_size_of_the_card_changes_the_plan_but_not_the_bits(self):
        """On a card with one SM these batches count as large, so they get the tilings of large batches."""
        changed = 0
        for op, length in [(torch_native.sum, n) for n in LENGTHS] + [
            (torch_native.var, n) for n in (49, 1000, 8191, 40000)
        ]:
            x = self.random(max(4, 200_000 // length), length) + 100
            outcomes = []
            for sm_count in (1, 1000):
                with planning_with(replace(H100, sm_count=sm_count)):
                    outcomes.append((op(x, 1), torch_native.explain(op, x, 1).plan))
            self.assert_same_bits(outcomes[0][0], outcomes[1][0])
            changed += outcomes[0][1] != outcomes[1][1]
        self.assertGreater(changed, 4)

    def test_the_largest_cluster_changes_the_plan_but_not_the_bits(self):
        for op, length in ((torch_native.sum, 20000), (torch_native.sum, 131072), (torch_native.var, 40001)):
            x, columns = self.random(2, length) + 100, self.random(20000, 8, dtype=torch.int8).float()
            expected = op(x, 1)
            self.assertGreater(torch_native.explain(op, x, 1).plan.launches[0].cluster, 8)
            for limit in (1, 4, 14):
                with planning_with(replace(H100, cluster_limit=limit)):
                    plans = torch_native.explain(op, x, 1).plan, torch_native.explain("sum", columns, 0).plan
                    self.assertLessEqual(max(launch.cluster for plan in plans for launch in plan.launches), limit)
                    self.assert_same_bits(op(x, 1), expected)
                    self.assert_same_bits(torch_native.sum(columns, 0), columns.sum(0))

    def test_error_is_within_twice_torchs(self):
        for length in (7, 16, 100, 1000):
            x = self.random(2000, length)
            exact = x.double().sum(1)
            ours, theirs = ((each - exact).square().mean().sqrt() for each in (torch_native.sum(x, 1), x.sum(1)))
            self.assertLess(ours, 2 * theirs, length)


class LargeBatches(GpuTest, Invariance):
    def test_every_op_in_a_batch_that_fills_the_card(self):
        for name in ("sum", "var_mean", "vector_norm", "argmax"):
            for length in LENGTHS:
                with self.subTest(name, length=length):
                    self.check(getattr(torch_native, name), length, torch.float32, 20_000_000 // length)

    def test_error_is_within_twice_torchs(self):
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            for length in (33, 4096, 50257, 262144):
                for dim, shift in ((1, 0), (1, 0.1), (0, 0)):
                    x = (torch.randn((length, 1000) if dim == 0 else (1000, length), device="cuda") + shift).to(dtype)
                    exact = x.sum(dim, dtype=torch.float64)
                    ours, theirs = (
                        (each - exact).square().mean().sqrt() for each in (torch_native.sum(x, dim), x.sum(dim))
                    )
                    self.assertLess(ours, 2 * theirs, (dtype, length, dim))
