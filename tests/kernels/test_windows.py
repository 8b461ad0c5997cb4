"""Pooling and nearest upsampling, both ways."""

import math
import unittest
from dataclasses import replace
from itertools import product

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import torch_native
from tests.support import FLOATS, GpuTest, OpTest, also_as_if_large, also_on_gpu, configs, meta, seeded
from torch_native.dispatch.cards import planning_with
from torch_native.hw_caps import H100
from torch_native.ops.windows.spans import Nearest
from torch_native.planning.tuning import HOPPER

half = torch.bfloat16
nan, inf = math.nan, math.inf


def last(x):
    return x.contiguous(memory_format=torch.channels_last)


def first(results):
    return results[0] if isinstance(results, tuple) else results


class WindowTest(OpTest):
    def check(self, name, x, *args, lay_out_gradient=None, **kwargs):
        """Directly and under `enable()`. The values are held against a contiguous input in float64."""
        reference = getattr(functional, name)
        like = reference(x.requires_grad_(), *args, **kwargs)
        gradient = torch.empty_like(first(like)).copy_(self.random(*first(like).shape))
        gradient = lay_out_gradient(gradient) if lay_out_gradient else gradient
        (gradient_like,) = torch.autograd.grad(first(like), x, gradient)
        wide = x.detach().double().contiguous().requires_grad_()
        exact = reference(wide, *args, **kwargs)
        (exact_gradient,) = torch.autograd.grad(first(exact), wide, gradient.double().contiguous())

        for function in (getattr(torch_native, name), reference):
            torch_native.report(reset=True)
            with torch_native.enabled([name, "mean"]):
                ours = function(x, *args, **kwargs)
                (our_gradient,) = torch.autograd.grad(first(ours), x, gradient)
            self.assert_close(first(ours), first(like), first(exact))
            self.assert_close(our_gradient, gradient_like, exact_gradient)
            if isinstance(like, tuple):
                self.assert_close(ours[1], like[1], exact[1])
        served = torch_native.report().served
        self.assertTrue({"max_pool2d", "mean"} & set(served) or any("backward" in each for each in served), served)
        self.assert_close(first(getattr(torch_native, name)(x.detach(), *args, **kwargs)), first(like), first(exact))

    def assert_close(self, ours, like, exact):
        self.assert_same_kind(ours, like)
        epsilon = torch.finfo(ours.dtype).eps if ours.is_floating_point() else 0
        slack = 30 * min(epsilon, 2**-23)
        torch.testing.assert_close(ours.to(exact.dtype), exact, rtol=epsilon, atol=slack, equal_nan=True)


@also_as_if_large
@also_on_gpu
class Shapes(WindowTest):
    def images(self, *shape):
        for dtype in (half, torch.float32):
            yield self.random(*shape, dtype=dtype)
            yield last(self.random(*shape, dtype=dtype))

    def test_the_usual_pools_in_both_formats(self):
        for x, sizes in product(self.images(3, 8, 8, 10), ((2,), (3, 2, 1))):
            with self.subTest(dtype=x.dtype, strides=x.stride(), sizes=sizes):
                self.check("max_pool2d", x, *sizes)
                self.check("max_pool2d", x, *sizes, return_indices=True)
                self.check("avg_pool2d", x, *sizes)

    def test_odd_extents_and_channels(self):
        for x in self.images(9, 3, 7, 9):
            self.check("max_pool2d", x, 3, 2)
            self.check("avg_pool2d", x, 2, ceil_mode=True)
            self.check("interpolate", x, scale_factor=2)

    def test_windows_of_more_taps_than_one_round(self):
        x = self.random(2, 2, 20, 21)
        for sizes in ((5, 1, 2), (13, 4, 6), ((2, 19), (3, 1)), (17, 3)):
            with self.subTest(sizes):
                self.check("max_pool2d", x, *sizes)
                self.check("avg_pool2d", x, *sizes)

    def test_adaptive_windows(self):
        for x, size in product(self.images(2, 4, 12, 7), ((3, 7), (5, 3), (24, 10), (None, 2), 1)):
            with self.subTest(dtype=x.dtype, strides=x.stride(), size=size):
                self.check("adaptive_avg_pool2d", x, size)

    def test_upsampling(self):
        for x, options in product(self.images(2, 8, 5, 6), ({"scale_factor": 2}, {"size": (15, 4)})):
            self.check("interpolate", x, **options)

    def test_a_gradient_in_the_other_format_and_one_that_is_expanded(self):
        x = self.random(2, 16, 18, 18)
        for name in ("max_pool2d", "avg_pool2d"):
            self.check(name, x, 2, lay_out_gradient=last)
            self.check(name, last(x.detach()), 2, lay_out_gradient=torch.Tensor.contiguous)
            self.check(name, last(x.detach()), 2, lay_out_gradient=lambda y: y[:1, :1, :1, :1].expand_as(y))


@also_on_gpu
class Semantics(WindowTest):
    def test_any_options_of_a_pool(self):
        @st.composite
        def dims(draw):
            kernel, dilation = draw(st.integers(1, 4)), draw(st.integers(1, 3))
            length = (kernel - 1) * dilation + draw(st.integers(3, 9))
            return length, kernel, draw(st.integers(1, 5)), draw(st.integers(0, kernel // 2)), dilation

        @seeded(25)
        @given(dims(), dims(), st.booleans(), st.booleans(), st.sampled_from([None, None, 3, -2]))
        def check(height, width, ceil_mode, count_include_pad, divisor):
            shape, kernel, stride, padding, dilation = zip(height, width, strict=True)
            x = self.random(2, *shape)
            self.check("max_pool2d", x, kernel, stride, padding, dilation, ceil_mode)
            self.check("avg_pool2d", x, kernel, stride, padding, ceil_mode, count_include_pad, divisor)

        check()

    def test_neighbours_share_their_taps_only_where_the_same_windows_cover_both(self):
        x = self.random(1, 9, 9)
        for kernel, stride in product((2, 3, 4), (2, 4)):
            for padding in range(kernel // 2 + 1):
                self.check("avg_pool2d", x, kernel, stride, padding)

    def test_a_plane_has_the_same_bits_in_any_patch_and_both_formats(self):
        x = self.random(1, 4, 33, 12)
        for sizes in ((3, 1, 1), (5, 1, 2), (3, 2, 1), (4, 4), (8, 1)):
            results = []
            for image, lines in product((x, last(x)), (4, 1)):
                with planning_with(H100, replace(HOPPER, windows=replace(HOPPER.windows, lines=lines))):
                    y = torch_native.avg_pool2d(image.requires_grad_(), *sizes)
                    results.append((y.detach(), *torch.autograd.grad(y, image, y.detach())))
            for result in results[1:]:
                self.assertTrue(all(map(torch.equal, result, results[0])), sizes)

    def test_tall_planes_of_odd_width(self):
        for sizes in ((3, 1, 1), (4, 4)):
            self.check("max_pool2d", self.random(1, 2, 35, 7), *sizes)
            self.check("avg_pool2d", self.random(1, 2, 35, 7, dtype=half), *sizes)

    def test_lines(self):
        for x in (self.random(2, 3, 11), self.random(3, 11), self.random(2, 11, 4).mT):
            self.check("max_pool1d", x, 3, 2, 1, 2, True, True)
            self.check("avg_pool1d", x, 3, 2, 1, True, False)
            self.check("adaptive_avg_pool1d", x, 4)
        self.check("interpolate", self.random(2, 11, 4).mT, scale_factor=3)

    def test_an_average_has_our_gradient_without_enable_since_atens_can_be_wrong(self):
        x, runs = self.random(2, 11, 4).mT.requires_grad_(), self.watch_runs()
        for y in (torch_native.avg_pool1d(x, 3, 2, 1), torch_native.avg_pool2d(x[:, :, None], (1, 3), (1, 2), (0, 1))):
            self.forget_runs(runs)
            (gradient,) = torch.autograd.grad(y, x, torch.ones_like(y))
            self.assertTrue(runs.called)
            torch.testing.assert_close(gradient, self.tensor([1, 2] * 5 + [1]).expand_as(x) / 3)

    def test_every_float_type(self):
        for dtype in FLOATS:
            x = last(self.random(1, 4, 6, 6, dtype=dtype))
            self.check("max_pool2d", x, 2)
            self.check("avg_pool2d", x, 3)
            self.check("interpolate", x, scale_factor=2)

    def test_slices_and_unaligned_inputs(self):
        x = last(self.random(2, 12, 7, 8, dtype=half))
        for view in (x[:, 1:9], x[:, 2:10], x[:, :8, 1:, ::2], x.contiguous()[:, :5, :, 1:7]):
            self.check("max_pool2d", view.detach(), 2)

    def test_ties_go_to_the_first_and_nan_is_passed_on(self):
        x = self.tensor([[[1, 1, nan, 9, -inf, -inf, 0.0, -0.0], [1, 1, nan, 9, -inf, -inf, -0.0, 0.0]]])
        values, indices = torch_native.max_pool2d(x, 2, return_indices=True)
        self.assertEqual(indices.tolist(), [[[0, 10, 4, 6]]])
        for y in (values, torch_native.max_pool2d(x, 2)):
            torch.testing.assert_close(y, self.tensor([[[1, nan, -inf, 0]]]), equal_nan=True)

    def test_an_infinite_gradient_reaches_the_maximum_alone(self):
        x = self.tensor([[[1.0, 2.0], [4.0, 3.0]]]).requires_grad_()
        (gradient,) = torch.autograd.grad(torch_native.max_pool2d(x, 2), x, self.tensor([[[inf]]]))
        self.assertEqual(gradient.tolist(), [[[0, 0], [inf, 0]]])

    def test_the_gradient_of_any_resampling_goes_to_the_element_that_was_taken(self):
        @seeded(40)
        @given(st.integers(2, 90), st.floats(0.51, 9), st.booleans(), st.sampled_from(["nearest", "nearest-exact"]))
        def check(length, factor, by_size, mode):
            size = int(length * factor)
            options = {"size": size} if by_size or size in (length, 2 * length) else {"scale_factor": factor}
            x = torch.arange(length, dtype=torch.float32, device=self.device).view(1, 1, -1).requires_grad_()
            gradient = self.random(1, 1, size)
            with torch_native.enabled("interpolate"):
                y = functional.interpolate(x, mode=mode, **options)
                (ours,) = torch.autograd.grad(y, x, gradient)
            if self.device == "cuda" or mode == "nearest":  # the CPU finds the exact one in other steps
                self.assert_same_bits(y, functional.interpolate(x, mode=mode, **options))
            torch.testing.assert_close(ours, torch.zeros_like(x).scatter_add(2, y.long(), gradient))

        check()

    def test_bytes_are_upsampled_and_other_modes_are_torchs(self):
        self.assert_like_torch("interpolate", self.random(1, 3, 4, 4, dtype=torch.uint8), scale_factor=2)
        self.assert_like_torch("interpolate", self.random(1, 3, 4, 4), scale_factor=2, mode="bilinear")

    def test_an_empty_batch_and_errors(self):
        x = self.random(2, 3, 4, 4)
        for name in ("max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "interpolate"):
            self.assert_like_torch(name, x[:0], 2)
            for call in ((x[0, 0], 2), (x[:, :, :0], 2), (x, (2, 2, 2)), (x, -1), (x, 2.0)):
                with self.subTest(name, call=call[1:], shape=call[0].shape):
                    self.assert_refused_like_torch(name, *call)
        for name, options in product(("max_pool2d", "avg_pool2d"), ((5,), (2, 0), (2, 2, 2), (2, 2, -1))):
            self.assert_refused_like_torch(name, x, *options)
        self.assert_refused_like_torch("avg_pool2d", x, 2, divisor_override=0)

    def test_out(self):
        x = self.random(2, 3, 4, 4)
        for out in (self.random(0), self.random(2, 3, 2, 4)[..., ::2]):
            torch.testing.assert_close(torch_native.avg_pool2d(x, 2, out=out), functional.avg_pool2d(x, 2))
        self.assert_refused_like_torch("avg_pool2d", x, 2, out=[self.random(0)])
        self.assert_refused_like_torch("avg_pool2d", x.requires_grad_(), 2, out=self.random(0))

    def test_offsets_of_64_bits(self):
        with planning_with(H100, replace(HOPPER, index32_limit=0)):
            self.assertTrue(configs("max_pool2d", meta(2, 4, 6, 6), 2)[0].index64)
            self.check("max_pool2d", last(self.random(2, 4, 6, 6)), 3, 2, 1)


@also_on_gpu
class Saving(WindowTest):
    def saved_by(self, function, x):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
            y = function(x)
        (gradient,) = torch.autograd.grad(y.sum(), x)
        return [each.dtype for each in saved], gradient

    def assert_saves_bytes(self, function, reference, x):
        dtypes, gradient = self.saved_by(function, x)
        self.assertIn(torch.uint8, dtypes)
        self.assertNotIn(torch.int64, dtypes)
        torch.testing.assert_close(gradient, self.saved_by(reference, x)[1])

    def test_max_pooling_saves_a_byte_for_each_output(self):
        x = self.random(2, 3, 8, 8).requires_grad_()
        pool = torch.nn.MaxPool2d(3, 2, 1)

        def stem(x):
            return pool((x * 2 + 1).relu())

        self.assert_saves_bytes(lambda x: torch_native.max_pool2d(x, 3, 2, 1), pool, x)
        self.assert_saves_bytes(torch_native.enabled()(pool), pool, x)
        self.assert_saves_bytes(torch_native.fuse(stem), stem, x)

    def test_the_largest_window_that_a_byte_serves(self):
        x = self.random(1, 1, 19, 40).requires_grad_()
        for kernel, dtype in ((16, torch.uint8), ((16, 17), torch.int64)):
            self.assertEqual(self.saved_by(lambda x, k=kernel: torch_native.max_pool2d(x, k, 3), x)[0], [dtype])
            self.check("max_pool2d", x, kernel, 3)


class WholeFactors(unittest.TestCase):
    def test_float32_misplaces_no_output_where_no_spare_tap_is_loaded(self):
        outputs = torch.arange(2**22)
        exact = [each for each in range(1, 50) if Nearest.of(9, 9 * each, None, 0.0).covering_taps().most == each]
        self.assertIn(3, exact)
        for factor, centre in product(exact, (0.0, 0.5)):
            taken = (outputs.float() + centre) * torch.tensor(1 / factor)
            self.assertTrue(torch.equal(taken.long(), outputs // factor), factor)


class Large(GpuTest, WindowTest):
    def tearDown(self):
        torch.cuda.empty_cache()

    def test_shapes_that_fill_the_card(self):
        x = torch.randn(33, 64, 56, 56, device="cuda", dtype=half)
        for image in (x, last(x)):
            self.check("max_pool2d", image, 3, 2, 1)
            self.check("avg_pool2d", image, 2)
            self.check("interpolate", image, scale_factor=2)

    def test_more_than_two_to_the_31_elements(self):
        x = torch.zeros(2**11 + 1, 16, 256, 256, dtype=half, device="cuda")
        x[-1, -1, -1, -2] = 1
        y = torch_native.max_pool2d(x.requires_grad_(), 2)
        (gradient,) = torch.autograd.grad(y, x, y.detach())
        self.assertTrue(torch.equal(gradient, x))

    def test_a_graph_replays_with_changed_inputs(self):
        x, graph = self.random(2, 8, 9, 9), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = torch_native.max_pool2d(x, 3, 2)
        x.neg_()
        graph.replay()
        self.assert_same_bits(y, functional.max_pool2d(x, 3, 2))
