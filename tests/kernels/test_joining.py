import warnings

import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_native
from tests import strategies
from tests.support import BITS_ONLY, DTYPES, OpTest, also_as_if_large, also_on_gpu, bits, seeded


def pattern_of(launch):
    config = launch.config
    traits = {
        "transposed": "transposed" in launch.kernel,
        "interleaved": config.interleaved,
        "unaligned": config.unaligned,
    }
    return f"{' '.join(name for name, holds in traits.items() if holds) or 'aligned'} {launch.vector_bytes}"


@also_as_if_large
@also_on_gpu
class Joining(OpTest):
    def half(self, *shape):
        return self.random(*shape, dtype=torch.bfloat16)

    def check(self, tensors, dim, name="cat"):
        """Also into an unaligned `out` between guard bytes."""
        self.assert_like_torch(name, tensors, dim)
        expected = getattr(torch, name)(tensors, dim)
        whole = self.random(expected.numel() + 34, dtype=expected.dtype)
        before = whole.clone()
        self.assert_same_bits(
            getattr(torch_native, name)(tensors, dim, out=whole[17:-17].view(expected.shape)), expected
        )
        self.assert_same_bits(whole[:17], before[:17])
        self.assert_same_bits(whole[-17:], before[-17:])

    def test_basic_cases(self):
        cases = [
            (((2, 3), (4, 3)), 0), (((3, 2), (3, 4)), 1), (((3, 2, 4), (3, 5, 4)), 1),
            (((2, 3, 4, 5), (2, 6, 4, 5)), 1),
            (((0, 3), (2, 3)), 0), (((0, 3), (0, 3)), 0), (((2, 3), (1, 3), (4, 3)), 0), (((5, 7),), 1),
        ]  # fmt: skip
        for shapes, dim in cases:
            with self.subTest(shapes):
                self.check([self.random(*shape) for shape in shapes], dim)
        self.check([self.random(2, 3, 4, dtype=torch.int32) for _ in range(2)], 2)
        self.check([self.random(2, 3, 4).transpose(1, 2), self.random(2, 4, 5)], 2)

    def test_each_access_pattern(self):
        half = self.half
        # Each has the patterns that it gets if it counts as large, with the bytes of their vectors.
        cases = [
            (["aligned 16"], [half(5, 512), half(5, 8)], 1),
            (["unaligned 16"], [half(3), half(1024)], 0),
            (["interleaved unaligned 16"], [half(7, 331)[:, 1:], half(7, 300)], 1),
            (["unaligned 16"], [half(7, 331)[:, 1:], half(3, 330)], 0),
            (["interleaved unaligned 16"], [half(45, 140), half(45, 401), half(45, 3)], 1),
            (["interleaved 2"], [half(1000, 3), half(1000, 1)], 1),
            (["interleaved 2"], [half(150001, 3), half(150001, 1)], 1),
            (["aligned 16"], [half(100, 16) for _ in range(27)], 1),
            (["interleaved 16"], [half(1, 9, 4, 128).transpose(1, 2)[..., 64:], half(1, 4, 9, 64)], -1),
            (
                ["interleaved 2"],
                [half(9, 5, 128), half(9, 1, 64).expand(9, 5, 64), half(9, 5, 1).expand(9, 5, 8)],
                -1,
            ),
            (["aligned 16", "aligned 2"], [half(300, 512), half(300, 512)[:, ::2]], 1),
            (
                ["transposed unaligned 16", "aligned 16"],
                [half(1, 1, 200).expand(3, 1, 200), half(3, 200, 70).transpose(1, 2)],
                1,
            ),
            (["transposed 16"], [half(9000, 9).T, half(20000, 3).T[:, :9000], half(9000, 3).T], 0),
            (["transposed 16"] * 2 + ["aligned 16"], [half(512, 264).T, half(8, 512), half(512, 320).T], 0),
            (["unaligned 16", "unaligned 16"], [half(size % 7) for size in range(600)], 0),
        ]
        for number, (patterns, tensors, dim) in enumerate(cases):
            with self.subTest(number):
                if self.as_if_large:
                    launches = torch_native.explain("cat", tensors, dim).plan.launches
                    self.assertEqual([pattern_of(launch) for launch in launches], patterns)
                self.check(tensors, dim)

    def test_inputs_of_about_one_size_go_by_grid_y(self):
        half = self.half
        for tensors, dim in (
            ([half(4200), half(4096), half(3500)], 0),
            ([half(9, 512), half(9, 1024)[:, :448], half(9, 512)], 1),
            ([half(7, 701)[:, 1:], half(6, 700), half(7, 700)], 0),
            ([self.random(8), *(half(1100) for _ in range(3))], 0),
            ([half(50), half(1), *(half(50) for _ in range(600))], 0),
        ):
            with self.subTest(first=tensors[0].shape):
                if not self.as_if_large or dim == 0:  # large inputs side by side are interleaved
                    launches = torch_native.explain("cat", tensors, dim).plan.launches
                    self.assertGreater(max(launch.grid_y for launch in launches), 2)
                self.check(tensors, dim)

    def test_each_tile_of_a_table_follows_its_own_entry(self):
        shape, orders = (9, 23, 5, 13), [(3, 2, 1, 0), (0, 1, 3, 2), (3, 0, 2, 1), (2, 3, 0, 1), (1, 3, 2, 0)]
        tensors = [self.half(*(shape[dim] for dim in order)).permute(*map(order.index, range(4))) for order in orders]
        if self.as_if_large:
            configs = [launch.config for launch in torch_native.explain("stack", tensors, 2).plan.launches]
            self.assertTrue(any(config.tile_rank and config.capacity > 4 for config in configs))
        self.assert_like_torch("stack", tensors, 2)

    def test_transposed_inputs_of_every_size_use_a_tile(self):
        for dtype in (torch.uint8, torch.float32, torch.float64, torch.complex128):
            tensors = [self.random(270, 300, dtype=dtype).T]
            if self.as_if_large:
                self.assertIn("transposed", torch_native.explain("cat", tensors).plan.launches[0].kernel)
            self.check(tensors, 0)

    def test_every_dtype_moves_as_bits(self):
        for dtype in DTYPES + BITS_ONLY:
            with self.subTest(dtype=dtype):
                raw = [
                    torch.randint(0, 256, (2, size * dtype.itemsize), dtype=torch.uint8, device=self.device)
                    for size in (3, 300)
                ]
                actual = torch_native.cat([each.view(dtype) for each in raw], 1)
                self.assertTrue(torch.equal(actual.view(torch.uint8), torch.cat(raw, 1)))

    def test_promotion(self):
        pairs = [
            (torch.float16, torch.bfloat16), (torch.uint8, torch.int8), (torch.bool, torch.int64),
            (torch.int64, torch.float16), (torch.float32, torch.complex128),
        ]  # fmt: skip
        for pair in pairs:
            with self.subTest(pair):
                self.assert_like_torch("cat", [self.random(3, 301, dtype=dtype) for dtype in pair], 1)
        self.assert_refused_like_torch("cat", [self.random(3, dtype=torch.float8_e5m2), self.random(3)])
        self.check([self.half(3, 512), self.random(3, 512)], 1)
        self.check([self.half(9, 301), self.half(9, 77), self.random(9, 1)], 1)
        self.check([self.half(300, 200).T, self.random(200, 3)], 1)

    def test_each_input_casts_straight_to_the_final_dtype(self):
        tensors = [self.tensor([2049], torch.int32), self.tensor([1], torch.float16), self.tensor([1], torch.float32)]
        self.assertEqual(torch_native.cat(tensors)[0].item(), 2049)
        self.assertEqual(torch_native.cat(tensors[:2], out=self.random(2))[0].item(), 2049)

    def test_only_shape_zero_skips_the_checks(self):
        x = self.half(1, 2, 3, 4)
        for tensors, dim in (
            ([self.half(0), x], -2),
            ([self.random(0), x], 1),
            ([self.half(0), self.half(0)], 0),
        ):
            self.assert_like_torch("cat", tensors, dim)
        self.assert_refused_like_torch("cat", [self.half(0, 1), x], 0)

    def test_memory_format(self):
        last = self.half(2, 4, 5, 8).permute(0, 3, 1, 2)
        ambiguous = self.half(2, 1, 4, 5)
        for tensors in (
            [last, last],
            [last, last.contiguous()],
            [last, ambiguous],
            [last, last[:, ::2]],
            [last, self.half(0)],
        ):
            self.assert_like_torch("cat", tensors, 1)
        self.assert_like_torch("cat", [self.half(2, 3, 4, 5, 8).permute(0, 4, 1, 2, 3)] * 2, 2)
        for dim in range(5):
            self.assert_like_torch("stack", [last, last], dim)
            self.assert_like_torch("stack", [last[0], last[1]], min(dim, 3))

    def test_stack(self):
        self.check([self.random() for _ in range(40)], 0, "stack")
        for dim in (0, 1, -1):
            self.check([self.random(5, 8) for _ in range(3)], dim, "stack")

    def test_negative_and_conjugate_views(self):
        z = self.random(5, dtype=torch.complex64)
        self.assert_like_torch("cat", [z.conj(), z], 0)
        self.assert_like_torch("cat", [z.conj().imag, z.real], 0)

    def test_one_input_is_copied(self):
        x = self.random(8)
        self.assertNotEqual(torch_native.cat([x]).data_ptr(), x.data_ptr())

    def test_errors_are_torchs_and_change_nothing(self):
        x = self.random(4, 3)
        before = bits(x)
        for name in ("cat", "stack"):
            for args, kwargs in (
                (([],), {}), (([x, x.T],), {}), (([x, x], 3), {}), (([x, 1],), {}), ((x,), {}), (([x, x[0]],), {}),
                (([x[:2], x[:2]],), {"out": x if name == "cat" else x.view(2, 2, 3)}), (([x],), {"out": x.int()}),
            ):  # fmt: skip
                with self.subTest(name, args=args):
                    self.assert_refused_like_torch(name, *args, **kwargs)
        self.assert_refused_like_torch("cat", [x[0, 0]])
        self.assertTrue(torch.equal(bits(x), before))

    def test_an_out_that_would_grow_into_an_input_is_refused(self):
        self.enterContext(warnings.catch_warnings(action="ignore"))
        whole, other = (torch.arange(40.0, device=self.device) for _ in range(2))
        for length in (0, 2):
            tensors = [whole[4:20], whole[24:32]]
            self.assert_same_bits(torch_native.cat(tensors, out=other[:length]), torch.cat(tensors))
            self.assertRaisesRegex(
                RuntimeError, "single memory location", torch_native.cat, tensors, out=whole[:length]
            )
        self.assertEqual(whole.tolist(), list(range(40)))

    def test_out_is_resized_or_keeps_its_strides(self):
        tensors, whole = [self.random(4, 3), self.random(4, 5)], torch.zeros(16, 4, device=self.device)
        self.assert_same_bits(torch_native.cat(tensors, 1, out=self.random(0)), torch.cat(tensors, 1))
        self.assert_same_bits(torch_native.cat(tensors, axis=1, out=whole[::2].T), torch.cat(tensors, 1))
        self.assertFalse(whole[1::2].any())

    def test_random_calls(self):
        @seeded(100)
        @given(st.data())
        def check(data):
            name, shape = data.draw(st.sampled_from(["cat", "cat", "stack"])), data.draw(strategies.shapes(1))
            dim, tensors = data.draw(st.integers(-len(shape), len(shape))), []
            for _ in range(data.draw(st.integers(1, 4))):
                if name == "cat" and dim < len(shape):
                    shape[dim] = data.draw(strategies.EXTENTS)
                dtype = data.draw(st.sampled_from([torch.float32] * 3 + [torch.bfloat16]))
                tensors.append(self.strided(*data.draw(strategies.layouts(shape)), dtype))
            self.assertEqual(
                self.compare_with_torch(name, tensors, dim),
                name == "stack" or dim < len(shape) or all(tensor.shape == (0,) for tensor in tensors),
            )

        check()
