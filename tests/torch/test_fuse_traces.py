"""One trace of a fused function holds for every size, and for a number that keeps changing."""

import math
from dataclasses import replace
from unittest import mock

import torch
from torch.nn import functional

from examples import fused as examples
from tests.support import also_on_gpu
from tests.torch.test_fuse_capture import CaptureTest, Gain
from torch_native import StrictError, fuse
from torch_native.dispatch.replay import Entry
from torch_native.fusion import captures
from torch_native.planning.host_tuning import HOST
from torch_native.runtime import kernel_cache

STEP = 0


@also_on_gpu
class OneTrace(CaptureTest):
    def test_for_every_size(self):
        def masked_softmax(x, mask):
            return (x / math.sqrt(x.shape[-1])).masked_fill(mask, -1e4).softmax(-1)

        def norms(x, weight):
            normed = functional.layer_norm(x, x.shape[-1:], weight) + functional.rms_norm(x, x.shape[-1:], weight)
            return normed.view(-1, x.shape[-1]), x.var(-1) + x.logsumexp(-1) + x.norm(dim=-1) + x.mean(-1)

        functions = fuse(masked_softmax), fuse(norms), fuse(examples.softcapped_loss.__wrapped__)
        for batch, length in ((4, 4), (3, 8), (5, 4), (8, 8), (2, 28)):
            x = self.random(batch, 4, length)
            self.assert_like_eager(functions[0], x, self.random(batch, 1, length) > 0)
            self.assert_like_eager(functions[1], x, self.random(length))
            self.assert_like_eager(functions[2], x, self.labels(x))
        self.assertEqual(self.captures.call_count, 3)

    def test_for_a_view_of_any_tensor(self):
        function = fuse(lambda x: x.softmax(-1))
        for x in (self.random(64).view(4, 16), self.x, self.random(1, 6, 16)[0], self.random(9, 16)[:5]):
            torch.testing.assert_close(function(x), x.softmax(-1))
        self.assertEqual(self.captures.call_count, 1)

    def test_new_sizes_and_numbers_stay_in_cpp(self):
        function = fuse(lambda x, scale, step: ((x * scale + step).square().mean(-1) * x.shape[-1] ** -0.5).sum())
        for step in (2, 3):
            self.assert_like_eager(function, self.random(step + 3, 116 + 4 * step), 0.3 * step, step)
        compiled = kernel_cache.compiled_count
        with mock.patch.object(Entry, "_load", side_effect=AssertionError("decided in Python")):
            for step, length in ((4, 100), (5, 104), (6, 108)):
                self.assert_like_eager(function, self.random(6, length), 0.3 * step, step)
        self.assertEqual((self.captures.call_count, kernel_cache.compiled_count), (2, compiled))

    def test_a_number_gives_the_same_bits_once_it_has_changed(self):
        def function(x, a, n):
            return (x / a + a).clamp(max=a).masked_fill(x > a, a).sum() * a, x.long() * n, x**a

        x = self.x.abs()
        changing = fuse(function)
        for a, n in ((0.3, 3), (0.7, 2**40 + 1), (2.0, -5), (0.3, 3)):
            torch.testing.assert_close(changing(x, a, n), fuse(function)(x, a, n), rtol=0, atol=0)
            self.assert_like_eager(changing, x, a, n)

    def test_a_counter_in_a_global_or_a_module(self):
        @fuse
        def counting(x):
            global STEP
            STEP += 1
            return x * STEP

        module = Gain(16).to(self.device)
        first = STEP + 1
        for step in range(first, first + 8):
            self.assert_same_bits(counting(self.x), self.x * step)
            module(self.x)
        self.assertEqual((STEP, module.calls), (first + 7, 8))
        self.assertLessEqual(self.captures.call_count, 3 + 2)

    def test_a_changing_number_is_checked_in_each_call(self):
        function = fuse(lambda x, a: (x / a, x.masked_fill(x > 0, a)))
        x = self.x.half()
        for a in (1.0, 2.0, 0.0, -0.0, math.inf):
            torch.testing.assert_close(function(x, a), function.__wrapped__(x, a), rtol=0, atol=0)
        with self.lenient(), self.assertRaisesRegex(RuntimeError, "without overflow"):
            function(x, 1e9)

    def test_tracing_ends_if_it_never_settles(self):
        names = ["a"]
        function = fuse(lambda x: x * len(names[0]))
        with mock.patch.object(captures, "HOST", replace(HOST, captures_of_a_kind=2)):
            for _ in range(4):
                names[0] += "a"
                with self.lenient():
                    self.assert_same_bits(function(self.x), self.x * len(names[0]))
            self.assertRaisesRegex(StrictError, "keeps changing", function, self.x)
            self.assertEqual(self.captures.call_count, 2)
            function(self.x.double())
            torch.compiler.reset()
            function(self.x)
