"""`cumsum`, `cumprod`, `logcumsumexp`, `cummax`, `cummin`, and `scan` with a reduction of one's own."""

import math
from dataclasses import replace
from itertools import product

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

import torch_native
from examples.discounted_returns import Discounted, discounted_returns
from tests.strategies import layouts, shapes
from tests.support import GpuTest, OpTest, also_as_if_large, also_on_gpu, configs, meta, seeded
from torch_native.dispatch.cards import planning_with
from torch_native.hw_caps import H100
from torch_native.math import where
from torch_native.planning.tuning import HOPPER

half = torch.bfloat16
nan, inf = math.nan, math.inf
SCANS = ("cumsum", "cumprod", "logcumsumexp", "cummax", "cummin")
LENGTHS = (1, 3, 8, 37, 100, 256, 517, 4096, 9001, 20000)
CARDS = replace(H100, sm_count=1), replace(H100, sm_count=2), replace(H100, cluster_limit=1)
FEW_CARRIED = replace(HOPPER, scan_tree=replace(HOPPER.scan_tree, lanes=64, carried_tiles=4))


class Hash(torch_native.Reduction):
    """The polynomial hash of a prefix, which any other order, and any element more or less, would change."""

    fields = (torch.int32, torch.int32)
    outputs = (torch.int32,)

    def identity(self):
        return 1, 0

    def load(self, x):
        return 31, x

    def combine(self, a, b):
        return a[0] * b[0], a[1] * b[0] + b[1]

    def project(self, accumulator):
        return accumulator[1]


def hashes(x, dim, reverse):
    steps = (x.flip(dim) if reverse else x).cpu().int().movedim(dim, 0)
    distance, factor = 1, 31
    while distance < len(steps):
        steps = torch.cat([steps[:distance], steps[distance:] + steps[:-distance] * factor])
        distance, factor = 2 * distance, (factor**2 + 2**31) % 2**32 - 2**31
    found = steps.movedim(0, dim).to(x.device)
    return found.flip(dim) if reverse else found


class ScanTest(OpTest):
    def check_order(self, x, dim):
        for reverse in (False, True):
            self.assert_same_bits(torch_native.scan(x, Hash(), dim, reverse), hashes(x, dim, reverse))


@also_as_if_large
@also_on_gpu
class Orders(ScanTest):
    def test_rows_of_every_length(self):
        for length in LENGTHS:
            with self.subTest(length=length):
                self.check_order(self.random(max(2, 20000 // length), length, dtype=torch.int32), 1)

    def test_columns(self):
        for shape in ((2, 20000), (50, 4100), (300, 40), (3000, 64), (9000, 5), (40000, 2)):
            with self.subTest(shape=shape):
                self.check_order(self.random(*shape, dtype=torch.int32), 0)

    def test_totals_that_are_scanned_in_a_launch_of_their_own(self):
        with planning_with(CARDS[-1], FEW_CARRIED):
            for shape, dim in (((2, 9001), 1), ((9000, 5), 0)):
                x = self.random(*shape, dtype=torch.int32)
                self.assertEqual(len(configs("scan", x, Hash(), dim)), 3)
                self.check_order(x, dim)

    def test_transposed_inputs(self):
        x = self.random(70, 12, 9, dtype=torch.int16).permute(2, 0, 1)
        for dim in range(3):
            self.check_order(x, dim)
            self.assert_like_torch("cummax", x, dim)

    def test_unaligned_rows_in_and_out(self):
        for dtype, length in product((half, torch.float32), (64, 1024, 1031)):
            x = self.strided((3, length), (length + 3, 1), 1, torch.int8).sign().to(dtype)
            x = self.strided((3, length), (length + 3, 1), 1, dtype).copy_(x)
            around = self.random(3, length + 2, dtype=dtype)
            expected = torch.cat([around[:, :1], x.double().cumsum(1).to(dtype), around[:, -1:]], 1)
            torch_native.cumsum(x, 1, out=around[:, 1:-1])
            self.assertTrue(torch.equal(around, expected))


@also_on_gpu
class RandomLayouts(ScanTest):
    def test_any_dim_of_any_layout(self):
        @seeded(25)
        @given(shapes().flatmap(layouts), st.integers(0, 60))
        def check(layout, number):
            x = self.strided(*layout, torch.int16)
            if x.dim():
                self.check_order(x, number % x.dim())
            self.assert_like_torch("cummin", x, number % max(1, x.dim()))

        check()


@also_on_gpu
class Semantics(OpTest):
    def test_dtypes(self):
        for name, dtypes in {
            "cumsum": (torch.bool, torch.uint8, torch.int64, torch.float64, torch.complex64),
            "cumprod": (torch.int8, torch.float64, torch.complex64),
            "logcumsumexp": (torch.float32, torch.float64),
            "cummax": (half, torch.bool, torch.int64, torch.float64),
            "cummin": (torch.float16, torch.uint8),
        }.items():
            for dtype in dtypes:
                with self.subTest(name, dtype=dtype):
                    self.assert_like_torch(name, self.random(3, 12, dtype=dtype), 1)

    def test_each_element_is_cast_first(self):
        self.assertEqual(torch_native.cumsum(self.tensor([0.6] * 3), 0, dtype=torch.int32).tolist(), [0] * 3)
        self.assertEqual(torch_native.cumsum(self.tensor([100, 100]), 0, dtype=torch.int8).tolist(), [100, -56])

    def test_16_bit_floats_accumulate_in_float32(self):
        for shape, dim in (((3, 1000), 1), ((1000, 3), 0)):
            ones = torch.ones(shape, dtype=half, device=self.device)
            self.assert_same_bits(torch_native.cumsum(ones, dim), ones.float().cumsum(dim).to(half))

    def test_a_nan_spoils_what_follows_it_and_nothing_before(self):
        x = self.random(2, 5000).sign()
        x[:, 4321] = nan
        for name, (view, dim) in product(SCANS, ((x, 1), (x.T.contiguous(), 0))):
            with self.subTest(name, dim=dim):
                self.assert_like_torch(name, view, dim)

    def test_ties_give_the_last_index(self):
        x = self.tensor([[1, 1, nan, 2, nan, 0], [-inf] * 6, [inf] * 6, [0.0, -0.0, -1, 1, 0, 1]]).repeat(1, 200)
        for name in ("cummax", "cummin"):
            self.assert_like_torch(name, x, 1)

    def test_logcumsumexp_passes_through_infinities(self):
        x = self.random(4, 600)
        x[0, :300], x[1, 100:400], x[2], x[3, 200:202] = -inf, -inf, -inf, inf
        self.assert_like_torch("logcumsumexp", x, 1)
        rounded = torch_native.logcumsumexp(x.to(half), 1)
        torch.testing.assert_close(rounded, x.to(half).float().logcumsumexp(1).to(half))

    def test_empty_and_0_d_tensors_and_errors(self):
        for name in SCANS:
            for x, dim in ((self.random(3, 0), 1), (self.random(0, 3), 1), (self.random(), 0), (self.random(), -1)):
                self.assert_like_torch(name, x, dim)
            self.assert_refused_like_torch(name, self.random(3), 1)
            self.assert_refused_like_torch(name, self.random(3), (0,))

    def test_out(self):
        x = self.random(6, 50, dtype=torch.int32)
        expected = x.cumsum(1)
        for out in (self.random(0), self.random(50, 6).T, self.random(6, 100)[:, ::2]):
            self.assertIs(torch_native.cumsum(x, 1, out=out), out)
            self.assertTrue(torch.equal(out, expected.float()))
        outs = torch.empty_like(x), torch.empty_like(expected)
        torch.testing.assert_close(tuple(torch_native.cummax(x, 0, out=outs)), tuple(x.cummax(0)))
        self.assertTrue(torch.equal(torch_native.cumsum(x, 1, out=x), expected.int()))

    def test_enable_takes_them_over_and_gradients_are_torchs(self):
        x = (self.random(3, 20) / 8 + 1).requires_grad_()

        def gradient(function):
            values, *_ = found if isinstance(found := function(x, 1), tuple) else (found,)
            return torch.autograd.grad(values.square().sum(), x)

        for name in SCANS:
            expected = gradient(getattr(torch, name))
            torch.testing.assert_close(gradient(getattr(torch_native, name)), expected)
            torch_native.report(reset=True)
            with torch_native.enabled(name):
                torch.testing.assert_close(gradient(getattr(torch, name)), expected)
            self.assertIn(name, torch_native.report().served)


@also_on_gpu
class Invariance(OpTest):
    def test_a_row_has_the_same_bits_in_any_batch_at_any_address(self):
        for length, name in [*product(LENGTHS[1:], ["cumsum"]), (517, "logcumsumexp"), (20000, "logcumsumexp")]:
            op = getattr(torch_native, name)
            row = self.random(length) * 3
            alone = op(row, 0)
            for offset, caps in enumerate(CARDS):
                stride = length + offset
                with self.subTest(name, length=length, offset=offset), planning_with(caps):
                    batch = self.strided((2 + 9000 // length, length), (stride, 1), offset, row.dtype).copy_(row)
                    self.assert_same_bits(op(batch, 1), alone.expand_as(batch))
                    self.assert_same_bits(op(batch.T, 0).T, alone.expand_as(batch))

    def test_those_cards_give_a_row_to_a_block_to_a_cluster_and_to_two_launches(self):
        clusters = []
        for caps in CARDS:
            with planning_with(caps):
                clusters.append([each.tiling.cluster for each in configs("cumsum", meta(2, 20000).float(), 1)])
        self.assertEqual(clusters, [[1], [2], [1, 1]])


class ManySums(torch_native.Reduction):
    fields = (torch.int32,) * 32

    def identity(self):
        return (0,) * 32

    def load(self, x):
        return (x,) * 32

    def combine(self, a, b):
        return [left + right for left, right in zip(a, b, strict=True)]

    def project(self, sums):
        return sum(sums)


class RunningMeanOfEvenPlaces(torch_native.Reduction):
    def identity(self):
        return 0

    def load(self, x, index):
        return where(index & 1 == 0, x, 0)

    def combine(self, a, b):
        return a + b

    def project(self, total, count):
        return total / count


@also_on_gpu
class OwnReductions(OpTest):
    def test_discounted_returns(self):
        rewards = self.random(300, 3)
        for discount in (0.99, 0.5):
            expected = rewards.double()
            for step in reversed(range(299)):
                expected[step] += discount * expected[step + 1]
            for actual in (discounted_returns(rewards, discount, 0), discounted_returns(rewards.T, discount).T):
                torch.testing.assert_close(actual, expected.float(), rtol=1e-4, atol=1e-4)

    def test_the_index_is_that_of_memory_and_the_count_that_of_the_scan(self):
        x = self.tensor([6.0, 1, 12, 1, 24])
        self.assertEqual(torch_native.scan(x, RunningMeanOfEvenPlaces(), 0).tolist()[:4], [6, 3, 6, 4.5])
        self.assertEqual(torch_native.scan(x, RunningMeanOfEvenPlaces(), 0, True).tolist()[1:], [9, 12, 12, 24])

    def test_the_largest_accumulator(self):
        x = self.random(200, 70, dtype=torch.int32)
        for dim in (0, 1):
            (launch, *_) = torch_native.explain("scan", x, ManySums(), dim).plan.launches
            self.assertLess(launch.shared_bytes, H100.shared_bytes_per_block)
            self.assert_same_bits(torch_native.scan(x, ManySums(), dim), (x.cumsum(dim) * 32).int())

    def test_a_tracer_records_it(self):
        x = self.random(4, 9)
        graph = make_fx(lambda x: discounted_returns(x, 0.9), tracing_mode="fake")(x)
        self.assert_same_bits(graph(x), discounted_returns(x, 0.9))

    def test_errors(self):
        x = self.random(4)
        self.assertRaises(IndexError, torch_native.scan, x, Discounted(0.5), 1)
        self.assertRaisesRegex(RuntimeError, "one dim", torch_native.scan, x, Discounted(0.5), None)
        self.assertRaisesRegex(RuntimeError, "no derivative", torch_native.scan, x.requires_grad_(), Discounted(0.5), 0)


class Large(GpuTest, ScanTest):
    def tearDown(self):
        torch.cuda.empty_cache()

    def test_shapes_that_fill_the_card(self):
        for shape in ((1 << 24, 1), (131072, 64), (4099, 2051), (64, 151936), (3, 1 << 21), (1 << 20, 3)):
            x = torch.randint(-1, 2, shape, device="cuda")
            for dtype, view, dim in product((torch.float32, torch.float16), (x, x.T), (0, 1)):
                expected = view.movedim(dim, -1).cumsum(-1).movedim(-1, dim).to(dtype)
                self.assertTrue(torch.equal(torch_native.cumsum(view.to(dtype), dim), expected), (view.shape, dim))

    def test_more_than_two_to_the_31_elements(self):
        size = 2**31 + 4096
        x = torch.zeros(size, dtype=torch.int8, device="cuda")
        x[5], x[2**31 + 1] = 1, 2
        sums = torch_native.cumsum(x, 0, dtype=torch.int8)
        self.assertEqual(sums[[4, 5, 2**31, 2**31 + 1, -1]].tolist(), [0, 1, 1, 3, 3])
        for dim, last in ((0, [0, 2, 0, 0, 0, 1]), (1, [0, 2, 2, 2, 2, 2])):
            self.assertEqual(torch_native.cumsum(x.view(-1, 4096), dim, dtype=torch.int8)[-1, :6].tolist(), last)
        self.assertEqual(torch_native.cummax(x, 0).indices[[2**31, -1]].tolist(), [5, 2**31 + 1])

    def test_error_is_within_twice_torchs(self):
        for name, dtype, length, dim in product(SCANS[:3], (torch.float32, half), (3, 50, 4096, 50257), (0, 1)):
            x = torch.randn(length, 300, device="cuda").movedim(0, dim).contiguous()
            x = (x / 256 + 1 if name == "cumprod" else x).to(dtype)
            exact = getattr(torch, name)(x.double(), dim)
            ours, theirs = ((getattr(each, name)(x, dim) - exact).norm() for each in (torch_native, torch))
            self.assertLess(ours, 2 * theirs, (name, dtype, length, dim))

    def test_autocast_and_a_graph(self):
        x, graph = self.random(2, 50000, dtype=torch.int8).to(half), torch.cuda.CUDAGraph()
        with torch.autocast("cuda", half), torch.cuda.graph(graph):
            result = torch_native.cumsum(x, 1)
        x.neg_()
        graph.replay()
        self.assert_same_bits(result + 0, x.float().cumsum(1) + 0)
