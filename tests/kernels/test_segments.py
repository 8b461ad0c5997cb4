"""`segment_reduce`, and `reduce` with offsets."""

import math
from dataclasses import replace
from itertools import accumulate, pairwise, product

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

import torch_native
from examples.logsumexp import LogSumExp
from tests.support import FLOATS, GpuTest, OpTest, also_as_if_large, also_on_gpu, configs, meta, seeded
from torch_native.dispatch.cards import planning_with
from torch_native.hw_caps import H100
from torch_native.ops.reductions.extremes import ExtremeElement
from torch_native.planning.tuning import HOPPER

half = torch.bfloat16
NAMES = ("sum", "mean", "max", "min", "prod")
SHORT_CHUNKS = replace(HOPPER, segment_tree=replace(HOPPER.segment_tree, least_chunk=4, strand_elements=2))


class SegmentTest(OpTest):
    def offsets(self, lengths, start=0, dtype=torch.int64):
        return self.tensor(list(accumulate(lengths, initial=start)), dtype)

    def check(self, x, name, **options):
        ours = torch_native.segment_reduce(x, name, **options)
        exact = torch.segment_reduce(x.double(), name, **options)
        self.assert_same_kind(ours, exact.to(x.dtype))
        epsilon = torch.finfo(x.dtype).eps
        slack = 8 * min(epsilon, 2**-23) * math.sqrt(x.size(options.get("axis", 0)))
        torch.testing.assert_close(ours.double(), exact, rtol=epsilon + slack, atol=slack, equal_nan=True)


@also_as_if_large
@also_on_gpu
class Shapes(SegmentTest):
    def test_rows_of_any_size_in_even_and_skewed_segments(self):
        for row, lengths in product(((), (3,), (8,), (5, 8)), ([3, 0, 9, 1, 0], [1, 700, 0, 64, 65, 257, 2])):
            for dtype in (torch.float32, half):
                with self.subTest(row=row, lengths=lengths, dtype=dtype):
                    x = self.random(sum(lengths), *row, dtype=dtype)
                    self.check(x, "sum", lengths=self.tensor(lengths))
                    self.check(x, "max", offsets=self.offsets(lengths, dtype=torch.int32))

    def test_any_lengths_through_several_levels(self):
        self.enterContext(planning_with(H100, SHORT_CHUNKS))
        self.assertGreater(len(configs("segment_reduce", meta(300, 32), "sum", offsets=meta(4, dtype=torch.int64))), 4)

        @seeded(30)
        @given(st.lists(st.integers(0, 5) | st.integers(0, 300), min_size=1, max_size=8), st.integers(0, 9))
        def check(lengths, margin):
            x = self.random(sum(lengths) + 2 * margin + 1, 16).round()  # whose sums are exact
            offsets = self.offsets(lengths, margin)
            ours = torch_native.segment_reduce(x, "sum", offsets=offsets)
            self.assert_same_bits(ours, torch.stack([x[a:b].sum(0) for a, b in pairwise(offsets.tolist())]) + 0)

        check()

    def test_each_batch_has_segments_of_its_own(self):
        lengths = self.tensor([[[100, 0, 30], [1, 128, 1]]] * 3)
        for x in (self.random(3, 2, 130), self.random(3, 2, 130, 4), self.random(4, 130, 2, 3).permute(3, 2, 1, 0)):
            self.check(x, "mean", lengths=lengths, axis=2)

    def test_the_stride_of_an_axis_of_one_element_does_not_matter(self):
        x = self.tensor([[1.0, 2.0, 3.0]]).T
        self.assert_same_bits(torch_native.segment_reduce(x, "sum", lengths=self.tensor([[1]] * 3), axis=1), x)

    def test_slices_and_strided_bounds(self):
        x, lengths = self.random(90, 20, dtype=half), self.tensor([10, 7, 80, 7], torch.int32)[::2]
        for view in (x[:, 1:17], x[:, 4:12], x[:, ::2], x[:, 3], x[:1].expand(90, 20)):
            self.check(view, "sum", lengths=lengths)

    def test_offsets_of_64_bits(self):
        with planning_with(H100, replace(HOPPER, index32_limit=0)):
            self.check(self.random(5000, 4), "sum", lengths=self.tensor([1, 4900, 99]))


@also_on_gpu
class Semantics(SegmentTest):
    def test_every_reduction_with_empty_segments_and_an_initial_value(self):
        lengths = self.tensor([2, 0, 3, 1])
        x = self.tensor([[1, 2], [3, math.nan], [-1, 0.5], [-2, math.inf], [4, 3], [0.0, -7]])
        for name, initial in product(NAMES, (None, 2, -0.5)):
            with self.subTest(name=name, initial=initial):
                self.check(x, name, lengths=lengths, initial=initial)

    def test_every_float_type_and_16_bits_add_up_in_float32(self):
        for dtype in FLOATS:
            ones = torch.ones(4096, 2, dtype=dtype, device=self.device)
            self.assertEqual(
                torch_native.segment_reduce(ones, "sum", lengths=self.tensor([4096])).tolist(), [[4096] * 2]
            )

    def test_a_segment_has_the_same_bits_wherever_it_lies_and_among_any_others(self):
        for row in ((), (2,), (40,)):
            own = self.random(700, *row)
            (alone,) = torch_native.segment_reduce(own, "sum", lengths=self.tensor([700]))
            for before, after in (([37], [1] * 600), ([3000, 0, 1], [])):
                x = torch.cat([self.random(sum(before), *row), own, self.random(sum(after), *row)])
                sums = torch_native.segment_reduce(x, "sum", offsets=self.offsets([*before, 700, *after]))
                self.assert_same_bits(sums[len(before)], alone)

    def test_no_tiling_changes_a_bit_though_a_warp_has_many_long_segments_among_short_ones(self):
        lengths = [1, 70, 0, 300, 2, 65, 129, 90, 3, 64, 100] + [1] * 100
        offsets = self.offsets(lengths)
        choices = [
            {"threads_per_sm": 0, "few_threads_per_sm": 0},
            {"threads_per_sm": 0, "most_lane_elements": 2, "depth": 4},
            {"threads_per_sm": 0, "lane_elements": 2, "tail_threads": 1},
        ]
        for row, dtype in (((), torch.float32), ((3,), half), ((2,), torch.float32)):
            x = self.random(sum(lengths), *row, dtype=dtype)
            self.check(x, "sum", offsets=offsets)
            usual = torch_native.segment_reduce(x, "sum", offsets=offsets)
            for choice in choices:
                with planning_with(H100, replace(HOPPER, segments=replace(HOPPER.segments, **choice))):
                    self.assert_same_bits(torch_native.segment_reduce(x, "sum", offsets=offsets), usual)
                    heads = configs("segment_reduce", x, "sum", offsets=offsets)[-1]
                    self.assertTrue(heads.long_tiling or "lane_elements" in choice)

    def test_errors_are_torchs_and_rest_on_the_lengths_of_each_call(self):
        x, lengths = self.random(5, 2), self.tensor([2, 3])
        for wrong in ([6, -1], [2, 2]):
            self.assert_refused_like_torch("segment_reduce", x, "sum", lengths=self.tensor(wrong))
            self.check(x, "sum", lengths=lengths)
        for name, options in (("median", {}), ("sum", {"axis": 1}), ("sum", {"indices": lengths})):
            self.assert_refused_like_torch("segment_reduce", x, name, lengths=lengths, **options)
        self.assert_refused_like_torch("segment_reduce", x, "sum")

    def test_enable_takes_it_over_and_the_gradient_is_torchs(self):
        x, lengths = self.random(5, 2).requires_grad_(), self.tensor([2, 3])
        expected = torch.autograd.grad(torch.segment_reduce(x, "max", lengths=lengths).sum(), x)
        torch_native.report(reset=True)
        with torch_native.enabled("segment_reduce"):
            for function in (torch.segment_reduce, torch_native.segment_reduce):
                y = function(x, "max", lengths=lengths, axis=0)
                torch.testing.assert_close(torch.autograd.grad(y.sum(), x), expected)
        self.assertEqual(torch_native.report().served["segment_reduce"], 1)


@also_on_gpu
class OwnReductions(SegmentTest):
    def test_along_any_dim(self):
        x, offsets = self.random(3, 400), self.offsets([5, 0, 395])
        expected = torch.stack([x[:, a:b].logsumexp(1) for a, b in pairwise(offsets.tolist())], 1)
        torch.testing.assert_close(torch_native.reduce(x, LogSumExp(), 1, offsets=offsets), expected)
        torch.testing.assert_close(torch_native.reduce(x.T, LogSumExp(), offsets=offsets), expected.T)

    def test_an_index_counts_from_the_start_of_its_segment(self):
        x, offsets = self.random(900, 4), self.offsets([100, 800])
        values, indices = torch_native.reduce(x, ExtremeElement(True), offsets=offsets)
        for number, part in enumerate(x.split([100, 800])):
            torch.testing.assert_close((values[number], indices[number]), tuple(part.max(0)))

    def test_a_tracer_sees_one_op(self):
        x, offsets = self.random(9, 2), self.offsets([4, 5])

        def function(x, offsets):
            return torch_native.reduce(x, LogSumExp(), offsets=offsets)

        traced = make_fx(function, tracing_mode="fake")(x, offsets)
        self.assertEqual(traced.graph.output_node().args[0].meta["val"].shape, (2, 2))
        self.assert_same_bits(traced(x, 9 - offsets.flip(0)), function(x, self.offsets([5, 4])))

    def test_no_elements_and_bad_arguments(self):
        nothing = torch_native.reduce(self.random(0, 2), LogSumExp(), offsets=self.offsets([0]))
        self.assertEqual(nothing.tolist(), [[-math.inf] * 2])
        x, offsets = self.random(4, 2), self.offsets([4])
        for dim, own, reason in ((0, offsets.float(), "int32"), ((0, 1), offsets, "one dim"), (0, offsets[:0], "no")):
            with self.assertRaisesRegex(RuntimeError, reason):
                torch_native.reduce(x, LogSumExp(), dim, offsets=own)


class BadOffsets(SegmentTest):
    def test_they_stop_the_kernel(self):
        for offsets in ([0, 5], [-1, 2], [3, 2]):
            with self.assertRaisesRegex(torch_native.KernelFault, "outside the data"):
                torch_native.segment_reduce(self.random(4), "sum", offsets=self.tensor(offsets))


class Large(GpuTest, SegmentTest):
    def tearDown(self):
        torch.cuda.empty_cache()

    def test_one_segment_holds_nearly_everything(self):
        lengths = torch.ones(5000, dtype=torch.int64, device="cuda")
        lengths[77] = 300000
        for row in ((), (64,)):
            self.check(torch.randn(304999, *row, device="cuda"), "sum", lengths=lengths)

    def test_more_than_two_to_the_31_elements(self):
        x = torch.zeros(2**31 + 4096, dtype=half, device="cuda")
        x[5], x[2**31 - 1], x[2**31 + 1] = 1, 2, 4
        for view, ends in ((x, [9, 2**31, 2**31 + 9]), (x.view(-1, 4096), [1, 2**19, 2**19 + 1])):
            sums = torch_native.segment_reduce(view, "sum", offsets=self.tensor([0, *ends]))
            self.assertEqual(sums.view(3, -1).sum(1).tolist(), [1, 2, 4])

    def test_a_graph_replays_with_changed_lengths(self):
        x, lengths, graph = self.random(900, 8), self.tensor([800, 100]), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            sums = torch_native.segment_reduce(x, "sum", lengths=lengths, unsafe=True)
        lengths.copy_(lengths.flip(0))
        graph.replay()
        self.assert_same_bits(sums, torch_native.segment_reduce(x, "sum", lengths=lengths))
