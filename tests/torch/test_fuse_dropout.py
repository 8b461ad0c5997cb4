"""A fused dropout has torch's mask for the same seed, and leaves the generator where torch does."""

import os
import warnings
from unittest import mock

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests import cpu_dropout
from tests.support import GpuTest, OpTest
from torch_native import fuse
from torch_native.dispatch import native
from torch_native.fusion import philox

half = torch.bfloat16


def dropped(x, probability=0.3):
    return functional.dropout(x, probability) + 1


def block(x, weight):
    """Torch draws between the two dropouts, whose island is put off."""
    first = functional.dropout(x * weight, 0.1)
    noise = torch.rand_like(x)
    return functional.layer_norm(first + functional.dropout(noise * x, 0.5), weight.shape)


def outcome(function, *arguments):
    leaves = [each.detach().requires_grad_() for each in arguments]
    y = function(*leaves)
    return y.detach(), *torch.autograd.grad(y, leaves, y.detach())


class InTheInterpreter(OpTest):
    def test_philox_has_its_published_values(self):
        """Two of the known answers that come with Random123."""
        for number, answer in (
            (0, (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
            (-1, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
        ):
            words = philox._philox(*[torch.tensor(number)] * 3)
            self.assertEqual(tuple(word.item() % 2**32 for word in words), answer)

    def test_the_kernel_has_the_mask_of_the_formula(self):
        def function(x):
            return cpu_dropout.cuda_like(x, 0.25)[:, 1:] * 2, cpu_dropout.cuda_like(x.T * 2, 0.5).amax(0)

        for shape, dtype in (
            ((16, 64), half),
            ((9, 44), half),
            ((6, 31), half),
            ((7, 31), torch.float32),
            ((9, 8), torch.float64),
        ):
            x = self.random(*shape, dtype=dtype)
            with cpu_dropout.seeded_draws("cpu"):
                actual = fuse(function)(x)
            with cpu_dropout.as_reference("cpu"):
                torch.testing.assert_close(actual, function(x), rtol=0, atol=0)
            self.assertAlmostEqual((actual[0] == 0).float().mean().item(), 0.25, delta=0.15)

    def test_the_gradient_is_scaled_in_float32(self):
        x = self.random(16, 64, dtype=half)
        with cpu_dropout.seeded_draws("cpu"):
            y, gradient = outcome(fuse(lambda x: cpu_dropout.cuda_like(x, 0.3)), x)
        self.assert_same_bits(gradient, (y.float() * (1 / 0.7)).to(half))


class OnDevice(GpuTest):
    def setUp(self):
        super().setUp()
        self.enterContext(warnings.catch_warnings(action="ignore"))  # of `rand_like`

    def assert_like_seeded_torch(self, ours, theirs, seed=7, **tolerance):
        found = []
        for work in (ours, theirs):
            torch.manual_seed(seed)
            torch.rand(3, device="cuda")
            found.append((work(), torch.cuda.get_rng_state()))
        torch.testing.assert_close(*found, **tolerance or {"rtol": 0, "atol": 0})

    def test_every_width_and_round_of_atens_kernel(self):
        function = fuse(dropped)
        for dtype in (half, torch.float16, torch.float32, torch.float64):
            for shape in ((40, 64), (2049, 2052), (2049, 2050), (1201, 1001)):
                with self.subTest(dtype=dtype, shape=shape):
                    x = torch.randn(shape, device="cuda").to(dtype)
                    self.assert_like_seeded_torch(lambda x=x: function(x), lambda x=x: dropped(x), seed=2**63 + 5)

    def test_any_layout_and_address(self):
        function = fuse(dropped)
        self.enterContext(mock.patch.dict(os.environ, TORCH_NATIVE_STRICT="0"))
        flat = self.random(4096, dtype=half)
        for x in (
            flat.view(8, 8, 64).permute(2, 0, 1),
            flat[: 33 * 7].view(33, 7).T,
            flat[4:-4],
            flat[1:-7],
            flat[::2],
        ):
            self.assert_like_seeded_torch(lambda x=x: outcome(function, x), lambda x=x: outcome(dropped, x))

    def test_draws_keep_their_order_and_the_backward_pass_its_mask(self):
        arguments = self.random(33, 256), self.random(256)
        function = fuse(block)
        for ours in (function, lambda *own: checkpoint(function, *own, use_reentrant=False)):
            self.assert_like_seeded_torch(
                lambda ours=ours: outcome(ours, *arguments), lambda: outcome(block, *arguments), rtol=1e-3, atol=1e-4
            )

    def test_before_the_extension_is_built(self):
        x = self.random(33, 256)
        with mock.patch.object(native, "module", lambda: None):
            self.assert_like_seeded_torch(lambda: fuse(dropped)(x), lambda: dropped(x), seed=2**64 - 3)

    def test_a_second_derivative(self):
        def slope_of_slope(function, x):
            (first,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
            return torch.autograd.grad(first.square().sum(), x)

        def function(x):
            return functional.dropout(x.tanh(), 0.4).square()

        x = self.random(33, 256).requires_grad_()
        self.assert_like_seeded_torch(
            lambda: slope_of_slope(fuse(function), x), lambda: slope_of_slope(function, x), rtol=1e-3, atol=1e-4
        )

    def test_each_replay_of_a_cuda_graph_draws_anew(self):
        x = self.random(33, 256)

        def replays_of(function):
            outcome(function, x)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                results = [*outcome(function, x), *outcome(function, x)]
            return lambda: [graph.replay() or torch.stack(results) for _ in range(2)]

        ours = replays_of(fuse(dropped))
        theirs = replays_of(dropped)
        for seed in (1, 2):
            self.assert_like_seeded_torch(ours, theirs, seed)
        self.assertFalse(torch.equal(*ours()))
