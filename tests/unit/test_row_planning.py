"""The policy of row programs."""

import unittest
from dataclasses import replace

import torch
from hypothesis import example, given
from hypothesis import strategies as st

from tests.support import configs, meta, seeded
from torch_native import explain
from torch_native.dispatch.cards import planning_with
from torch_native.hw_caps import H100
from torch_native.ir.configs.rows import RowConfig
from torch_native.ir.limits import MAX_THREADS, WARP
from torch_native.planning.tuning import HOPPER

half, single = torch.bfloat16, torch.float32
FLOATS = half, single, torch.float64


class Planning(unittest.TestCase):
    def plans(self, rows, length, dtype):
        x, statistic = meta(rows, length, dtype=dtype), meta(rows, 1, dtype=single)
        yield explain("softmax", x, 1).plan
        yield explain("cross_entropy", x, meta(rows, dtype=torch.int64)).plan
        yield explain("layer_norm_backward", x, x, [length], statistic, statistic, x[0], x[0], [True] * 3).plan

    @seeded(200)
    @given(st.floats(0, 22), st.floats(0, 20), st.sampled_from(FLOATS))
    def test_strips_follow_the_length_alone_and_every_launch_fits(self, length_log2, rows_log2, dtype):
        length, rows = int(2**length_log2), int(2 ** min(rows_log2, 33 - length_log2))
        for plans in zip(self.plans(1, length, dtype), self.plans(rows, length, dtype), strict=True):
            firsts = [plan.launches[0].config for plan in plans]
            self.assertEqual(*[(config.width, config.depth, config.strip) for config in firsts])
            self.assert_fits(plans[1])

    def assert_fits(self, plan):
        for launch in plan.launches:
            self.assertEqual((launch.block % WARP, launch.grid % launch.cluster), (0, 0))
            self.assertLessEqual(launch.block, MAX_THREADS)
            self.assertLessEqual(launch.shared_bytes, H100.shared_bytes_per_block // 2)

    @seeded(200)
    @given(st.floats(0, 9), st.floats(1, 11), st.floats(0, 8), st.booleans(), st.sampled_from(FLOATS))
    @example(5, 7, 6, True, half)
    def test_every_launch_over_channels_fits(self, batch_log2, channels_log2, side_log2, is_last, dtype):
        batch, channels, side = int(2**batch_log2) + 1, int(2**channels_log2), int(2**side_log2)
        x = meta(batch, side, side, channels, dtype=dtype).movedim(3, 1)
        x = x if is_last else x.contiguous()
        vectors = [meta(channels, dtype=torch.promote_types(dtype, single))] * 5
        self.assert_fits(explain("group_norm", x, 2 - channels % 2).plan)
        for dim in (0, 1):
            self.assert_fits(explain("softmax_backward", x, x, dim, dtype).plan)
        for training in (False, True):
            self.assert_fits(explain("batch_norm", x, *vectors[:4], training).plan)
            self.assert_fits(explain("batch_norm_backward", x, x, *vectors, training, 1e-5, [True] * 3).plan)

    def test_the_tiles_of_channels_are_equally_full(self):
        for channels, across in ((24, 6), (96, 24), (144, 20), (288, 24), (512, 32)):
            x = meta(500_000, channels, dtype=half)
            launch = explain("batch_norm", x, None, None, None, None, True).plan.launches[0]
            self.assertEqual(launch.config.schema.unpack(launch.parameter).across.value, across)

    def test_a_threads_registers_follow_what_it_holds(self):
        def registers(*call):
            return configs(*call)[0].registers

        x, statistic = meta(1 << 20, 5, dtype=single), meta(1 << 20, 1, dtype=single)
        self.assertEqual(registers("layer_norm_backward", x, x, [5], statistic, statistic, x[0], x[0], [True] * 3), 80)
        self.assertEqual(registers("rms_norm_backward", x, x, [5], statistic, x[0], [True] * 2), 64)
        x = meta(64, 600, 197, dtype=single)
        self.assertEqual(registers("softmax", x, 1), 128)
        self.assertEqual(registers("softmax_backward", x, x, 1, single), 64)
        x, vectors = meta(500_000, 256, dtype=half), [meta(256, dtype=single)] * 5
        self.assertEqual(registers("batch_norm", x, *vectors[:4], True), 80)
        self.assertEqual(registers("batch_norm_backward", x, x, *vectors, True, 1e-5, [True] * 3), 128)

    def test_a_light_program_shares_its_kernels_between_short_lengths(self):
        def kernels():
            rows = [meta(192 * length, length, dtype=single) for length in range(32, 384)]
            return {explain("softmax_backward", y, y, 1, torch.float16).plan.launches[0].config for y in rows}

        with planning_with(tuning=replace(HOPPER, programs=replace(HOPPER.programs, padded_depth=1))):
            unpadded = kernels()
        self.assertLess(len(kernels()), 0.7 * len(unpadded))

    def test_a_kernel_serves_a_class_of_lengths(self):
        launches = [
            launch
            for length in range(2000, 300000, 997)
            for launch in explain("softmax", meta(64, length), 1).plan.launches
        ]
        self.assertLess(len({launch.config for launch in launches if isinstance(launch.config, RowConfig)}), 25)
