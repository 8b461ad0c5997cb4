"""A call that is repeated takes a shortcut, which must never serve a call that only looks the same."""

from unittest import mock

import numpy as np
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import torch_native
from tests.support import OpTest, also_on_gpu
from torch_native.drivers.cache import forget_plans, shortcuts


def thrice(function, *args, **kwargs):
    return [function(*args, **kwargs) for _ in range(3)][-1]


@also_on_gpu
class Shortcuts(OpTest):
    def setUp(self):
        super().setUp()
        forget_plans()

    def test_a_repeated_call_is_not_prepared_again(self):
        x, y = self.random(4, 64), self.random(4, 64)
        for name, wrap, options in (
            ("mean", lambda x: x, {"dim": [1], "dtype": torch.float64}),
            ("aminmax", lambda x: x, {"dim": 1}),
            ("cat", lambda x: [x, x + 1], {}),
            ("stack", lambda x: [x, x], {}),
            ("fill", lambda x: x, {"value": 2}),
        ):
            thrice(getattr(torch_native, name), wrap(x), **options)
            with self.subTest(name), mock.patch("torch_native.ops.routing.Op.spell_out", side_effect=AssertionError):
                self.assert_like_torch(name, wrap(y), **options)

    def test_an_override_keeps_its_shortcuts_until_it_is_enabled_again(self):
        x = self.random(4, 64)
        with torch_native.enabled():
            expected = thrice(x.sum, 1)
        with torch_native.enabled(), mock.patch("torch_native.ops.routing.Op.run", side_effect=AssertionError):
            actual = x.sum(1)
        self.assert_same_bits(actual, expected)

    def test_an_override_tells_dims_from_flags(self):
        x = self.random(4, 4, 4)
        calls = [([0],), ([0], True), ([0, 1],), ([0, 1], True), ([1],), ([],), (0,), ()]
        expected = [x.amax(*options) for options in calls]
        with torch_native.enabled():
            actual = [thrice(x.amax, *options) for options in calls]
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)

    def test_tensors_that_look_the_same(self):
        x = self.random(4, 64)
        unaligned, nested = self.random(257)[1:].view(4, 64), torch.nested.nested_tensor([x, x])
        for other in (x.half(), torch._neg_view(x), unaligned, torch.nn.Parameter(x), x.clone().requires_grad_()):
            thrice(torch_native.sum, x, 1)
            self.assert_like_torch("sum", other, 1)
            self.assertEqual(torch_native.sum(other, 1).requires_grad, other.requires_grad)
            thrice(torch_native.cat, [x, x + 1])
            self.assert_like_torch("cat", [x, other])
            thrice(torch_native.cat, [x, x])
            self.assert_like_torch("cat", [x, other])
        self.assert_like_torch("sum", nested, 1)
        self.assert_like_torch("sum", x.to_sparse_csr(), 1)

    def test_lists_that_differ_only_in_a_later_size(self):
        first = self.random(16)
        for length in 2 * list(range(8, 64, 8)):
            self.assert_like_torch("cat", [first, self.random(length)])

    def test_a_tensor_is_not_a_list_of_one(self):
        x = self.random(4, 64)
        thrice(torch_native.cat, [x], 1), thrice(torch_native.sum, x, 1)
        self.assertRaises(TypeError, torch_native.cat, x, 1)
        self.assertRaises(TypeError, torch_native.sum, [x], 1)

    def test_whatever_watches_the_ops_still_sees_the_call(self):
        x, y = self.random(4, 64), self.random(4, 64)
        expected = thrice(torch_native.sum, y, 1)
        for tracing_mode in ("real", "fake", "symbolic"):
            graph = make_fx(lambda x: torch_native.sum(x, 1), tracing_mode=tracing_mode)(x).graph
            targets = [node.target for node in graph.nodes if node.op == "call_function"]
            self.assertEqual(targets, [torch.ops.torch_native.sum.dim_IntList])
        self.assert_same_bits(torch.jit.trace(lambda x: torch_native.sum(x, 1), x)(y), expected)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(torch_native.sum(forward_ad.make_dual(x, y), 1)).tangent
        torch.testing.assert_close(tangent, expected)

    def test_options_that_compare_equal(self):
        x = self.random(4, 64)
        thrice(torch_native.sum, x, 1, True)
        for options in ((True, True), (1, 1), (1.0, True)):
            self.assert_like_torch("sum", x, *options)
        for first, second in ((0.0, -0.0), (np.uint8(255), np.int8(-1))):
            thrice(torch_native.fill, x, first)
            self.assert_like_torch("fill", x, second)

    def test_in_place_calls_keep_their_rules(self):
        x = self.random(64)
        version = x._version
        self.assertIs(thrice(torch_native.fill_, x, 2), x)
        self.assertEqual(x._version, version + 3)
        with torch.inference_mode():
            inference = self.random(64)
            thrice(torch_native.fill_, x, 2), thrice(torch_native.fill_, inference, 2)
        self.assertRaisesRegex(RuntimeError, "inference", torch_native.fill_, inference, 2)

    def test_their_number_is_bounded(self):
        x = self.random(16)
        with mock.patch("torch_native.ops.shortcuts.PLAN_CACHE_SIZE", 4):
            for value in range(9):
                thrice(torch_native.fill_, x, value)
                self.assertIn(len(shortcuts), range(1, 5))


class Interpreter(OpTest):
    device = None

    def test_no_shortcut_outlives_it(self):
        x = torch.ones(64)
        with torch_native.interpret():
            thrice(torch_native.sum, x)
        self.assertRaises(torch_native.StrictError, torch_native.sum, x)
