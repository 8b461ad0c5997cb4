"""`topk`. A stable sort is the reference, since torch's own leaves ties open."""

import math
from dataclasses import replace
from itertools import product

import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_native
from tests.strategies import layouts, shapes
from tests.support import FLOATS, INTEGERS, GpuTest, OpTest, also_as_if_large, also_on_gpu, configs, seeded
from torch_native.dispatch.cards import planning_with
from torch_native.hw_caps import H100
from torch_native.planning.tuning import HOPPER

half = torch.bfloat16
nan, inf = math.nan, math.inf
ALWAYS_SIEVED = replace(HOPPER, select=replace(HOPPER.select, block_length=0, sieved_length=0))


class TopkTest(OpTest):
    def check(self, x, k, dim=-1, largest=True):
        values, indices = torch_native.topk(x, k, dim, largest)
        comparable = x.double().where(~x.isnan(), nan) + 0 if x.is_floating_point() else x
        expected = comparable.sort(dim=dim, descending=largest, stable=True).indices.narrow(dim, 0, k)
        self.assert_same_bits(indices, expected)
        self.assertTrue(values.is_contiguous() and indices.is_contiguous())
        self.assert_same_bits(*[each.where(each == each, 7) for each in (values, x.gather(dim, expected))])


@also_as_if_large
@also_on_gpu
class Shapes(TopkTest):
    def test_any_k_along_rows(self):
        for length, k in ((5, 5), (128, 8), (100, 1), (777, 2), (300, 50), (2048, 300), (1500, 1024)):
            with self.subTest(length=length, k=k):
                self.check(self.random(2 + 5000 // length, length), k)

    def test_columns(self):
        for shape, k in (((40, 300), 3), ((300, 20), 40), ((3000, 3), 7)):
            with self.subTest(shape=shape, k=k):
                self.check(self.random(*shape, dtype=half), k, 0)


@also_on_gpu
class Sieves(TopkTest):
    def setUp(self):
        super().setUp()
        self.enterContext(planning_with(H100, ALWAYS_SIEVED))

    def test_wherever_the_best_elements_lie(self):
        noise = self.random(5003)
        rows = torch.stack([noise, noise.sort().values, -noise.sort().values, noise.round(), torch.zeros_like(noise)])
        self.assertTrue(configs("topk", rows, 10)[-1].sieved)
        for x, largest in product((rows, rows[:, :4096].contiguous().to(half)), (True, False)):
            self.check(x, 10, 1, largest)
        self.check(rows.T.contiguous(), 3, 0)

    def test_the_peaks_of_a_long_row_are_sieved_too(self):
        x = self.random(2, 30001)
        self.assertGreater(len(configs("topk", x, 2)), 3)
        self.check(x, 2)

    def test_a_nan_hides_no_other_element_of_its_group(self):
        x = self.random(2, 1000)
        x[0, ::2] = nan
        for largest in (True, False):
            self.check(x, 5, 1, largest)

    def test_a_negated_view(self):
        self.check(self.random(2, 1000, dtype=torch.complex64).conj().imag, 3)


@also_on_gpu
class Semantics(TopkTest):
    def test_special_values_and_ties(self):
        row = self.tensor([0.0, -0.0, nan, 1e-40, -inf, -0.0, inf, -nan, 1, 1, -1e-40, 0.0, -inf, -3])
        for dtype, largest in product(FLOATS, (True, False)):
            with self.subTest(dtype=dtype, largest=largest):
                self.check(row.to(dtype), len(row), 0, largest)

    def test_the_ends_of_each_integer_type(self):
        for dtype, largest in product(INTEGERS, (True, False)):
            ends = torch.iinfo(dtype).min, torch.iinfo(dtype).max
            self.check(self.tensor([*ends, 1, 0, *ends, ends[0] + 1], dtype), 7, 0, largest)

    def test_the_longest_row_whose_keys_are_one_word(self):
        for length, words in ((4095, 1), (4096, 2)):
            x = torch.full((length,), -inf, dtype=torch.float16, device=self.device)
            x[-1] = -0.0
            self.assertEqual(configs("topk", x, 3)[-1].program.field_words, words)
            self.check(x, 3)

    def test_any_dim_of_any_layout(self):
        @seeded(25)
        @given(shapes().flatmap(layouts), st.integers(0, 60), st.integers(0, 12))
        def check(layout, number, k):
            x = self.strided(*layout, torch.int32)
            if x.dim():
                dim = number % x.dim()
                self.check(x, min(k, x.size(dim)), dim)

        check()

    def test_nothing_to_select_and_errors(self):
        x = self.random(3, 5)
        for call in ((x, 0), (x[:0], 2), (x[:, :0], 0), (self.random(), 1), (self.random(1100), 1025)):
            self.assert_like_torch("topk", *call)
        for call in ((x, 6), (x, -1), (x, 1, 2), (x, 1.0), (self.random(), 2), (x > 0, 1)):
            self.assert_refused_like_torch("topk", *call)

    def test_out(self):
        x = self.random(4, 30)
        for out in ((self.random(0), self.random(0).long()), (self.random(3, 4).T, self.random(4, 6).long()[:, ::2])):
            torch_native.topk(x, 3, out=out)
            torch.testing.assert_close(out, tuple(x.topk(3)))

    def test_enable_takes_it_over_and_the_gradient_is_torchs(self):
        x = self.random(4, 30).requires_grad_()
        expected = torch.autograd.grad(x.topk(3).values.square().sum(), x)
        torch_native.report(reset=True)
        with torch_native.enabled("topk"):
            for function in (torch.topk, torch_native.topk):
                torch.testing.assert_close(torch.autograd.grad(function(x, 3).values.square().sum(), x), expected)
        self.assertEqual(torch_native.report().served["topk"], 1)


class Large(GpuTest, TopkTest):
    def tearDown(self):
        torch.cuda.empty_cache()

    def test_shapes_that_fill_the_card(self):
        for shape, k in (((16384, 128), 8), ((64, 151936), 50), ((2051, 4099), 64), ((20, 300001), 1024)):
            for dtype in (torch.float32, half):
                x = torch.randn(shape, device="cuda").to(dtype)
                self.check(x, k)
                self.check(x.T.contiguous(), k, 0, largest=False)

    def test_the_longest_list_of_the_widest_keys(self):
        self.check(self.random(3, 5000, dtype=torch.float64), 1024)

    def test_more_than_two_to_the_31_elements(self):
        x = torch.zeros(2**31 + 4096, dtype=torch.int8, device="cuda")
        x[5], x[2**31 + 1] = 1, 2
        self.assertEqual(torch_native.topk(x, 3).indices.tolist(), [2**31 + 1, 5, 0])
        self.assertEqual(torch_native.topk(x.view(-1, 4096), 2).indices[-1].tolist(), [1, 0])
        self.assertEqual(torch_native.topk(x.view(-1, 4096), 1, 0).indices[0, :2].tolist(), [0, 2**19])

    def test_a_graph_replays_with_changed_inputs(self):
        x, graph = self.random(4, 50000), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            values, _ = torch_native.topk(x, 20)
        x.neg_()
        graph.replay()
        self.assert_same_bits(values, x.topk(20).values)
