"""`copy_`, `clone`, `contiguous` and `to`: torch's bits and strides, for any pair of layouts and dtypes."""

import random
import unittest
import warnings
from itertools import product
from math import prod

import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_native
from bench.harness.contestants import plan_of
from bench.suites.catalogue import SUITES
from tests import strategies
from tests.support import DTYPES, FLOAT8, GpuTest, OpTest, also_as_if_large, also_on_gpu, bits, meta, seeded
from torch_native import explain
from torch_native.runtime.kernel_cache import precompile

half = torch.bfloat16
EVERY_DTYPE = (*DTYPES, *FLOAT8, torch.uint16, torch.uint32, torch.uint64)
FORMATS = (torch.preserve_format, torch.contiguous_format, torch.channels_last, torch.channels_last_3d)


def storage_of(tensor):
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def is_tiled(*call):
    return [launch.config.tile_rank > 0 for launch in explain(*call).plan.launches] == [True]


class CopyTest(OpTest):
    def assert_copies(self, target, source):
        """The gaps in the target keep their bytes too."""
        expected = storage_of(target).clone()
        expected.view(target.dtype).as_strided(target.shape, target.stride(), target.storage_offset()).copy_(source)
        self.assertIs(torch_native.copy_(target, source), target)
        self.assertTrue(torch.equal(storage_of(target), expected), explain("copy_", target, source))


@also_as_if_large
@also_on_gpu
class Layouts(CopyTest):
    def test_layouts_that_share_no_long_run_go_through_a_tile(self):
        for shape, order, dtype, cast in (
            ((192, 144), (1, 0), torch.uint8, None),
            ((131, 277), (1, 0), torch.uint8, None),
            ((131, 77), (1, 0), torch.float32, half),
            ((96, 80), (1, 0), half, torch.float8_e4m3fn),
            ((50, 41), (1, 0), torch.int8, torch.float64),
            ((1201, 37), (1, 0), torch.float32, None),
            ((24, 1000), (1, 0), half, None),
            ((37, 45), (1, 0), torch.complex128, None),
            ((2, 4099, 3), (0, 2, 1), torch.uint8, None),
            ((2, 3, 1500), (0, 2, 1), torch.float32, None),
            ((901, 3, 5), (0, 2, 1), half, None),
            ((40, 33, 16), (1, 0, 2), half, None),
            ((20, 17, 99), (1, 0, 2), half, None),
            ((2, 3, 5, 2, 7, 3, 2, 5), (6, 1, 7, 4, 0, 5, 3, 2), half, None),
        ):
            with self.subTest(shape=shape, dtype=dtype):
                source = self.random(*shape, dtype=dtype).permute(order)
                target = self.random(*source.shape, dtype=cast or dtype)
                self.assertEqual(is_tiled("copy_", target, source), self.as_if_large)
                self.assert_copies(target, source)

    def test_a_tile_takes_gaps_and_broadcasts_on_either_side(self):
        x = self.random(140, 90, dtype=half)
        for target, source in (
            (self.random(45, 140, dtype=half), x[:, ::2].T),
            (self.random(90, 140, 3, dtype=half)[..., 1], x.T),
            (self.random(90, 150, dtype=half)[:, 3:143], x.T),
            (self.random(89, 7, 5, dtype=half)[..., :3], x.T[1:, :21].unflatten(1, (7, 3))),
            (self.random(90, 140, 3, dtype=half), x.T.unsqueeze(-1)),
        ):
            with self.subTest(target=target.stride(), source=source.stride()):
                self.assertEqual(is_tiled("copy_", target, source), self.as_if_large)
                self.assert_copies(target, source)

    def test_a_reduction_and_a_row_program_store_a_transposed_output_through_a_tile(self):
        x = self.random(61, 3, 53).permute(2, 1, 0)
        last = self.random(2, 9, 11, 21).permute(0, 3, 1, 2)
        for name, *args in (("amin", x, 1), ("var_mean", x, 1), ("argmax", x, 1)):
            self.assertEqual("transposed" in explain(name, *args).plan.launches[-1].kernel, self.as_if_large)
            self.assert_like_torch(name, *args)
        self.assertEqual("transposed" in explain("softmax", last, 1).plan.launches[-1].kernel, self.as_if_large)
        gradient = self.random(*last.shape)
        results = [softmax(last.requires_grad_(), 1) for softmax in (torch_native.softmax, torch.softmax)]
        torch.testing.assert_close(*([y, *torch.autograd.grad(y, last, gradient)] for y in results))

    def test_a_broadcast_along_the_innermost_dim_stores_vectors(self):
        for length in (256, 301):
            target, source = self.random(9, length, dtype=half), self.random(9, 1)
            if self.as_if_large:
                self.assertEqual(explain("copy_", target, source).plan.launches[0].vector_bytes, 16)
            self.assert_copies(target, source)

    def test_random_permutations(self):
        generator = random.Random(0)
        for _ in range(40):
            shape = [generator.choice((2, 3, 4, 5, 7, 8, 16, 17, 48)) for _ in range(generator.randint(2, 8))]
            while prod(shape) > 40000:
                shape.pop()
            dtype = generator.choice((torch.uint8, half, torch.float32, torch.float64))
            x = self.random(*shape, dtype=dtype).permute(generator.sample(range(len(shape)), len(shape)))
            self.assert_like_torch("contiguous", x)
            self.assert_like_torch("flip", x.contiguous(), generator.sample(range(len(shape)), 2))

    def test_random_pairs_of_layouts_and_dtypes(self):
        pairs = [(dtype, dtype) for dtype in (torch.uint8, half, torch.float64)]
        pairs += [(half, torch.float32), (torch.float32, torch.float16), (torch.int16, torch.bool)]

        @seeded(120)
        @given(st.data())
        def check(data):
            shape, dtypes = data.draw(strategies.shapes()), data.draw(st.sampled_from(pairs))
            source, target = (self.strided(*data.draw(strategies.layouts(shape)), dtype) for dtype in dtypes)
            if all(stride or extent < 2 for extent, stride in zip(shape, target.stride(), strict=True)):
                self.assert_copies(target, source)
            memory_format = data.draw(st.sampled_from(FORMATS))
            for name, *args in (("clone",), ("contiguous",), ("to", target.dtype)):
                self.compare_with_torch(name, source, *args, memory_format=memory_format)

        check()


@also_on_gpu
class Semantics(CopyTest):
    def test_the_input_itself_comes_back_where_torch_returns_it(self):
        last = self.random(2, 3, 4, 5).permute(0, 3, 1, 2)
        for x, (name, args, kwargs) in product(
            (last, last.contiguous(), last[:, ::2], last[:, :1]),
            (
                ("contiguous", (), {}),
                ("contiguous", (), {"memory_format": torch.channels_last}),
                ("to", (torch.float32,), {}),
                ("to", (last.device, torch.float32, False, True), {}),
                ("to", (self.device,), {"copy": True}),
                ("to", (last.double(),), {"non_blocking": True}),
                *(("to", (), {"memory_format": each}) for each in FORMATS[:3]),
            ),
        ):
            self.assert_like_torch(name, x, *args, **kwargs)
            results = (getattr(owner, name)(x, *args, **kwargs) for owner in (torch_native, torch.Tensor))
            self.assertEqual(*(result is x for result in results))

    def test_negated_and_conjugated_views_are_resolved(self):
        z = self.random(6, 5, dtype=torch.complex64)
        for x in (z.conj(), z.conj().imag, z.conj().T):
            self.assert_like_torch("clone", x)
            target = self.random(*x.shape, dtype=torch.complex64).conj()
            self.assert_same_bits(torch_native.copy_(target, x), x.to(torch.complex64))

    def test_a_bool_byte_that_is_not_0_or_1(self):
        x = self.tensor([[0, 1, 2, 255]] * 4, torch.uint8).view(torch.bool)
        for source in (x.T, x[:, ::2], x[:1].expand(4, 4), *[x] * (self.device == "cuda")):
            self.assert_like_torch("clone", source, memory_format=torch.contiguous_format)
            self.assert_like_torch("to", source, torch.int32)

    def test_complex_to_real_warns(self):
        with self.assertWarnsRegex(UserWarning, "discards the imaginary part"):
            torch_native.to(self.random(3, dtype=torch.complex64), torch.float32)

    def test_views_of_one_storage(self):
        x = self.random(8, 8)
        before = x.clone()
        for _ in range(2):
            torch_native.copy_(x, x)
            torch_native.copy_(x[:, ::2], x[:, 1::2])
            torch_native.copy_(x[:4], x[4:])
        self.assert_same_bits(x, before[4:, 1::2].repeat(2, 1).repeat_interleave(2, 1))

    def test_errors_are_torchs_and_change_nothing(self):
        x = self.random(4, 4)
        before = bits(x)
        for args in ((x[1:], x[:-1]), (x, x.T), (x[:1].expand(4, 4), x * 2), (x, x[:3] * 2), (x[0], x * 2), (x, "a")):
            self.assert_refused_like_torch("copy_", *args)
        for name in ("clone", "contiguous", "to"):
            self.assert_refused_like_torch(name, x.T, memory_format=torch.channels_last)
        self.assert_refused_like_torch("to", x, "no such device")
        self.assert_refused_like_torch("copy_", x.clone().requires_grad_(), x)
        self.assertTrue(torch.equal(bits(x), before))

    def test_copy_bumps_the_version_and_a_repeat_is_replayed(self):
        target, x = self.random(4, 6), self.random(6, 4).T
        calls = (
            lambda: torch_native.copy_(target, x),
            lambda: torch_native.contiguous(x),
            lambda: torch_native.clone(x, memory_format=torch.contiguous_format),
            lambda: torch_native.to(x, torch.float64).float(),
        )
        version = target._version
        for call in calls:
            call()
            with self.only_replays():
                self.assert_same_bits(call(), x)
        self.assertEqual(target._version, version + 2)


def awkward_values(dtype, device):
    """Every value of a narrow dtype. Of a wider one: each top 16 bits, with the rest 0, next to 0, or random."""
    size = dtype.itemsize // (1 + dtype.is_complex)
    if size == 1:
        return torch.arange(256, device=device).to(torch.uint8).view(dtype)
    top = torch.arange(1 << 16, device=device) << 8 * size - 16
    rest = [0, 1, -1, torch.randint(1 << 8 * size - 16, top.shape, device=device)] if size > 2 else [0]
    integers = {2: torch.int16, 4: torch.int32, 8: torch.int64}[size]
    return torch.cat([*(top + each for each in rest), torch.arange(-300, 300, device=device)]).to(integers).view(dtype)


@also_on_gpu
class Float8(OpTest):
    def test_casts_to_and_from_it(self):
        for dtype in FLOAT8:
            with self.subTest(dtype):
                for source, target in ((torch.float32, dtype), (dtype, torch.float32)):
                    x = awkward_values(source, self.device)
                    is_exact = self.device == "cuda" or target != torch.float32  # the CPU keeps a NaN's payload
                    self.assert_like_torch("to", x if is_exact else x[~x.float().isnan()], target)

    def test_values_that_a_second_rounding_would_move(self):
        """Torch's versions differ on these."""
        ties = [sign * (1 + odd * 2.0**-bits) for bits in (1, 3, 4, 8, 11) for odd in (1, 3) for sign in (1, -1)]
        values = [tie + nudge for tie in ties for nudge in (0, 2**-40, -(2**-40))] + [1e300, 1e-300, 65520 - 1e-9]
        x = self.tensor(values, torch.float64)
        for dtype in (torch.float16, half, *FLOAT8):
            with self.subTest(dtype):
                self.assert_like_torch("to", x, dtype)
        self.assert_like_torch("to", torch.complex(x, -x), torch.complex32)
        self.assert_like_torch("sum", x[:, None], 1, dtype=torch.float16)
        self.assert_same_bits(torch_native.fuse(lambda x: x.half())(x), x.half())
        denormals = self.tensor([each * 2.0**-127 for each in (0.5, 1, 1.25, 1.5, 1.75)])
        self.assert_like_torch("to", denormals, torch.float8_e8m0fnu)

    def test_in_cat_and_fill(self):
        parts, out = [self.random(3, 40), self.random(3, 9, dtype=half)], self.random(3, 49, dtype=FLOAT8[0])
        self.assert_same_bits(torch_native.cat(parts, 1, out=out), torch.cat(parts, 1).to(out.dtype))
        self.assert_same_bits(torch_native.fill_(out, parts[0][0, 0]), parts[0][0, 0].to(out.dtype).expand(3, 49))


class OnDevice(CopyTest, GpuTest):
    def test_every_pair_of_dtypes_has_torchs_bits(self):
        self.enterContext(warnings.catch_warnings(action="ignore"))
        calls = [(awkward_values(source, "cuda"), target) for source, target in product(EVERY_DTYPE, repeat=2)]
        calls = [(x, target) for x, target in calls if x.dtype != target]
        precompile((explain("to", *call).plan.launches[0].config for call in calls), torch_native.caps().architecture)
        for x, target in calls:
            with self.subTest(source=x.dtype, target=target):
                self.assert_like_torch("to", x, target)

    def test_a_copy_to_or_from_the_host_is_torchs_and_no_error(self):
        x = torch.randn(64, 64)
        with torch_native.enabled():
            there = torch_native.copy_(torch.empty(64, 64, device="cuda"), x.T)
            for back in (torch_native.to(there, "cpu"), there.cpu(), x.T.cuda().half().cpu()):
                self.assert_same_bits(back, x.T.to(back.dtype))

    def test_offsets_beyond_32_bits(self):
        x = torch.randint(256, (46349, 46351), dtype=torch.uint8, device="cuda")
        self.assertTrue(torch.equal(torch_native.contiguous(x.T), x.T))
        self.assertTrue(torch.equal(torch_native.flip(x, [0, 1]), x.flip(0, 1)))


class Planning(unittest.TestCase):
    def test_the_copies_of_models_and_the_transposes_share_forty_kernels(self):
        plans = (plan_of(case) for suite in ("copies", "transposes") for case in SUITES[suite]())
        self.assertLessEqual(len({launch.config for plan in plans for launch in plan.launches}), 40)

    def test_runs_that_both_layouts_share_need_no_tile(self):
        self.assertFalse(is_tiled("contiguous", meta(64, 512, 16, 128).transpose(1, 2)))
        self.assertTrue(is_tiled("contiguous", meta(64, 512, 16, 8).transpose(1, 2)))
