"""The indexed reductions, and the gradients that are made of them."""

import math
import warnings
from dataclasses import replace
from itertools import product

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import torch_native
from tests.support import FLOATS, INTEGERS, GpuTest, OpTest, also_as_if_large, also_on_gpu, deterministic, meta, seeded
from torch_native.dispatch.cards import planning_with
from torch_native.hw_caps import H100
from torch_native.planning.tuning import HOPPER

half = torch.bfloat16


class IndexedTest(OpTest):
    def setUp(self):
        super().setUp()
        self.enterContext(warnings.catch_warnings(action="ignore"))  # torch calls index_reduce a beta

    def index(self, count, *shape, dtype=torch.int64):
        """Skewed."""
        return (count ** torch.rand(shape, dtype=torch.float64) - 1).to(dtype).to(self.device)

    def check(self, name, base, dim, index, source, *args, **kwargs):
        """Both the op and its form that works in place."""
        wide = torch.float64 if base.is_floating_point() else base.dtype
        exact = getattr(torch, name)(base.to(wide), dim, index, source.to(wide), *args, **kwargs)
        ours = getattr(torch_native, name)(base, dim, index, source, *args, **kwargs)
        self.assert_same_kind(ours, exact.to(base.dtype))
        epsilon = torch.finfo(base.dtype).eps if base.is_floating_point() else 0
        slack = 8 * min(epsilon, 2**-23) * math.sqrt(source.size(dim) if source.dim() else 1)
        torch.testing.assert_close(ours.to(wide), exact, rtol=epsilon + slack, atol=slack, equal_nan=True)
        updated = base.clone()
        self.assertIs(getattr(torch_native, f"{name}_")(updated, dim, index, source, *args, **kwargs), updated)
        self.assert_same_bits(updated, ours)


@also_as_if_large
@also_on_gpu
class Shapes(IndexedTest):
    def test_one_two_and_three_digits_and_several_tiles(self):
        for count, length in ((1, 70), (300, 9000), (513, 700), (270000, 100)):
            with self.subTest(count=count, length=length):
                index = self.index(count + 1, length)
                self.check("index_add", self.random(count), 0, index, self.random(length))
                self.check("index_add", self.random(count), 0, count - 1 - index.int(), self.random(length))

    def test_any_dim_and_layout(self):
        for dim, dtype in product(range(3), (half, torch.float32)):
            base = self.random(5, 6, 8, dtype=dtype)
            source = self.random(*base.shape[:dim], 90, *base.shape[dim + 1 :], dtype=dtype)
            index = self.index(5, 180)[::2]
            self.check("index_add", base, dim, index, source)
            self.check("index_add", base.mT.contiguous().mT, dim - 3, index, source.mT.contiguous().mT, alpha=-0.5)

    def test_a_sum_has_the_bits_of_its_elements_as_a_segment(self):
        source, index = self.random(3000, 4), self.index(40, 3000)
        lengths = index.bincount(minlength=40)
        expected = torch_native.segment_reduce(source[index.argsort(stable=True)], "sum", lengths=lengths)
        self.assert_same_bits(torch_native.index_add(torch.zeros_like(expected), 0, index, source), expected)

    def test_a_scatter_with_an_index_of_any_strides(self):
        @seeded(20)
        @given(st.integers(0, 2), st.lists(st.booleans(), min_size=3, max_size=3), st.integers(1, 80))
        def check(dim, varies, length):
            base = self.random(3, 5, 4)
            shape = [length if own == dim else extent for own, extent in enumerate(base.shape)]
            distinct = [extent if own else 1 for extent, own in zip(shape, varies, strict=True)]
            index = torch.randint(base.size(dim), distinct, device=self.device).expand(shape)
            self.check("scatter_add", base, dim, index, self.random(*[extent + 1 for extent in shape]))

        check()

    def test_offsets_of_64_bits(self):
        with planning_with(H100, replace(HOPPER, index32_limit=0)):
            self.check("index_add", self.random(9, 4), 0, self.index(9, 500), self.random(500, 4))


@also_on_gpu
class Semantics(IndexedTest):
    def test_every_reduction_with_and_without_the_input(self):
        base, source, index = self.random(5, 4), self.random(7, 4), self.tensor([3, 0, 3, 3, 1, 0, 3])
        base[0, 0] = source[0, 1] = math.nan
        for name, include_self in product(("sum", "prod", "mean", "amax", "amin"), (True, False)):
            with self.subTest(name=name, include_self=include_self):
                self.check(
                    "scatter_reduce", base, 0, index[:, None].expand(7, 4), source, name, include_self=include_self
                )
                if name != "sum":
                    self.check("index_reduce", base, 0, index, source, name, include_self=include_self)

    def test_every_dtype(self):
        for dtype in (*FLOATS, *INTEGERS, torch.bool):
            base, source = self.random(3, 16, dtype=dtype), self.random(9, 16, dtype=dtype)
            self.check("index_add", base, 0, self.index(4, 9), source, alpha=1 if dtype == torch.bool else 3)

    def test_16_bits_add_up_in_float32(self):
        ones = torch.ones(1024, dtype=half, device=self.device)
        self.assertEqual(torch_native.index_add(ones[:1] - 1, 0, ones.long() - 1, ones).item(), 1024)

    def test_scalars_no_indices_and_errors(self):
        base, source, index = self.random(3, 2), self.random(4, 2), self.tensor([0, 2, 2, 1])
        self.check("index_add", self.random(), 0, self.tensor(0), self.random())
        self.check("index_add", base, 0, index[:0], source[:0])
        for call in (
            (base, 2, index, source),
            (base, 0, index[:3], source),
            (base, 0, index.float(), source),
            (base, 0, index, source.double()),
            (base, 0, index, source[:, :1]),
            (base, 0, index[None], source),
        ):
            self.assert_refused_like_torch("index_add", *call)
        self.assert_refused_like_torch("index_reduce", base, 0, index, source, "sum")
        self.assert_refused_like_torch("scatter_add", base, 0, index[:, None].expand(4, 2), source[:3])
        self.assert_refused_like_torch("index_add_", base[:1].expand(3, 2), 0, index, source)
        self.assert_refused_like_torch("index_add_", source, 0, index, source)

    def test_out(self):
        base, source, index = self.random(3, 2), self.random(4, 2), self.tensor([0, 2, 2, 0])
        expected = base.index_add(0, index, source)
        for out in (self.random(0), self.random(2, 3).T, base):
            torch.testing.assert_close(torch_native.index_add(base, 0, index, source, out=out), expected)

    def test_an_update_in_place_raises_the_version(self):
        base, source, index = self.random(3, 2), self.random(2, 2), self.tensor([0, 2])
        for version in (1, 2, 3):
            torch_native.index_add_(base, 0, index, source)
            self.assertEqual(base._version, version)

    def test_the_gradient_of_an_embedding(self):
        backward = torch.ops.aten.embedding_dense_backward
        indices, gradient = self.index(20, 3, 50), self.random(3, 50, 8)
        for padding, scale_grad_by_freq in product((-1, 0, 19), (False, True)):
            ours = torch_native.embedding_dense_backward(gradient, indices, 20, padding, scale_grad_by_freq)
            torch.testing.assert_close(
                ours, backward(gradient.cpu(), indices.cpu(), 20, padding, scale_grad_by_freq).to(ours)
            )


@also_on_gpu
class UnderEnable(IndexedTest):
    def served(self, work):
        torch_native.report(reset=True)
        with torch_native.enabled():
            result = work()
        served = torch_native.report().served
        torch.testing.assert_close(result, work(), rtol=1e-4, atol=1e-4)
        return served

    def test_atomics_keep_a_small_call_unless_torch_is_deterministic(self):
        x, index = self.random(5, 4).requires_grad_(), self.index(5, 30)

        def select():
            return torch.autograd.grad(x.index_select(0, index).square().sum(), x)

        for _ in range(2):
            self.assertNotIn("index_add_", self.served(select))
            with deterministic():
                self.assertIn("index_add_", self.served(select))

    def test_a_large_call_is_ours(self):
        self.enterContext(
            planning_with(H100, replace(HOPPER, sorts=replace(HOPPER.sorts, launch_time=0, key_time=20_000)))
        )
        base, source, index = self.random(5, 16), self.random(30, 16), self.index(5, 30, 1)
        self.assertIn("scatter_add", self.served(lambda: base.scatter_add(0, index.expand(30, 16), source)))
        self.assertNotIn("scatter_add", self.served(lambda: base.scatter_add(0, index.repeat(1, 16), source)))

    def test_an_embedding_of_many_tokens(self):
        weight = self.random(50, 4).requires_grad_()
        for count in (30, 4000):
            # ATen's own kernels read memory that nothing wrote unless every token occurs, which initcheck reports.
            tokens = torch.arange(count, device=self.device) % 50
            served = self.served(lambda t=tokens: torch.autograd.grad(functional.embedding(t, weight, 1).sum(), weight))
            self.assertEqual("embedding_dense_backward" in served, count == 4000)


class BadIndices(IndexedTest):
    def test_they_stop_the_kernel_before_anything_is_written(self):
        for wrong in (-1, 3, 2**32):
            base = torch.zeros(3)
            with self.assertRaisesRegex(torch_native.KernelFault, "index out of range"):
                torch_native.index_add_(base, 0, self.tensor([0, wrong]), torch.ones(2))
            self.assertEqual(base.tolist(), [0, 0, 0])

    def test_too_many_for_the_sort_go_to_torch(self):
        reason = torch_native.explain("index_add", meta(4), 0, meta(2**30, dtype=torch.int64), meta(2**30)).reason
        self.assertIn("too many", reason)


class Large(GpuTest, IndexedTest):
    def tearDown(self):
        torch.cuda.empty_cache()

    def test_a_million_skewed_rows_repeat_their_bits(self):
        base, source = torch.randn(70000, 32, device="cuda"), torch.randn(1 << 20, 32, device="cuda")
        index = self.index(70000, 1 << 20)
        self.check("index_add", base, 0, index, source)
        with torch_native.enabled():
            for _ in range(5):
                self.assert_same_bits(base.index_add(0, index, source), torch_native.index_add(base, 0, index, source))

    def test_more_than_two_to_the_31_elements(self):
        source = torch.ones(2**19 + 1, 4096, dtype=torch.int8, device="cuda")
        source[-1] = 5
        index = torch.arange(len(source), device="cuda").flip(0)
        self.assertTrue(torch.equal(torch_native.index_add(source, 0, index, source), source + source.flip(0)))

    def test_a_graph_replays_with_a_changed_index(self):
        base, source, index, graph = (
            self.random(600, 8),
            self.random(900, 8),
            self.index(600, 900),
            torch.cuda.CUDAGraph(),
        )
        with torch.cuda.graph(graph):
            sums = torch_native.index_add(base, 0, index, source)
        index.copy_(599 - index)
        graph.replay()
        self.assert_same_bits(sums, torch_native.index_add(base, 0, index, source))
