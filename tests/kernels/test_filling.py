import math

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_native
from tests import strategies
from tests.support import BITS_ONLY, DTYPES, OpTest, also_as_if_large, also_on_gpu, seeded
from torch_native.runtime import kernel_cache


@also_as_if_large
@also_on_gpu
class Filling(OpTest):
    def check(self, whole, view, value):
        """Compares the whole buffer, so that the view's gaps and both sides of it are guard bytes."""
        expected = whole.clone()
        view(expected).fill_(value)
        target = view(whole)
        self.assertIs(torch_native.fill_(target, value), target)
        self.assert_same_bits(whole, expected)

    def test_every_dtype(self):
        for dtype in DTYPES + BITS_ONLY:
            with self.subTest(dtype=dtype):
                self.check(self.random(300, dtype=dtype), lambda x: x[3:-5], 3)
                self.check(self.random(64, dtype=dtype), lambda x: x, self.tensor(3.0))

    def test_views(self):
        views = (
            lambda x: x[:, ::2],
            lambda x: x[:, 8:136],
            lambda x: x[1:, 3:-2].T,
            lambda x: x[:, 1:4],
            lambda x: x[2, 5],
            lambda x: x[:0],
        )
        for view in (*views, lambda x: x[:1].expand(3, 200), lambda x: x[0].unfold(0, 5, 3)):
            self.check(self.random(9, 200, dtype=torch.bfloat16), view, 1.5)
        self.check(self.random(9, dtype=torch.complex64), lambda x: x.conj(), 1 + 2j)
        self.check(self.random(9, dtype=torch.complex64), lambda x: x.conj().imag, 2)

    def test_values_arrive_whole_and_compile_nothing(self):
        torch_native.fill_(self.random(16), 1)
        compiled = kernel_cache.compiled_count
        for dtype, values in (
            (torch.int64, (2**53 + 1, -(2**63), True, np.int64(7), 2.9)),
            (torch.uint64, (2**64 - 1,)),
            (torch.float32, (0.0, -0.0, 0, math.inf, np.float32(0.1), False)),
            (torch.float64, (0.1, 1e300)),
            (torch.complex128, (1 - 2j, complex(0.0, -0.0), 0j, 3)),
            (torch.bool, (0.5, 0, 2)),
        ):
            for value in values:
                with self.subTest(dtype=dtype, value=value):
                    self.check(self.random(16, dtype=dtype), lambda x: x, value)
        self.assertEqual(kernel_cache.compiled_count, compiled)

    def test_values_out_of_range_are_refused(self):
        for dtype, value in ((torch.int8, 128), (torch.float16, 70000), (torch.int32, math.nan), (torch.float32, 1j)):
            x = self.random(4, dtype=dtype)
            before = x.clone()
            with self.assertRaisesRegex(RuntimeError, "overflow"):
                torch_native.fill_(x, value)
            self.assert_same_bits(x, before)
        self.assertRaises(TypeError, torch_native.fill_, x, "1")
        self.assertRaisesRegex(RuntimeError, "0-dimension", torch_native.fill_, x, self.random(1))

    def test_a_tensor_value_casts_unchecked_and_may_alias_the_target(self):
        x = self.random(50000, dtype=torch.int8)
        self.assertEqual(torch_native.fill_(x, self.tensor(129)).unique().tolist(), [-127])
        x = self.random(50000)
        for value in (x[7], x.view(torch.int32)[7]):
            expected = torch.full_like(x, value.item())
            self.assert_same_bits(torch_native.fill_(x, value), expected)

    def test_out_of_place_has_the_strides_of_empty_like(self):
        for x in (
            self.random(2, 3, 4).permute(2, 0, 1),
            self.random(6, 4)[::2].T,
            self.random(1, 4).expand(3, 4),
            self.random(),
        ):
            before = x.clone()
            self.assert_like_torch("fill", x, 2)
            self.assert_like_torch("fill", x, self.tensor(2))
            self.assert_same_bits(x, before)

    def test_in_place_rules(self):
        x = self.random(4)
        version = x._version
        self.assertIs(torch_native.zero_(x), x)
        self.assertEqual((x.tolist(), x._version), ([0] * 4, version + 1))
        self.assertRaisesRegex(RuntimeError, "leaf", torch_native.fill_, x.requires_grad_(), 1)
        with torch.no_grad():
            self.assertEqual(torch_native.fill_(x, 1).tolist(), [1] * 4)
        with torch.inference_mode():
            x = torch_native.zero_(self.random(4))
        self.assertRaisesRegex(RuntimeError, "nference", torch_native.zero_, x)

    def test_a_tensor_value_cannot_fill_elements_that_share_memory(self):
        x = self.tensor([1.0]).expand(3)
        self.assertRaisesRegex(RuntimeError, "single memory location", torch_native.fill_, x, self.tensor(2.0))
        self.assertEqual(x.tolist(), [1] * 3)

    def test_random_views(self):
        @seeded(60)
        @given(st.data())
        def check(data):
            layout = data.draw(strategies.layouts(data.draw(strategies.shapes())))
            dtype = data.draw(st.sampled_from([torch.uint8, torch.float32]))
            size = self.strided(*layout, dtype).untyped_storage().nbytes() // dtype.itemsize
            self.check(self.random(size + 16, dtype=dtype), lambda x: x.as_strided(*layout), 101)

        check()
