import math
import warnings

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_native
from tests import strategies
from tests.support import DTYPES, FLOATS, INTEGERS, OpTest, also_as_if_large, also_on_gpu, seeded
from torch_native.dispatch.declaration import OPS


@also_as_if_large
@also_on_gpu
class Layouts(OpTest):
    def check_exactly(self, x, dim):
        """Small integers add up exactly in any order, so one lost or repeated element shows."""
        x.untyped_storage().copy_(
            self.random(x.untyped_storage().nbytes() // x.element_size(), dtype=torch.int8)
            .to(x.dtype)
            .untyped_storage()
        )
        self.assert_same_bits(torch_native.sum(x, dim, dtype=torch.float32), x.double().sum(dim).float() + 0)

    def test_rows_of_every_class_at_both_alignments(self):
        for length in (1, 2, 3, 7, 8, 9, 49, 64, 129, 256, 1000, 1024, 4097, 8192, 16384, 20001, 70000, 300001):
            for offset in (0, 3):
                with self.subTest(length=length, offset=offset):
                    self.check_exactly(self.strided((3, length), (length, 1), offset, torch.bfloat16), 1)

    def test_many_short_rows(self):
        for length in (2, 3, 8, 12, 16, 49):
            with self.subTest(length=length):
                self.check_exactly(self.random(3_000_001 // length // 2, length, dtype=torch.bfloat16), 1)

    def test_columns(self):
        for shape in (
            (2, 64),
            (8, 1001),
            (33, 8),
            (100, 3),
            (512, 512),
            (1025, 129),
            (600, 1600),
            (300, 4416),
            (40001, 3),
            (30000, 16),
            (3, 300000),
        ):
            with self.subTest(shape=shape):
                self.check_exactly(self.random(*shape, dtype=torch.bfloat16), 0)

    def test_columns_whose_rows_are_folded(self):
        for shape, dim in (((12800, 3), 0), ((3200, 65), 0), ((2, 6400, 5), 1), ((2, 4, 3200, 6), (0, 2))):
            with self.subTest(shape=shape):
                x = self.random(*shape, dtype=torch.bfloat16)
                if self.as_if_large:
                    first = torch_native.explain("sum", x, dim).plan.launches[0].config
                    self.assertEqual((first.width, first.unaligned, first.writes_partials), (8, False, True))
                self.check_exactly(x, dim)
                self.assert_like_torch("mean", x, dim)

    def test_short_unaligned_columns_take_half_a_vector_if_that_is_aligned(self):
        for columns, width in ((1004, 4), (1002, 1)):
            for rows in (3, 13):
                x = self.random(rows, columns, dtype=torch.bfloat16)
                if self.as_if_large:
                    self.assertEqual(torch_native.explain("sum", x, 0).plan.launches[0].config.width, width)
                self.check_exactly(x, 0)
                self.assert_like_torch("argmax", x, 0)

    def test_split_paths_are_reached(self):
        if self.as_if_large:
            self.skipTest("these shapes are chosen for an H100")
        for shape, dim in (((1, 1 << 20), 1), ((60000, 16), 0)):
            x = self.random(*shape, dtype=torch.bfloat16)
            self.assertEqual(len(torch_native.explain("sum", x, dim).plan.launches), 2)
            self.check_exactly(x, dim)
        x = self.random(1, 70000, dtype=torch.bfloat16)
        self.assertGreater(torch_native.explain("sum", x, 1).plan.launches[0].cluster, 1)

    def test_several_dims_and_views(self):
        def make(*shape):
            return self.random(*shape, dtype=torch.bfloat16)

        views = {
            "NCHW bias": (make(6, 5, 7, 7), (0, 2, 3)),
            "NCHW bias, split": (make(40, 2, 96, 96), (0, 2, 3)),
            "channels_last pool": (make(3, 7, 7, 24).permute(0, 3, 1, 2), (2, 3)),
            "narrow channels_last": (make(2, 90, 90, 3).permute(0, 3, 1, 2), (2, 3)),
            "middle": (make(9, 8, 40), 1),
            "odd middle": (make(9, 70, 21), 1),
            "outer and inner": (make(30, 20, 2), (0, 2)),
            "row stride": (make(9, 300)[:, 100:228], 1),
            "stepped rows": (make(9, 300)[:, ::3], 1),
            "stepped columns": (make(90, 30)[:, ::3], 0),
            "transposed": (make(40, 24).T, None),
            "broadcast kept": (make(1, 40).expand(5, 40), 1),
            "broadcast reduced": (make(1, 40).expand(50, 40), 0),
            "overlapping windows": (make(100).unfold(0, 20, 1), 1),
            "nothing merges": (make(4, 6, 4, 6, 4, 6)[::2, ::2, 1:, ::2, 1:, 1:], (0, 2, 4)),
        }
        for name, (x, dim) in views.items():
            with self.subTest(name):
                self.check_exactly(x, dim)

    def test_storage_that_starts_unaligned(self):
        whole = self.random(300, dtype=torch.float16)
        for start, end in ((1, 6), (3, 20), (5, 300)):
            x = torch.from_dlpack(whole[start:end])
            self.assertNotEqual(x.untyped_storage().data_ptr() % 16, 0)
            self.assert_like_torch("sum", x)

    def test_random_calls(self):
        @seeded(150)
        @given(st.data())
        def check(data):
            shape = data.draw(strategies.shapes())
            dtype = data.draw(st.sampled_from([torch.float32] * 6 + [torch.bfloat16, torch.int32]))
            x = self.strided(*data.draw(strategies.layouts(shape)), dtype)
            name = data.draw(st.sampled_from(["sum", "sum", "mean"]))
            self.compare_with_torch(name, x, data.draw(strategies.dims(len(shape))), data.draw(st.booleans()))

        check()


@also_as_if_large
@also_on_gpu
class Dtypes(OpTest):
    def test_every_dtype(self):
        for dtype in DTYPES:
            with self.subTest(dtype=dtype):
                self.assert_like_torch("sum", self.random(5, 333, dtype=dtype), 1)
                self.assert_like_torch("sum", self.random(70, 32, dtype=dtype), 0)
                is_valid = self.compare_with_torch("mean", self.random(5, 333, dtype=dtype), 1)
                self.assertEqual(is_valid, dtype.is_floating_point or dtype.is_complex)

    def test_each_element_is_cast_first(self):
        pairs = [(torch.float32, dtype) for dtype in DTYPES] + [(dtype, torch.float32) for dtype in DTYPES]
        pairs += [
            (torch.int64, torch.int8),
            (torch.float64, torch.bfloat16),
            (torch.complex128, torch.bool),
            (torch.uint8, torch.int8),
        ]
        for source, target in pairs:
            with self.subTest(source=source, target=target), warnings.catch_warnings(action="ignore"):
                x = self.random(4, 32, dtype=source)
                x = x.abs() * 9 if target in INTEGERS and source in FLOATS else x
                torch.testing.assert_close(torch_native.sum(x, 1, dtype=target), x.to(target).sum(1, dtype=target))

    def test_dtypes_that_can_only_be_read(self):
        codes = torch.arange(256, dtype=torch.uint8, device=self.device)[:, None]
        for dtype in (
            torch.float8_e4m3fn,
            torch.float8_e5m2,
            torch.float8_e4m3fnuz,
            torch.float8_e5m2fnuz,
            torch.float8_e8m0fnu,
        ):
            with self.subTest(dtype=dtype):
                actual = torch_native.sum(codes.view(dtype), 1, dtype=torch.float32).cpu()
                torch.testing.assert_close(
                    actual, codes.cpu().view(dtype).float()[:, 0], rtol=0, atol=0, equal_nan=True
                )
        for dtype in (torch.uint16, torch.uint32, torch.uint64):
            top = torch.iinfo(dtype).max
            x = self.tensor([top, 2], dtype)
            self.assertEqual(torch_native.sum(x).item(), (top + 2) % 2**64)
            self.assertEqual(torch_native.sum(x, dtype=torch.float64).item(), float(top + 2))

    def test_casts_that_wrap_truncate_or_overflow(self):
        self.assertEqual(torch_native.sum(self.tensor([0.6, 0.6, 0.6]), dtype=torch.int32).item(), 0)
        self.assertEqual(torch_native.sum(self.tensor([100, 100]), dtype=torch.int8).item(), -56)
        self.assertEqual(torch_native.sum(self.tensor([2**63 - 1, 1])).item(), -(2**63))
        self.assertEqual(torch_native.sum(self.tensor([200] * 64, torch.uint8)).item(), 12800)
        self.assertEqual(torch_native.sum(self.tensor([2, 255, 0], torch.uint8).view(torch.bool)).item(), 2)
        for op in (torch_native.sum, torch_native.mean):
            self.assertTrue(op(self.tensor([70000.0, -70000.0]), dtype=torch.float16).isnan())

    def test_halves_accumulate_in_float32(self):
        self.assertEqual(torch_native.mean(self.tensor([60000, 60000], torch.float16)).item(), 60000)
        self.assertEqual(
            torch_native.mean(torch.full((1 << 20,), 60000, dtype=torch.float16, device=self.device)).item(), 60000
        )

    def test_special_values(self):
        self.assert_same_bits(torch_native.sum(self.tensor([-0.0, -0.0])), self.tensor(0.0))
        self.assert_same_bits(torch_native.sum(self.tensor([1e-45, 1e-45])), self.tensor(3e-45))
        for values in ([1, math.nan], [1, math.inf], [math.inf, -math.inf]):
            self.assert_like_torch("sum", self.tensor(values))

    def test_neighbouring_nans_do_not_leak_into_a_row(self):
        x = torch.full((5, 45), math.nan, device=self.device)
        x[:, 3:40] = 1
        self.assertEqual(torch_native.sum(x[:, 3:40], 1).tolist(), [37] * 5)

    def test_negative_and_conjugate_views(self):
        z = self.tensor([1 + 2j])
        self.assertEqual(torch_native.sum(z.conj().imag).item(), -2)
        self.assertEqual(torch_native.sum(z.conj()).item(), 1 - 2j)


@also_on_gpu
class Arguments(OpTest):
    def test_spellings_of_dim(self):
        x = self.random(3, 8)
        for keywords in (
            {},
            {"dim": None},
            {"dim": []},
            {"dim": ()},
            {"axis": 1},
            {"axis": -1, "keepdims": True},
            {"dim": np.int64(1)},
        ):
            self.assert_like_torch("sum", x, **keywords)
        self.assert_like_torch("sum", x, 1, dtype=float)
        torch.testing.assert_close(torch_native.sum(input=x, dim=1), x.sum(1))

    def test_empty_and_zero_dimensional(self):
        for name in ("sum", "mean"):
            for shape, dim in (((), 0), ((), -1), ((), None), ((0,), 0), ((3, 0), 1), ((3, 0), 0), ((0, 0), 1)):
                self.assert_like_torch(name, self.random(*shape), dim, True)

    def test_errors_are_torchs(self):
        x = self.random(3, 8)
        torch_native.sum(x, 1), torch_native.sum(x, (1,))  # a cached plan must not answer for an equal key
        for arguments in ((2,), (-3,), ((0, 0),), ((1, -1),), (1.0,), (True,), ((1.0,),), (1, 1), ("a",)):
            with self.subTest(arguments):
                self.assert_refused_like_torch("sum", x, *arguments)
        self.assert_refused_like_torch("mean", x.int())
        for keywords in (
            {"dtype": torch.int32},
            {"dtype": [1]},
            {"dim": 0, "axis": 0},
            {"dims": 0},
            {"dim": 0, "out": 1},
        ):
            self.assert_refused_like_torch("mean", x, **keywords)
        self.assert_refused_like_torch("sum", [1, 2])

    def test_an_empty_input_with_huge_strides(self):
        x = torch.empty(2, 0, 2**31 + 8, device=self.device)
        self.assertEqual(torch_native.sum(x, (1, 2)).tolist(), [0, 0])

    def test_out_keeps_its_strides_and_its_gaps(self):
        x, whole = self.random(4, 8, 16), torch.full((16, 9), 7.0, device=self.device)
        out, version = whole[:, 1::2].T, whole._version
        self.assertIs(torch_native.sum(x, 1, out=out), out)
        torch.testing.assert_close(out, x.sum(1))
        self.assertTrue((whole[:, ::2] == 7).all())
        self.assertEqual(whole._version, version + 1)

    def test_out_at_an_odd_address(self):
        x, out = self.random(2, 64), self.random(65)[1:]
        torch_native.sum(x, 0, out=self.random(64))
        torch.testing.assert_close(torch_native.sum(x, 0, out=out), x.sum(0))

    def test_out_is_resized(self):
        x = self.random(4, 8)
        with warnings.catch_warnings(action="error"):
            torch.testing.assert_close(torch_native.mean(x, 1, out=self.random(0)), x.mean(1))
        with self.assertWarnsRegex(UserWarning, "resized"):
            torch.testing.assert_close(torch_native.mean(x, 1, out=self.random(2, 3)), x.mean(1))

    def test_out_dtype_acts_as_dtype(self):
        x, out = self.tensor([[0.6, 0.6, 1.6]]), self.tensor([9], torch.int32)
        self.assertEqual(torch_native.sum(x, 1, out=out).item(), 1)
        self.assert_refused_like_torch("sum", x, 1, dtype=torch.float32, out=out)
        self.assertEqual(out.item(), 1)

    def test_out_may_be_a_negative_view_or_part_of_the_input(self):
        x, out = self.random(3, 8), self.random(3, dtype=torch.complex64).conj().imag
        torch.testing.assert_close(torch_native.sum(x, 1, out=out), x.sum(1))
        expected = x.sum(0)
        torch.testing.assert_close(torch_native.sum(x, 0, out=x[0]), expected)

    def test_out_may_grow_into_the_input(self):
        for _ in range(2):
            whole = torch.arange(8200.0, device=self.device)
            x = whole[8:].view(4, -1)
            expected = x.sum(0)
            self.assert_same_bits(torch_native.sum(x, 0, out=whole[:0]), expected)
            self.assertFalse(self.inputs_of("sum", x, 0, out=whole[:0])[0] is x)
            self.assertIs(self.inputs_of("sum", x[2:], 0, out=whole[:0])[0]._base, whole)

    def inputs_of(self, name, *args, **kwargs):
        return OPS[name].prepare(*args, **kwargs).inputs

    def test_an_empty_out_that_requires_grad_is_resized_under_no_grad(self):
        x = self.random(4, 8)
        with torch.no_grad():
            for _ in range(2):
                out = self.random(0).requires_grad_()
                torch.testing.assert_close(torch_native.sum(x, 1, out=out), x.sum(1))
            with self.assertWarnsRegex(UserWarning, "resized"):
                torch.testing.assert_close(torch_native.sum(x, 1, out=self.random(2).requires_grad_()), x.sum(1))
