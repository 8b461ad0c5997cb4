"""Policy, which needs neither a GPU nor memory, and what it compiles to."""

import random
import re
import unittest

import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import meta, seeded
from torch_native import explain
from torch_native.drivers.axes import divisor, merge
from torch_native.drivers.cache import PLAN_CACHE_SIZE, planned
from torch_native.kernels.configs import GATHER, MAX_THREADS, ReduceArguments
from torch_native.runtime import library


def random_matrices(count, dtype, seed=0):
    generator = random.Random(seed)
    for _ in range(count):
        size, share = 2 ** generator.uniform(4, 28), generator.random()
        multiple = generator.choice((1, 8))
        yield meta(*(multiple * max(1, round(size**part / multiple)) for part in (share, 1 - share)), dtype=dtype)


def configs(*args, **kwargs):
    return [launch.config for launch in explain(*args, **kwargs).plan.launches]


class Axes(unittest.TestCase):
    def test_merge(self):
        self.assertEqual(merge([(5, 12), (1, 99), (3, 4), (7, 0), (2, 0), (2, 64)]), ((15, 4), (2, 64), (14, 0)))

    @seeded(300)
    @given(st.sampled_from([32, 64]), st.data())
    def test_divisor(self, bits, data):
        value, number = (data.draw(st.integers(low, 2 ** (bits - 1) - 1)) for low in (1, 0))
        _, multiplier, shift = divisor(value, bits == 64)
        self.assertLess(multiplier, 2**bits)
        self.assertEqual(((number * multiplier >> bits) + number) >> shift, number // value)


class Policy(unittest.TestCase):
    def test_a_thousand_shapes_share_forty_kernels(self):
        for dtype in (torch.bfloat16, torch.float32):
            for dims in ((1, None), (0,)):
                kernels = {
                    config for x in random_matrices(1000, dtype) for dim in dims for config in configs("sum", x, dim)
                }
                kernels = {config for config in kernels if 1 in dims or not config.rows}  # one column is a row
                self.assertLessEqual(len(kernels), 40, (dtype, dims))

    def test_launches_are_legal_and_scratch_is_small(self):
        for op, dtype in (
            ("sum", torch.bfloat16),
            ("sum", torch.int8),
            ("var", torch.float16),
            ("var", torch.complex128),
        ):
            for x in random_matrices(3000, dtype):
                for dim, share, least in ((1, 0.01, 1e6), (None, 0.01, 1e6), (0, 0.05, 4e6)):
                    plan = explain(op, x, dim).plan
                    self.assertLess(sum(plan.scratch), max(least, share * x.nbytes))
                    self.assertEqual(
                        [launch.dependent for launch in plan.launches], [False] + [True] * len(plan.scratch)
                    )
                    for launch in plan.launches:
                        self.assertTrue(launch.block % 32 == 0 and launch.block <= MAX_THREADS, launch)
                        self.assertTrue(0 < launch.grid < 2**31 and launch.grid % launch.cluster == 0, launch)
                        self.assertLess(launch.shared_bytes, 99 << 10)
                        if launch.config.gather > 1:  # each merge needs a thread for every `gather` accumulators
                            arguments = ReduceArguments(*launch.fields[-len(ReduceArguments._fields) - 3 : -3])
                            outputs = (1 if launch.config.rows else launch.config.width) << arguments.across_log2
                            groups = (1 << arguments.lanes_log2) // launch.config.gather, launch.cluster // GATHER
                            self.assertTrue(groups[0] and outputs * max(groups) <= launch.block, launch)

    def test_index_width_follows_the_offsets_not_the_count(self):
        self.assertFalse(configs("sum", meta(4, 64), 1)[0].wide)
        far_apart = meta(4, 1 << 30)[:, :64]
        for call in (
            ("sum", far_apart, 1),
            ("sum", far_apart, 0),
            ("cat", [far_apart]),
            ("fill_", far_apart, 1),
            ("sum", meta(1).expand(1 << 33)),
        ):
            self.assertTrue(configs(*call)[0].wide)

    def test_a_growing_cache_keeps_its_kernel_and_the_plan_cache_its_size(self):
        token = meta(1, 8, 1, 128)
        kernels = {
            config
            for length in range(1, PLAN_CACHE_SIZE + 50)
            for config in configs("cat", [meta(1, 8, length, 128), token], -2)
        }
        kernels |= {*configs("cat", [meta(1, 8, 100_000, 128), token], -2)}
        self.assertEqual(len(kernels), 1)
        self.assertEqual(planned.cache_info().currsize, PLAN_CACHE_SIZE)

    def test_a_hundred_inputs_take_one_launch_and_blocks_go_by_bytes(self):
        (launch,) = explain("cat", [meta(1 << 24), *[meta(17)] * 100]).plan.launches
        self.assertLess(launch.grid, 101 + explain("cat", [meta(1 << 24)]).plan.launches[0].grid)

    def test_an_awkward_input_gets_a_launch_of_its_own(self):
        plan = explain("cat", [meta(4096, 1024), meta(4096, 2048)[:, ::2]], 1).plan
        self.assertEqual([launch.vector_bytes for launch in plan.launches], [16, 2])

    def test_inputs_side_by_side_are_woven_once_they_outgrow_l2(self):
        for columns, shifted in ((512, False), (513, True)):
            for rows, woven in ((2048, False), (32768, True)):
                (config,) = configs("cat", [meta(rows, columns)] * 2, 1)
                self.assertEqual((config.woven, config.shifted), (woven, shifted))

    def test_explanations(self):
        self.assertRegex(
            str(explain(torch.sum, meta(64, 4096), 1)),
            r"(?s)rows: grid \d+, block \d+, 16-byte.*waves.*batch-invariant",
        )
        self.assertIn("repeatable", str(explain("sum", meta(64, 4096), 0)))
        self.assertIn("cpu", explain("sum", torch.ones(3)).reason)
        self.assertIn("out of range", explain("sum", meta(3), 1).reason)
        self.assertRaisesRegex(ValueError, "not one of the ops", explain, "prod", meta(3))


class Compiled(unittest.TestCase):
    def test_wide_loads_no_local_memory_and_explicit_rounding(self):
        calls = [
            ("sum", meta(*shape), dim)
            for shape, dim in (((64, 256), 1), ((64, 8191), 1), ((4096, 4096), None), ((4096, 4095), 0))
        ]
        calls += [("var", meta(4, 50000), 1), ("cat", [meta(3), *[meta(40960)] * 50])]
        for architecture in ("sm_90a", "sm_100a"):
            for call in calls:
                with self.subTest(architecture, call=call):
                    ptx = library.artifact(configs(*call)[0], architecture).ptx
                    self.assertIn(f".target {architecture}", ptx)
                    self.assertRegex(ptx, r"ld\.global\S*\.v4\.b32")
                    self.assertIsNone(re.search(r"\.local|\b(add|sub|mul|fma|atom\S*|red\S*)\.f(32|64)", ptx))
