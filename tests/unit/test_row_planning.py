"""The policy of row programs."""

import unittest
from dataclasses import replace

import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import meta, seeded
from torch_native import explain
from torch_native.dispatch.cards import planning_with
from torch_native.hw_caps import H100
from torch_native.ir.configs.rows import RowConfig
from torch_native.ir.limits import MAX_THREADS, WARP
from torch_native.planning.tuning import HOPPER

half, single = torch.bfloat16, torch.float32


class Planning(unittest.TestCase):
    def plans(self, rows, length, dtype):
        x, statistic = meta(rows, length, dtype=dtype), meta(rows, 1, dtype=single)
        yield explain("softmax", x, 1).plan
        yield explain("cross_entropy", x, meta(rows, dtype=torch.int64)).plan
        yield explain("layer_norm_backward", x, x, [length], statistic, statistic, x[0], x[0], [True] * 3).plan

    @seeded(200)
    @given(st.floats(0, 22), st.floats(0, 20), st.sampled_from([half, single, torch.float64]))
    def test_strips_follow_the_length_alone_and_every_launch_fits(self, length_log2, rows_log2, dtype):
        length, rows = int(2**length_log2), int(2 ** min(rows_log2, 33 - length_log2))
        for plans in zip(self.plans(1, length, dtype), self.plans(rows, length, dtype), strict=True):
            firsts = [plan.launches[0].config for plan in plans]
            self.assertEqual(*[(config.width, config.depth, config.strip) for config in firsts])
            for launch in plans[1].launches:
                self.assertTrue(launch.block % WARP == 0 and launch.block <= MAX_THREADS)
                self.assertTrue(
                    launch.grid % launch.cluster == 0 and launch.shared_bytes <= H100.shared_bytes_per_block
                )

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
