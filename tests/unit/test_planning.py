"""Policy, which needs neither a GPU nor memory."""

import tracemalloc
import unittest

import torch
from hypothesis import given
from hypothesis import strategies as st

from bench.sweep import is_launchable
from tests.support import configs, meta, random_matrices, seeded
from torch_native import explain
from torch_native.hw_caps import H100
from torch_native.ir.axes import Axis, axes_of, merge
from torch_native.ir.schema import Divisor, Integer, Schema, Slot, Struct, Table
from torch_native.planning.cache import plans
from torch_native.planning.host_tuning import HOST


class Axes(unittest.TestCase):
    def test_merge(self):
        axes = axes_of([5, 1, 3, 7, 2, 2], [12, 99, 4, 0, 0, 64])
        self.assertEqual(merge(axes), tuple(axes_of([15, 2, 14], [4, 64, 0])))
        for apart in (Axis(5, (12, 4, 3)), Axis(5, (12, 3, 4))):
            self.assertEqual(merge([Axis(3, (4, 1, 1)), apart]), (Axis(3, (4, 1, 1)), apart))


class Blocks(unittest.TestCase):
    def test_what_is_packed_by_name_is_read_by_name(self):
        entry = Struct(extent=Integer(4)).padded()
        schema = Schema(count=Integer(8), source=Slot(), entries=Table(entry, 3, unused=9), last=Integer(4))
        block = schema.pack(*schema.flatten(count=2**40, source=1, entries=[Axis(5, ()), Axis(6, ())], last=7))
        found = schema.unpack(block)
        self.assertEqual((found.count, found.source, found.last), (2**40, 1, 7))
        self.assertEqual([found.entries.at(number).extent for number in range(3)], [5, 6, 9])
        self.assertEqual((len(block), schema.operand_words), (48, (1,)))
        self.assertRaisesRegex(TypeError, "last", schema.flatten, count=1, source=0, entries=[])

    def test_a_reductions_block(self):
        (launch,) = explain("aminmax", meta(300, 24), dim=1).plan.launches
        schema = launch.config.schema
        found = schema.unpack(launch.parameter)
        self.assertEqual((found.source, found.targets, schema.operand_words), (0, [1, 2], (0, 1, 2)))
        self.assertEqual((found.count, found.kept_positions, found.kept[0].strides[0]), (24, 300, 48))

    @seeded(300)
    @given(st.sampled_from([32, 64]), st.data())
    def test_divisor(self, bits, data):
        value, number = (data.draw(st.integers(low, 2 ** (bits - 1) - 1)) for low in (1, 0))
        schema = Schema(divisor=Divisor(Integer(bits // 8)))
        _, multiplier, shift = schema.unpack(schema.pack(*schema.flatten(divisor=value))).divisor
        self.assertLess(multiplier, 2**bits)
        self.assertEqual(((number * multiplier >> bits) + number) >> shift, number // value)


class Policy(unittest.TestCase):
    def test_a_thousand_shapes_share_forty_kernels(self):
        for dtype in (torch.bfloat16, torch.float32):
            for dims in ((1, None), (0,)):
                kernels = {
                    config for x in random_matrices(1000, dtype) for dim in dims for config in configs("sum", x, dim)
                }
                kernels = {config for config in kernels if 1 in dims or not config.along_rows}  # one column is a row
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
                    self.assertTrue(all(map(is_launchable, plan.launches)), plan)

    def test_index_width_follows_the_offsets_not_the_count(self):
        self.assertFalse(configs("sum", meta(4, 64), 1)[0].index64)
        far_apart = meta(4, 1 << 30)[:, :64]
        for call in (
            ("sum", far_apart, 1),
            ("sum", far_apart, 0),
            ("cat", [far_apart]),
            ("fill_", far_apart, 1),
            ("sum", meta(1).expand(1 << 33)),
        ):
            self.assertTrue(configs(*call)[0].index64)

    def test_no_size_or_stride_overflows_the_block(self):
        big = 2**31 + 8
        layouts = [((2, 0, big), (big, big, 1)), ((2, 0, 2), (2**61, 1, 1)), ((2, 1, 3), (3, 2**62, 1))]
        layouts += [((2, 2, 2), (2**40, 2**33, 1)), ((2, 2**17, 2**17), (1, 1, 1)), ((2, 2**30, 2**30), (0, 0, 0))]
        for shape, strides in layouts:
            x = torch.empty_strided(shape, strides, device="meta")
            calls = [(op, x, dim) for op in ("sum", "argmax") for dim in (0, 1, 2, None)] + [("fill_", x, 1)]
            for call in (*calls, ("cat", [x, x], 0)):
                found = explain(*call)
                if found.plan is None:
                    self.assertRegex(found.reason, "one grid|empty dim")
                self.assertTrue(all(map(is_launchable, found.plan.launches if found.plan else ())), call)

    def test_the_plans_of_a_growing_list_are_bounded_in_bytes(self):
        tensors = [meta(16)] * 5000
        tracemalloc.start()
        self.addCleanup(tracemalloc.stop)
        for length in range(4980, 5000):
            explain("cat", tensors[:length])
        self.assertLess(tracemalloc.get_traced_memory()[0], HOST.plan_cache_bytes)
        self.assertGreater(plans.size, HOST.plan_cache_bytes / 2)

    def test_a_growing_cache_keeps_its_kernel(self):
        token = meta(1, 8, 1, 128)
        kernels = {
            config for length in range(1, 4000) for config in configs("cat", [meta(1, 8, length, 128), token], -2)
        }
        kernels |= {*configs("cat", [meta(1, 8, 100_000, 128), token], -2)}
        self.assertEqual(len(kernels), 1)

    def test_a_hundred_inputs_take_one_launch_and_blocks_go_by_bytes(self):
        (launch,) = explain("cat", [meta(1 << 24), *[meta(17)] * 100]).plan.launches
        self.assertLess(launch.grid, 101 + explain("cat", [meta(1 << 24)]).plan.launches[0].grid)

    def test_an_awkward_input_gets_a_launch_of_its_own(self):
        plan = explain("cat", [meta(4096, 1024), meta(4096, 2048)[:, ::2]], 1).plan
        self.assertEqual([launch.vector_bytes for launch in plan.launches], [16, 2])

    def test_small_transposed_inputs_share_a_launch_with_several_tiles_on_each_sm(self):
        for shape in ((701, 903), (11, 97, 601), (9, 75, 11, 91)):
            turned = meta(*shape).permute(*reversed(range(len(shape))))
            (launch,) = explain("stack", [turned, turned], 1).plan.launches
            self.assertTrue(launch.config.tile_rank, shape)
            resident = H100.blocks_per_sm(launch.block, launch.config.registers, launch.shared_bytes)
            self.assertGreaterEqual(min(resident, launch.grid / H100.sm_count), 3, shape)

    def test_inputs_side_by_side_are_interleaved_once_they_outgrow_l2(self):
        for columns, unaligned in ((512, False), (513, True)):
            for rows, interleaved in ((2048, False), (32768, True)):
                (config,) = configs("cat", [meta(rows, columns)] * 2, 1)
                self.assertEqual((config.interleaved, config.unaligned), (interleaved, unaligned))

    def test_explanations(self):
        self.assertRegex(
            str(explain(torch.sum, meta(64, 4096), 1)),
            r"(?s)rows: grid \d+, block \d+, 16-byte.*waves.*batch-invariant",
        )
        self.assertIn("repeatable", str(explain("sum", meta(64, 4096), 0)))
        self.assertIn("cpu", explain("sum", torch.ones(3)).reason)
        self.assertIn("out of range", explain("sum", meta(3), 1).reason)
        self.assertRaisesRegex(ValueError, "not one of the ops", explain, "sort", meta(3))
