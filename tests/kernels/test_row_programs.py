"""The mechanism: every way in which a row program runs, every layout, and a row's bits."""

from dataclasses import replace
from functools import partial
from itertools import product

import torch

import torch_native
from tests.row_support import NORMS, ROW_OPS, RowTest, with_gradients
from tests.support import NOTHING_IS_SMALL, TINY_CARD, GpuTest, also_on_gpu, configs
from torch_native import explain
from torch_native.dispatch.cards import planning_with
from torch_native.hw_caps import H100
from torch_native.planning.tuning import HOPPER

NO_CLUSTERS = replace(H100, cluster_limit=1)
half, single = torch.bfloat16, torch.float32


@also_on_gpu
class Ways(RowTest):
    def check(self, way, name, x):
        arguments = self.arguments(name, x)
        with self.subTest(name=name, shape=x.shape):
            self.assertIn(way, str(explain(name, *arguments)))
            self.assert_accurate(name, *arguments)

    def test_resident_in_lanes(self):
        for name, (length, dtype) in product(ROW_OPS, ((1, single), (49, single), (128, half))):
            self.check("resident in lanes", name, self.random(37, length, dtype=dtype))

    def test_resident_in_a_block(self):
        for name, (length, dtype) in product(ROW_OPS, ((2304, single), (4099, half))):
            self.check("resident in a block", name, self.random(3, length, dtype=dtype))

    def test_resident_in_a_cluster(self):
        for name in ROW_OPS:
            self.check("resident in a cluster", name, self.random(2, 50257, dtype=half))

    def test_streamed(self):
        with planning_with(NO_CLUSTERS):
            for name in ROW_OPS:
                self.check("streamed", name, self.random(2, 50257, dtype=half))

    def backward_launches(self, x):
        statistic = x.new_empty(len(x), 1, dtype=single)
        return explain(
            "layer_norm_backward", x, x, x.shape[1:], statistic, statistic, x[0], x[0], [True] * 3
        ).plan.launches

    def test_threads_with_several_rows(self):
        x = self.random(4501, 4)
        with planning_with(TINY_CARD):
            for name in ("softmax", *NORMS):
                (launch,) = explain(name, *self.arguments(name, x)).plan.launches
                self.assertGreater(launch.config.repeat, 1, name)
                self.check("resident in lanes", name, x)

    def test_blocks_with_several_tiles(self):
        with planning_with(TINY_CARD):
            for way, shape in (("lanes", (2501, 12)), ("a block", (91, 2304)), ("a cluster", (41, 9216))):
                x = self.random(*shape)
                launch, _ = self.backward_launches(x)
                self.assertIn(f"resident in {way}, summing over rows", launch.kernel)
                self.assertGreater(launch.config.schema.unpack(launch.parameter).trips, 1)
                self.check(f"resident in {way}", "layer_norm", x)
                for name in ("softmax", "rms_norm"):
                    self.assert_accurate(name, *self.arguments(name, x))

    def test_weight_gradients_that_are_stored_as_vectors(self):
        x = self.random(1, 4096, dtype=half)
        with planning_with(TINY_CARD, NOTHING_IS_SMALL):
            _, merge = self.backward_launches(x)
            self.assertTrue(merge.config.vector_stores)
            self.check("resident in a block", "layer_norm", x)

    def test_every_skew_and_tail_of_an_unaligned_row(self):
        for length in (1025, 1031, 1033, 2047, 2049):
            self.check("unaligned", "log_softmax", self.random(9, length, dtype=half))

    def test_along_columns(self):
        for way, shape in (
            ("lanes", (2, 5, 1100)),
            ("a block", (3, 100, 520)),
            ("a block", (70, 3)),
            ("a cluster", (3000, 20)),
            ("streamed", (40000, 4)),
        ):
            x = self.random(*shape, dtype=half)
            with self.subTest(shape=shape):
                self.assertIn(f"{way}, along columns", str(explain("softmax", x, -2)))
                self.assert_accurate("softmax", x, -2)

    def test_64_bit_offsets(self):
        with planning_with(tuning=replace(HOPPER, index32_limit=0)):
            for name in ("layer_norm", "cross_entropy"):
                self.check("64-bit", name, self.random(3, 1301))

    def test_float16_and_float64(self):
        for name, dtype in product(ROW_OPS, (torch.float16, torch.float64)):
            self.check("resident", name, self.random(5, 64, dtype=dtype))


@also_on_gpu
class Layouts(RowTest):
    def layouts(self):
        yield "unaligned", self.strided((6, 128), (128, 1), 1, half)
        yield "transposed", self.random(128, 6, dtype=half).t()
        yield "stepped", self.strided((6, 128), (300, 2), 0, half)
        yield "expanded", self.random(dtype=half).expand(6, 128)
        yield "negated", torch._neg_view(self.random(6, 128, dtype=half))

    def test_inputs(self):
        for name, (label, x) in product(("softmax", "rms_norm", "cross_entropy"), self.layouts()):
            with self.subTest(name=name, layout=label):
                self.assert_accurate(name, *self.arguments(name, x))

    def test_gradients_and_they_change_no_bit(self):
        for name in ("log_softmax", "layer_norm"):
            arguments = self.arguments(name, self.random(6, 128, dtype=half))
            for label, gradient in self.layouts():
                with self.subTest(name=name, layout=label):
                    actual = self.assert_accurate(name, *arguments, gradient=gradient)
                    dense = with_gradients(getattr(torch_native, name), arguments, {}, gradient.clone().contiguous())
                    self.assert_same_bits(actual[1], dense[1])

    def test_dims_that_do_not_collapse(self):
        x = self.random(3, 5, 7, 6).permute(1, 0, 3, 2)
        self.assert_accurate("layer_norm", x, (6, 7), self.random(7, 6).t(), self.random(6, 14)[:, ::2])
        self.assert_accurate("softmax", self.random(2, 9, 4, 5).contiguous(memory_format=torch.channels_last), 1)


@also_on_gpu
class SameBits(RowTest):
    def results(self, name, x, arguments, gradient):
        """The output and the input's gradient."""
        rest = [arguments[1][: len(x)]] if name == "cross_entropy" else arguments[1:]
        kwargs = {"reduction": "none"} if name == "cross_entropy" else {}
        return with_gradients(getattr(torch_native, name), [x, *rest], kwargs, gradient[: len(x)])[:2]

    def check(self, rows, length, dtype, caps):
        for name in ("softmax", *NORMS, "cross_entropy"):
            x = self.random(rows, length, dtype=dtype)
            arguments, gradient = self.arguments(name, x), self.random(*x.shape[: 1 + (name != "cross_entropy")])
            with planning_with(caps):
                batch = self.results(name, x, arguments, gradient)
            moved = self.strided((1, length), (length, 1), 1, dtype).copy_(x[:1])
            for alone, among in zip(self.results(name, moved, arguments, gradient), batch, strict=True):
                with self.subTest(name=name):
                    self.assert_same_bits(alone, among[:1])

    def test_short_rows(self):
        self.check(2501, 12, single, TINY_CARD)

    def test_rows_of_a_block(self):
        self.check(91, 2304, single, TINY_CARD)

    def test_a_streamed_row_has_the_bits_of_a_resident_one(self):
        self.check(2, 40001, single, NO_CLUSTERS)

    def test_a_padded_depth_changes_no_bit(self):
        unpadded = replace(HOPPER, programs=replace(HOPPER.programs, padded_depth=1))
        for length in (37, 130, 301):
            y = self.random(5, length)
            y[0] = -0.0
            call = partial(torch.ops.torch_native._softmax_backward_data, self.random(5, length), y, 1, single)
            with planning_with(tuning=unpadded):
                expected = call()
                (shallow,) = configs("softmax_backward", y, y, 1, single)
            self.assert_same_bits(call(), expected)
            self.assertGreater(configs("softmax_backward", y, y, 1, single)[0].depth, shallow.depth)

    def test_direct_enabled_and_without_gradients(self):
        for name in ROW_OPS:
            arguments = self.arguments(name, self.random(3, 2304))
            direct = with_gradients(getattr(torch_native, name), arguments, {})
            self.assert_same_bits(getattr(torch_native, name)(*arguments), direct[0])
            if name != "rms_norm" or self.device == "cuda":  # on the CPU, torch makes it of other ops
                with torch_native.enabled():
                    enabled = with_gradients(getattr(torch.nn.functional, name), arguments, {})
                for ours, theirs in zip(direct, enabled, strict=True):
                    self.assert_same_bits(ours, theirs)


class LargeOnDevice(RowTest, GpuTest):
    def test_model_shapes_and_repeatable_weight_gradients(self):
        shapes = (4096, 768), (1000, 12288), (300, 151936), (70000, 128), (3, 1 << 22), (1 << 20, 3)
        for name, shape in product(ROW_OPS, shapes):
            with self.subTest(name=name, shape=shape):
                arguments = self.arguments(name, torch.randn(shape, device="cuda").to(half))
                gradient = torch.randn(() if name == "cross_entropy" else shape, device="cuda").to(half)
                first = self.assert_accurate(name, *arguments, gradient=gradient)
                for again, before in zip(
                    with_gradients(getattr(torch_native, name), arguments, {}, gradient), first, strict=True
                ):
                    self.assertTrue(torch.equal(again, before))

    def test_beyond_32_bit_offsets(self):
        x = torch.randn(1 << 15, (1 << 16) + 8, dtype=half, device="cuda")
        self.assert_same_bits(torch_native.softmax(x, 1)[-2:], torch_native.softmax(x[-2:], 1))

    def test_cuda_graphs(self):
        for name in ROW_OPS:
            function, arguments = getattr(torch_native, name), self.arguments(name, self.random(64, 50257, dtype=half))
            gradient, graph = torch.ones_like(function(*arguments)), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                captured = with_gradients(function, arguments, {}, gradient)
            arguments[0].normal_()
            graph.replay()
            for replayed, eager in zip(captured, with_gradients(function, arguments, {}, gradient), strict=True):
                self.assert_same_bits(replayed, eager)
