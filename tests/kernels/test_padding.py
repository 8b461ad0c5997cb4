"""`pad`, `roll` and `flip`."""

import os
from itertools import product
from unittest import mock

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import torch_native
from tests import strategies
from tests.support import TORCH_ERRORS, OpTest, also_as_if_large, also_on_gpu, seeded

half = torch.bfloat16
MODES = ("constant", "reflect", "replicate", "circular")


@also_as_if_large
@also_on_gpu
class Rearranging(OpTest):
    def check(self, name, x, *args):
        """Only CUDA's strides count: its rolls and mirrored pads are contiguous, where the CPU's follow the input."""
        is_circular = args[1:2] == ("circular",)  # torch's reads corners that it has yet to write, which initcheck sees
        if (self.device == "cuda" and not is_circular) or name == "flip" or args[1:2] == ("constant",):
            return self.compare_with_torch(name, x, *args)
        try:
            expected = (functional.pad if name == "pad" else torch.roll)(x.cpu(), *args).to(self.device)
        except TORCH_ERRORS:
            return self.assert_refused_like_torch(name, x, *args)
        actual = getattr(torch_native, name)(x, *args)
        self.assertTrue(actual.is_contiguous())
        self.assert_same_bits(actual, expected)
        return True

    def test_images_in_each_mode_and_format_take_one_launch(self):
        x = self.random(2, 8, 9, 140, dtype=half)
        for mode, amounts in product(MODES, ((0, 1, 0, 1), (2, 3, 1, 2), (-1, 2, 3, -2))):
            with self.subTest(mode, amounts=amounts):
                self.assertEqual(len(torch_native.explain("pad", x, amounts, mode).plan.launches), 1)
                self.assertTrue(self.check("pad", x, amounts, mode))
                self.assertTrue(self.check("pad", x.contiguous(memory_format=torch.channels_last), amounts, mode))

    def test_every_amount_along_one_dim(self):
        x = self.random(2, 3)
        for mode, amounts in product(MODES[:3], product(range(-4, 5), repeat=2)):
            with self.subTest(mode, amounts=amounts):
                self.check("pad", x, amounts, mode)

    def test_the_constant(self):
        for dtype, value in (
            (half, -0.0),
            (half, float("nan")),
            (torch.int8, 127),
            (torch.bool, 2),
            (torch.int64, 1e18),
        ):
            self.assertTrue(self.check("pad", self.random(3, 5, dtype=dtype), (1, 2), "constant", value))
        self.assertTrue(self.check("pad", self.random(0, 5), (1, 2, 1, 0), "constant", 3))
        self.assertTrue(self.check("pad", self.random(3, 5, dtype=torch.complex64).conj(), (1, 2), "constant", 3))

    def test_errors_are_torchs(self):
        x = self.random(2, 3, 4, dtype=torch.int8)
        for name, *args in (
            ("pad", (1,)), ("pad", (1, 1) * 4), ("pad", (1, 1), "constant", 128), ("pad", (1, 1), "reflect", 1),
            ("pad", (1, 1), "mirror"), ("pad", (5, 0), "circular"), ("pad", (1, 1) * 3, "replicate"), ("pad", 1),
            ("roll", (1, 2)), ("roll", (1,), (0, 1)), ("roll", 1, 3), ("roll", ()), ("flip", (0, -3)), ("flip", (3,)),
        ):  # fmt: skip
            with self.subTest(name, args=args):
                self.assert_refused_like_torch(name, x, *args)

    def test_long_rolls_and_flips(self):
        for x in (self.random(3, 14, 14, 64, dtype=half), self.random(5, 3, 7, 301, dtype=torch.uint8)):
            for dims in ([3], [1, 2], [0, 1, 2, 3]):
                self.assertTrue(self.check("roll", x, [-3] * len(dims), dims))
                self.assertTrue(self.check("flip", x, dims))
            self.assertTrue(self.check("roll", x.transpose(1, 3), 12345))

    def test_what_moves_nothing_still_copies(self):
        x = self.random(4, 3)
        for result in (torch_native.roll(x, 8, 0), torch_native.flip(x, []), torch_native.pad(x, (0, 0))):
            self.assert_same_bits(result, x)
            self.assertNotEqual(result.data_ptr(), x.data_ptr())

    def test_random_calls(self):
        @seeded(150)
        @given(st.data())
        def check(data):
            x = self.strided(*data.draw(strategies.layouts(data.draw(strategies.shapes()))), half)
            name = data.draw(st.sampled_from(["roll", "flip", *MODES]))
            dims = data.draw(st.lists(st.integers(-x.dim(), max(0, x.dim() - 1)), max_size=3))
            if name == "flip":
                self.check(name, x, dims)
            elif name == "roll":
                self.check(name, x, [data.draw(st.integers(-50, 50)) for _ in dims or [0]], dims)
            else:  # torch's circular pad reads what it has yet to write if it crops as well
                amounts = [data.draw(st.integers(0 if name == "circular" else -2, 3)) for _ in 2 * dims]
                self.check("pad", x, amounts, name)

        check()


@also_on_gpu
class Enabled(OpTest):
    def served(self, work):
        expected = work()
        torch_native.report(reset=True)
        with torch_native.enabled():
            actual = work()
        self.assert_same_kind(actual, expected)
        self.assert_same_bits(actual, expected)
        self.assertFalse(torch_native.report().declined)
        return dict(torch_native.report().served)

    def test_atens_copies_are_taken_over(self):
        x = self.random(4, 6, 8)
        for work in (x.mT.contiguous, x.half, lambda: x.mT.reshape(-1), lambda: x.to(torch.float8_e4m3fn)):
            self.assertEqual(self.served(work), {"copy_": 1})
        self.assertEqual(
            self.served(lambda: functional.pad(x, (1, 1)).roll(1, 0).flip(1)), dict.fromkeys(("pad", "roll", "flip"), 1)
        )

    def test_autocasts_casts_are_taken_over(self):
        x = self.random(8, 8)  # not a matrix product, whose stores initcheck does not see
        self.assertEqual(self.served(torch.autocast(self.device, half)(lambda: x.prelu(x[0]))), {"copy_": 2})

    def test_what_stays_with_aten_is_no_error(self):
        x = self.random(4, 6, 8)
        self.assertEqual(os.environ["TORCH_NATIVE_STRICT"], "1")
        for work in (
            x.clone,
            x.mT.clone,
            lambda: x[..., 0].copy_(x[..., 1]),
            lambda: x.view(torch.bits16).mT.contiguous().view(half),
        ):
            self.assertEqual(self.served(work), {})

    def test_an_overlap_is_decided_once(self):
        x, other = self.random(4, 6), self.random(4, 6)
        with mock.patch.dict(os.environ, TORCH_NATIVE_STRICT="0"), torch_native.enabled():
            for source in (other, other, x):
                x[:, 0] = source[:, 1]
            with (
                self.only_replays(),
                mock.patch.object(torch_native.ops.copies.copy, "describe", side_effect=AssertionError),
            ):
                x[:, 0] = x[:, 1]
        self.assert_same_bits(x[:, 0], x[:, 1])
