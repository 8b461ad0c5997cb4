"""`group_norm` and `batch_norm`, held against float64."""

import copy
from contextlib import nullcontext
from dataclasses import replace
from itertools import product

import torch
from torch import nn
from torch.nn import functional

import torch_native
from tests.row_support import RowTest
from tests.support import NOTHING_IS_SMALL, TINY_CARD, GpuTest, also_as_if_large, also_on_gpu
from torch_native.dispatch.cards import planning_with
from torch_native.hw_caps import H100
from torch_native.planning.tuning import HOPPER

half = torch.bfloat16
FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
# Planes that are short, odd, long and odd, and tiny; groups that fill lanes, a block and a cluster.
SHAPES = (
    (3, 6, 4, 8), (2, 12, 7, 7), (5, 4, 1031), (37, 10), (9, 6, 3), (2, 8, 3, 4, 6), (2, 40, 24, 28), (2, 2, 96, 128),
)  # fmt: skip


def layouts(x):
    return [x, x.contiguous(memory_format=FORMATS[x.dim()])] if x.dim() in FORMATS else [x]


def run(function, x, vectors, gradient):
    """The result, the gradients, and the running statistics that the call leaves."""
    x, weight, bias = (each if each is None else each.detach().requires_grad_() for each in (x, *vectors[:2]))
    running = [each if each is None else each.clone() for each in vectors[2:]]
    y = function(x, weight, bias, *running)
    gradients = torch.autograd.grad(y, [each for each in (x, weight, bias) if each is not None], gradient.to(y.dtype))
    return [y.detach(), *gradients, *(each for each in running if each is not None)]


def group_norm(library, groups=2):
    return lambda x, weight, bias, *unused: library.group_norm(x, groups, weight, bias)


def batch_norm(library, training=True):
    return lambda x, weight, bias, *running: library.batch_norm(x, *running, weight, bias, training, 0.3)


def frozen_batch_norm(library):
    return batch_norm(library, training=False)


NORMS = (group_norm, batch_norm, frozen_batch_norm)


class ChannelTest(RowTest):
    def vectors(self, x, dtype=torch.float32):
        """A weight, a bias, a running mean and a running variance."""
        return [self.random(x.shape[1], dtype=dtype).abs() + 0.5 for _ in range(4)]

    def check(self, norm, x, vectors=None, gradient=None, library=torch_native):
        vectors = vectors or self.vectors(x, torch.promote_types(x.dtype, torch.float32))
        gradient = torch.empty_like(x).copy_(self.random(*x.shape, dtype=half)) if gradient is None else gradient
        wide = [each if each is None else each.double() for each in vectors]
        exact = run(norm(functional), x.double().contiguous(), wide, gradient.contiguous())
        with nullcontext() if library is torch_native else torch_native.enabled():
            actual = run(norm(library), x, vectors, gradient)
        for ours, wanted in zip(actual, exact, strict=True):
            epsilon = torch.finfo(ours.dtype).eps
            tolerance = epsilon + 30 * min(epsilon, 2**-23)
            torch.testing.assert_close(
                ours.double(), wanted, rtol=tolerance, atol=tolerance * wanted.abs().max().item()
            )
        return actual


@also_as_if_large
@also_on_gpu
class Shapes(ChannelTest):
    def test_both_formats_of_every_rank(self):
        for (number, shape), norm in product(enumerate(SHAPES), NORMS):
            for x in layouts(self.random(*shape, dtype=(half, torch.float32)[number % 2]) + 1):
                with self.subTest(norm.__name__, shape=shape, strides=x.stride()):
                    for result in self.check(norm, x)[:2]:
                        self.assert_same_kind(result, x)

    def test_what_outgrows_a_cluster_is_streamed(self):
        tuning = replace(NOTHING_IS_SMALL, strips=replace(NOTHING_IS_SMALL.strips, thread_words=4, most_words=4))
        x = self.random(8, 16, 4700)
        with planning_with(TINY_CARD, tuning):
            for name, args in (("group_norm", (2,)), ("batch_norm", (None, None, None, None, True))):
                self.assertIn("streamed", torch_native.explain(name, x, *args).plan.launches[0].kernel)
            for norm in NORMS[:2]:
                self.check(norm, x)

    def test_a_narrow_tile_of_channels_is_read_once_where_it_fits_and_streamed_elsewhere(self):
        streaming = [replace(H100, sm_count=1, cluster_limit=1)]
        for side, card, home in ((5, [H100], "a block"), (31, [H100], "a cluster"), (31, streaming, "streamed")):
            x = layouts(self.random(3, 20, side, side, dtype=half))[1]
            with self.subTest(home), planning_with(*card):
                for name, args in (("group_norm", (2,)), ("batch_norm", (None, None, None, None, True))):
                    launches = torch_native.explain(name, x, *args).plan.launches
                    self.assertIn(home, launches[0].kernel)
                    self.assertEqual(len(launches) == 1, home != "streamed")
                for norm in NORMS[:2]:
                    self.check(norm, x)

    def test_tiles_of_any_number_of_channels(self):
        streaming = replace(HOPPER, programs=replace(HOPPER.programs, small_threads_per_sm=0))
        with planning_with(replace(H100, sm_count=2, cluster_limit=1), streaming):
            for channels, norm in product((24, 47, 72, 144), NORMS[1:]):
                with self.subTest(norm.__name__, channels=channels):
                    self.check(norm, self.random(1100, channels, dtype=half))

    def test_short_planes_of_a_large_batch_share_vectors(self):
        x = self.random(17, 12, 7, 7, dtype=half)
        with planning_with(TINY_CARD, replace(NOTHING_IS_SMALL, odd_plane_elements=0)):
            for training in (False, True):
                first = torch_native.explain("batch_norm", x, *self.vectors(x), training).plan.launches[0]
                self.assertEqual(first.vector_bytes, 8)
            for norm in NORMS[1:]:
                self.check(norm, x)

    def test_a_long_streamed_mean_has_no_bias(self):
        x = self.random(9000, 64, dtype=half)
        with planning_with(replace(TINY_CARD, sm_count=1), NOTHING_IS_SMALL), torch_native.enabled():
            mean = torch.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-5)[1]
        self.assertLess((mean - x.double().mean(0)).mean().abs(), 1e-9)

    def test_constant_data_normalises_to_zero_however_large(self):
        for shape, value in product(((3, 4, 77), (3, 4, 7, 11), (2, 2, 1031), (2, 2)), (1000.1, -7e10, 3e38)):
            x = torch.full(shape, value, device=self.device)
            for each in (x, x.movedim(1, -1).contiguous().movedim(-1, 1)):
                with self.subTest(shape=shape, value=value, strides=each.stride()):
                    self.assertFalse(torch_native.group_norm(each, 1).any())
                    mean, variance = x.new_zeros(2, shape[1])
                    self.assertFalse(torch_native.batch_norm(each, mean, variance, training=True, momentum=1).any())
                    self.assertEqual((mean.unique().item(), variance.unique().item()), (x.unique().item(), 0))

    def test_a_sample_has_the_same_bits_in_any_batch(self):
        for x in layouts(self.random(7, 24, 20, 28, dtype=half)):
            vectors, gradient = self.vectors(x), x.flip(0)
            whole = run(group_norm(torch_native, 4), x, vectors, gradient)
            for samples in (slice(3, 4), slice(3, 5)):
                part = run(group_norm(torch_native, 4), x[samples], vectors, gradient[samples])
                for ours, wanted in zip(part[:2], whole, strict=False):
                    self.assert_same_bits(ours, wanted[samples])


@also_on_gpu
class Semantics(ChannelTest):
    def test_absent_vectors_and_other_dtypes(self):
        x = self.random(3, 6, 4, 8)
        weight, _, *running = self.vectors(x)
        for norm, vectors in (
            (group_norm, [None, None]),
            (group_norm, [weight, None]),
            (batch_norm, [weight, None, None, None]),
            (frozen_batch_norm, [None, None, *running]),
        ):
            self.check(norm, x, vectors)
        for norm in NORMS[:2]:
            self.check(norm, x.double())
            self.check(norm, x.half(), self.vectors(x, torch.float16))

    def test_strided_inputs_gradients_and_vectors(self):
        x = self.random(3, 6, 4, 16)
        vectors = list(self.random(6, 4).abs().add(0.5).unbind(1))
        for norm in NORMS:
            self.check(norm, x[..., ::2], vectors)
            self.check(norm, x, gradient=layouts(x.flip(0))[1])
            self.check(norm, layouts(x)[1], gradient=x[:, :1].expand(x.shape))

    def test_a_large_mean_keeps_the_variance(self):
        for x, norm in product(layouts(self.random(4, 4, 16, 32) + 1e4), NORMS[:2]):
            vectors = None, None, None, None
            torch.testing.assert_close(
                norm(torch_native)(x, *vectors).double(), norm(functional)(x.double(), *vectors), rtol=0, atol=4e-3
            )

    def test_a_spread_of_a_few_units_in_the_last_place_keeps_its_variance(self):
        for x in layouts(self.random(4, 16, 24, 32) + 1e6):
            mean, variance = x.new_zeros(2, 16)
            torch_native.batch_norm(x, mean, variance, training=True, momentum=1)
            torch.testing.assert_close(variance.double(), x.double().var((0, 2, 3)), rtol=0.03, atol=0)

    def test_running_statistics_change_in_place_in_a_replay_too(self):
        x, (_, _, *running) = self.random(3, 6, 4, 8), self.vectors(self.random(1, 6))
        expected, versions = [each.clone() for each in running], [each._version for each in running]
        for context in (nullcontext(), self.only_replays()):
            with context:
                torch_native.batch_norm(x, *running, training=True)
            functional.batch_norm(x, *expected, training=True)
        torch.testing.assert_close(running, expected)
        self.assertEqual([each._version for each in running], versions)

    def test_an_empty_batch(self):
        x = self.random(0, 6, 4, 8)
        vectors = self.vectors(x)
        _, _, *others = run(batch_norm(torch_native), x, vectors, x)
        torch.testing.assert_close(others, [vectors[0] * 0, vectors[0] * 0, *vectors[2:]], rtol=0, atol=0)
        self.assertEqual(torch_native.group_norm(x, 2).shape, x.shape)

    def test_errors_are_torchs(self):
        x, vector = self.random(3, 6, 4), self.random(6)
        for args in (
            (x, 4),
            (x[0, 0], 1),
            (x, 2, vector[:3]),
            (x, 2, vector.double()),
            (x.int(), 2),
            (x[:1, :, :1], 6),
        ):
            self.assert_refused("group_norm", *args)
        for args in (
            (x, None, None),
            (x, vector, None),
            (x, vector[:3], vector),
            (x[:1, :, :1], None, None, None, None, True),
        ):
            self.assert_refused("batch_norm", *args)

    def test_second_derivatives_and_compile(self):
        inputs = layouts(self.random(2, 4, 2, 3, dtype=torch.float64))
        weight, bias, *running = self.vectors(inputs[0], torch.float64)
        self.addCleanup(torch.compiler.reset)
        for norm, x in product(NORMS, inputs):
            with self.subTest(norm.__name__):
                leaves = [each.requires_grad_() for each in (x, weight, bias)]
                function = lambda *leaves, norm=norm: norm(torch_native)(*leaves, *running)  # noqa: E731
                self.assertTrue(torch.autograd.gradgradcheck(function, leaves, fast_mode=True))
                torch.compiler.reset()
                compiled = torch.compile(norm(torch_native), fullgraph=True, backend="aot_eager")
                results = (run(each, x, [weight, bias, *running], x.detach()) for each in (compiled, norm(functional)))
                torch.testing.assert_close(*results)

    def test_enable_takes_them_over(self):
        def instance_norm(library):
            return lambda x, weight, bias, *running: library.instance_norm(x, *running, weight, bias)

        for x, norm in product(layouts(self.random(3, 6, 4, 8)), (*NORMS, instance_norm)):
            with self.subTest(norm.__name__, strides=x.stride()):
                torch_native.report(reset=True)
                self.check(norm, x, library=functional)
                served = torch_native.report().served
                name = "group_norm" if norm is group_norm else "batch_norm"
                self.assertEqual(served[name], 1)
                if norm in NORMS[1:]:
                    self.assertEqual(served["copy_"], 0)


class OnDevice(ChannelTest, GpuTest):
    def test_large_inputs_repeat_from_run_to_run(self):
        for shape, norm in product(((32, 64, 56, 56), (1, 8, 1024, 1024), (2, 320, 64, 64), (65, 288, 7, 7)), NORMS):
            for x in layouts(torch.randn(shape, device="cuda").to(half)):
                with self.subTest(norm.__name__, shape=shape, strides=x.stride()):
                    vectors = self.vectors(x)
                    first = self.check(norm, x, vectors, x.flip(1))
                    torch.testing.assert_close(run(norm(torch_native), x, vectors, x.flip(1)), first, rtol=0, atol=0)

    def test_a_frozen_norm_of_few_channels_in_a_whole_wave_of_blocks(self):
        for channels, dtype in product((64, 128), (half, torch.float32)):
            self.check(frozen_batch_norm, layouts(torch.randn(33, channels, 64, 64, device="cuda").to(dtype))[1])

    def test_either_half_of_the_pair_may_run_on_aten_or_cudnn(self):
        modules = nn.BatchNorm2d(64), nn.BatchNorm2d(64).eval(), nn.GroupNorm(8, 64)
        for module, dtype, ours in product(modules, (torch.float16, half, torch.float32), ((), (0,), (1,))):
            module = copy.deepcopy(module).to("cuda", dtype if isinstance(module, nn.GroupNorm) else None)
            for x in layouts(self.random(8, 64, 14, 14, dtype=dtype).requires_grad_()):
                with self.subTest(module=module, dtype=dtype, ours=ours):
                    expected = torch.autograd.grad(module(x), [x, module.weight], x.detach().flip(1))
                    with torch_native.enabled() if 0 in ours else nullcontext():
                        y = module(x)
                    with torch_native.enabled() if 1 in ours else nullcontext():
                        actual = torch.autograd.grad(y, [x, module.weight], x.detach().flip(1))
                    for found, wanted in zip(actual, expected, strict=True):
                        self.assertLess((found - wanted).float().norm() / wanted.float().norm(), 0.02)

    def test_autocast(self):
        x, weight = self.random(3, 6, 4, 8, dtype=half), self.random(6)
        with torch.autocast("cuda", half):
            for norm in NORMS[:2]:
                torch.testing.assert_close(
                    *(norm(each)(x, weight, weight, None, None) for each in (torch_native, functional))
                )
