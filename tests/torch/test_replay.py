"""A call that is repeated is replayed in C++, which must never serve a call that only looks the same."""

import os
from itertools import permutations
from unittest import mock

import numpy as np
import torch

import torch_native
from examples.expert_sum import ScaledSum
from tests.support import OpTest, also_on_gpu
from torch_native.dispatch import native
from torch_native.dispatch.cards import forget_plans
from torch_native.planning.host_tuning import HOST
from torch_native.runtime.executable import Executable


@also_on_gpu
class Replay(OpTest):
    def setUp(self):
        super().setUp()
        forget_plans()
        torch_native.report(reset=True)

    def test_every_kind_of_call_replays_directly_and_under_the_override(self):
        def calls(lib, x):
            methods = torch.Tensor if lib is torch else lib
            return (
                lib.mean(x[:, :64], [1], dtype=torch.float64),
                tuple(lib.aminmax(x, dim=1)),
                lib.sum(x),  # with scratch, in two launches
                lib.cat([x[0], x[1].half(), x[2, 1:]]),  # with a launch for each cast
                lib.stack([x[0], x[0]]),
                lib.sum(x[:, :64], 0, out=x.new_empty(64)),
                lib.cat([x[0, :8], x[1, :8]], out=x.new_empty(0)),
                methods.fill_(x.new_empty(9), 2.5),
                methods.fill_(x.new_empty(9), x[0, 0]),
            )

        first, second = (self.random(4, 1 << 16, dtype=torch.int8).float() for _ in range(2))
        self.assertEqual(len(torch_native.explain("sum", first).plan.launches), 2)
        expected = calls(torch, second)
        for lib in (torch_native, torch):
            with torch_native.enabled("all"), mock.patch.object(Executable, "run", side_effect=AssertionError):
                calls(lib, first)
            with torch_native.enabled("all"), self.only_replays():
                actual = calls(lib, second)
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)

    def test_a_reduction_of_ones_own_replays_with_its_parameters(self):
        x = self.random(4, 64)
        for scale in (2.0, 3.0):
            torch_native.reduce(x, ScaledSum(scale), 1)
        with self.only_replays():
            for scale in (2.0, 3.0):
                torch.testing.assert_close(torch_native.reduce(x, ScaledSum(scale), 1), x.sum(1) * scale)

    def test_a_refusal_replays_and_is_counted(self):
        x = self.random(64)
        self.decline_norms_of_order_3()
        expected = x.norm(3)
        with torch_native.enabled(), mock.patch.dict(os.environ, TORCH_NATIVE_STRICT="0"):
            x.norm(3), torch_native.vector_norm(x, 3)
            torch_native.report(reset=True)
            with self.only_replays():
                self.assert_same_bits(x.norm(3), expected)
                self.assert_same_bits(torch_native.vector_norm(x, 3), expected)
                self.assertEqual(list(torch_native.report().declined.values()), [2])
                with mock.patch.dict(os.environ, TORCH_NATIVE_STRICT="1"):
                    self.assertRaises(torch_native.StrictError, x.norm, 3)

    def test_an_override_tells_dims_from_flags(self):
        x = self.random(4, 4, 4)
        calls = [([0],), ([0], True), ([0, 1],), ([0, 1], True), ([1],), ([],), (0,), ()]
        expected = [x.amax(*options) for options in calls]
        with torch_native.enabled():
            actual = [x.amax(*options) for options in calls]
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)

    def test_a_tensor_that_is_passed_twice_keeps_its_strides(self):
        for order in permutations(range(4)):
            x = torch.empty_permuted((2, 1, 4, 2), order, device=self.device).zero_().requires_grad_()
            with torch.no_grad():
                self.assertEqual(torch_native.cat([x, x], 1).stride(), torch.cat([x, x], 1).stride())

    def test_tensors_that_look_the_same(self):
        x = self.random(4, 64)
        unaligned, nested = self.random(257)[1:].view(4, 64), torch.nested.nested_tensor([x, x])
        for other in (x.half(), torch._neg_view(x), unaligned, torch.nn.Parameter(x), x.clone().requires_grad_()):
            torch_native.sum(x, 1)
            self.assert_like_torch("sum", other, 1)
            self.assertEqual(torch_native.sum(other, 1).requires_grad, other.requires_grad)
            torch_native.cat([x, x])
            self.assert_like_torch("cat", [x, other])
        self.assert_refused_like_torch("sum", nested, 1)
        self.assertIn("not dense", torch_native.explain("sum", x.to_sparse_csr(), 1).reason)

    def test_a_subclass_leaves_no_refusal_for_plain_tensors(self):
        class Subclass(torch.Tensor):
            pass

        x = self.random(4, 64)
        with torch_native.enabled():
            self.assertIs(type(x.as_subclass(Subclass).sum(1)), Subclass)
            x.sum(1)
        self.assertEqual(torch_native.report().served, {"sum": 2})

    def test_a_tensor_that_is_passed_twice_is_not_taken_for_both(self):
        x, y = self.random(64), self.random(64)
        torch_native.cat([x, x])
        self.assert_like_torch("cat", [x, y])
        torch_native.fill_(x[0], x[0]), torch_native.fill_(same := x[4], same)
        value = y[4].item()
        self.assertEqual((torch_native.fill_(x[8], y[4]).item(), y[4].item()), (value, value))

    def test_a_tensor_is_not_a_list_of_one(self):
        x = self.random(4, 64)
        torch_native.cat([x], 1), torch_native.sum(x, 1)
        self.assertRaises(TypeError, torch_native.cat, x, 1)
        self.assertRaises(TypeError, torch_native.sum, [x], 1)

    def test_options_that_compare_equal(self):
        x = self.random(4, 64)
        torch_native.sum(x, 1, True)
        for options in ((True, True), (1, 1), (1.0, True)):
            self.assert_refused_like_torch("sum", x, *options)
        for first, second in ((0.0, -0.0), (np.uint8(255), np.int8(-1)), (2**63, 2**63 + 2**60)):
            torch_native.fill(x, first)
            self.assert_like_torch("fill", x, second)

    def test_the_value_in_a_cpu_tensor_is_read_at_every_call(self):
        x = self.random(8)
        with torch_native.enabled("all"):
            for value in (1.0, 2.0):
                self.assertEqual(torch_native.fill_(x, torch.tensor(value)).tolist(), [value] * 8)
                self.assertEqual(x.fill_(torch.tensor(-value)).tolist(), [-value] * 8)

    def test_overlap_is_checked_at_every_call(self):
        whole = torch.arange(64.0, device=self.device)
        for _ in range(2):
            with torch_native.enabled():
                for lib in (torch_native, torch):
                    self.assertRaisesRegex(RuntimeError, "memory location", lib.cat, [whole[:16]], out=whole[8:24])
                    self.assertEqual(lib.cat([whole[:16]], out=whole[16:32]).tolist(), list(range(16)))

    def test_in_place_calls_keep_their_rules(self):
        x = self.random(64)
        version = x._version
        for _ in range(3):
            self.assertIs(torch_native.fill_(x, 2), x)
        self.assertEqual(x._version, version + 3)
        with torch.inference_mode():
            inference = self.random(64)
            torch_native.fill_(x, 2), torch_native.fill_(inference, 2)
        self.assertRaisesRegex(RuntimeError, "inference", torch_native.fill_, inference, 2)
        with torch_native.enabled("all"):
            self.assertRaisesRegex(RuntimeError, "Inplace update to inference", inference.fill_, 2)

    def test_a_copy_on_write_tensor_is_copied_only_when_it_is_written(self):
        x = self.random(4, 64)
        before, clone = x.clone(), torch._lazy_clone(x)
        with torch_native.enabled():
            clone.sum(1), torch.cat([clone, clone]), torch_native.mean(clone), torch_native.sum(clone, np.int64(0))
        self.assertTrue(torch._C._is_cow_tensor(clone))
        for value in (1, 1, np.int64(1)):
            self.assertTrue((torch_native.fill_(torch._lazy_clone(x), value) == 1).all())
        self.assert_same_bits(x, before)

    def test_records_are_bounded_in_bytes(self):
        empty, most = self.random(0, *[1] * 60), 0
        for count in range(1000, 1040):  # a megabyte of key each
            torch_native.cat([empty] * count)
            most = max(most, native.module().record_bytes())
        self.assertTrue(HOST.record_bytes / 2 < most <= HOST.record_bytes, most)

    def test_a_copy_in_a_graph_is_planned_at_once(self):
        if self.device != "cuda":
            self.skipTest("Hopper+ required")
        x = self.random(1 << 16)
        self.enterContext(mock.patch.dict(os.environ, TORCH_NATIVE_STRICT="0"))
        self.enterContext(mock.patch("torch_native.dispatch.replay.rule_for", return_value=None))
        with torch_native.enabled():
            for length in range(8, 800, 8):
                torch.cat([x[:length], x[:8]])
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                torch.cat([x[:7], x[:8]])
        self.assertEqual(torch_native.report().served["cat"], HOST.free_plans + 1)


class Interpreter(OpTest):
    device = None

    def test_no_record_outlives_it_or_holds_inside_it(self):
        x = torch.ones(64)
        for _ in range(2):
            with torch_native.interpret():
                self.assertEqual(torch_native.sum(x).item(), 64)
            self.assertRaises(torch_native.StrictError, torch_native.sum, x)

    def test_a_kernels_fault_reaches_the_caller(self):
        self.enterContext(mock.patch("torch_native.interpreter.run", side_effect=torch_native.KernelFault("planted")))
        with torch_native.interpret(), torch_native.enabled():
            self.assertRaisesRegex(torch_native.KernelFault, "planted", torch_native.sum, torch.ones(64))
            self.assertRaisesRegex(torch_native.KernelFault, "planted", torch.ones(64).sum)
