"""Layer norm and RMS norm: precision, options, ATen's two halves, and errors."""

from itertools import product

import torch
from torch.nn import functional

import torch_native
from tests.row_support import NORMS, RowTest
from tests.support import also_on_gpu

aten, half = torch.ops.aten, torch.bfloat16


@also_on_gpu
class Norms(RowTest):
    def test_a_large_mean_costs_no_more_than_in_torch(self):
        for x in (self.random(8, 2304) + 1e4, torch.full((8, 2304), 12345.678, device=self.device)):
            exact = functional.layer_norm(x.double(), (2304,))
            ours, theirs = ((each.layer_norm(x, (2304,)) - exact).abs().max() for each in (torch_native, functional))
            self.assertLessEqual(ours, max(theirs, 1e-6))

    def test_a_constant_row_normalises_to_zero_however_large(self):
        for length, value in product((2, 77, 2304), (1000.1, -7e10, 1e30, 3e38)):
            x = torch.full((3, length), value, device=self.device)
            for function in (torch_native.layer_norm, torch_native.fuse(lambda *args: functional.layer_norm(*args))):
                self.assertFalse(function(x, (length,)).any(), (length, value))

    def test_an_infinity_spoils_its_whole_row(self):
        x = self.tensor([[1, torch.inf, 2], [-torch.inf, 1, 2]])
        self.assertTrue(torch_native.layer_norm(x, (3,)).isnan().all())
        self.assertTrue(torch_native.group_norm(x, 1).isnan().all())

    def test_weights_may_be_absent_or_zero(self):
        x, weight = self.random(37, 49), self.random(49)
        for affine in ((), (weight * 0,), (None, weight)):
            self.assert_accurate("layer_norm", x, (49,), *affine)
        self.assert_accurate("rms_norm", x, (49,), weight * 0, eps=1e-5)
        self.assert_accurate("rms_norm", x.view(37, 7, 7), (7, 7), eps=1e-5)

    def test_an_rms_weight_of_another_dtype(self):
        results = self.assert_accurate("rms_norm", self.random(37, 128, dtype=half), (128,), self.random(128), 1e-5)
        self.assertEqual([each.dtype for each in results], [half, half, torch.float32])

    def test_the_default_eps_is_that_of_the_type_computed_in(self):
        for dtype, wide in ((half, torch.float32), (torch.float64, torch.float64)):
            x = self.random(5, 64, dtype=dtype) * torch.finfo(wide).eps ** 0.5
            self.assert_same_bits(
                torch_native.rms_norm(x, (64,)), torch_native.rms_norm(x, (64,), eps=torch.finfo(wide).eps)
            )

    def test_an_empty_batch_has_zero_weight_gradients(self):
        for name in NORMS:
            _, _, *of_weights = self.assert_accurate(name, *self.arguments(name, self.random(0, 49)))
            self.assertFalse(any(map(torch.any, of_weights)))
            self.assert_accurate(name, *self.arguments(name, self.random(3, 0)))

    def test_atens_halves_and_every_output_mask(self):
        x, gradient, weight, bias = self.random(2, 5, 49), self.random(2, 5, 49), self.random(49), self.random(49)
        _, mean, rstd = expected = aten.native_layer_norm(x, [49], weight, bias, 1e-5)
        with torch_native.enabled():
            torch.testing.assert_close(aten.native_layer_norm(x, [49], weight, bias, 1e-5), expected)
        for mask, shape in zip(product((False, True), repeat=3), [mean.shape, (10,)] * 4, strict=True):
            arguments = gradient, x, [49], mean.view(shape), rstd.view(shape), weight, bias, mask
            expected = aten.native_layer_norm_backward(*arguments)
            with torch_native.enabled():
                for _ in range(2):  # the second is replayed
                    torch.testing.assert_close(aten.native_layer_norm_backward(*arguments), expected)

    def test_the_statistics_of_16_bit_rows_are_float32(self):
        x = self.random(2, 5, 128, dtype=half)
        with torch_native.enabled():
            statistics = (
                *aten.native_layer_norm(x, [128], None, None, 1e-5)[1:],
                aten._fused_rms_norm(x, [128], None, None)[1],
            )
        self.assertEqual({(each.shape, each.dtype) for each in statistics}, {((2, 5, 1), torch.float32)})

    def test_errors(self):
        x, weight = self.random(5, 64), self.random(64)
        for name, args in product(
            NORMS, ((x, (63,)), (x, ()), (x, (1, 5, 64)), (x, (64,), weight[1:]), (x.long(), (64,)))
        ):
            with self.subTest(name=name, shape=args[1]):
                self.assert_refused(name, *args)
        self.assert_refused("layer_norm", x, (64,), weight.double())
        self.assert_refused("layer_norm", x, (64,), None, weight[1:])
