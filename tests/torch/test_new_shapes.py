"""A rule serves shapes that Python has never seen, and has to give exactly what Python would."""

import ctypes
import os
import random
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from unittest import mock

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import torch_native
from examples.expert_sum import ScaledSum
from examples.fused import add_rms_norm
from tests.support import OpTest, also_on_gpu, python_route, seeded
from torch_native.dispatch import native, override, replay, rules
from torch_native.dispatch.arguments import tensors_of
from torch_native.dispatch.cards import forget_plans
from torch_native.dispatch.declaration import OPS
from torch_native.errors import PutOff
from torch_native.planning.host_tuning import HOST
from torch_native.runtime import executable, interpreted, kernel_cache


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def strided(like, *order):
    """With its dims in this order in memory, outermost first."""
    return torch.empty_permuted(like.shape, order, dtype=like.dtype)


# From three sizes to an op's name and arguments.
CALLS = {
    "sum of rows": lambda a, b, c: ("sum", empty(a, b * c), 1),
    "sum of columns": lambda a, b, c: ("sum", empty(a * c, b), 0),
    "sum of a slice": lambda a, b, c: ("sum", empty(a, b, c + 2)[:, :, :c], (0, 2)),
    "sum along a changing dim": lambda a, b, c: ("sum", empty(a, b, c), c % 3),
    "mean": lambda a, b, c: ("mean", empty(a, b, c, dtype=torch.float32), 1),
    "mean in float64": lambda a, b, c: ("mean", empty(a, b, dtype=torch.float64)),
    "argmax": lambda a, b, c: ("argmax", empty(a + 1, b + 1).T, 1),
    "var": lambda a, b, c: ("var", empty(a + 2, b + 1), 0),
    "norm": lambda a, b, c: ("vector_norm", empty(a, b, c), 2, 1),
    "norms of a list": lambda a, b, c: ("foreach_norm", [empty(a, b), empty(c)]),
    "cumsum of rows": lambda a, b, c: ("cumsum", empty(a, b * c), 1),
    "cummax of columns": lambda a, b, c: ("cummax", empty(a, b, c), 1),
    "topk": lambda a, b, c: ("topk", empty(a, b * c + 8), 8),
    "topk of columns with a changing k": lambda a, b, c: ("topk", empty(a + c, b), c, 0),
    "index_add": lambda a, b, c: ("index_add", empty(c + 1, 64), 0, empty(a * b, dtype=torch.int64), empty(a * b, 64)),
    "scatter_reduce": lambda a, b, c: (
        (
            "scatter_reduce",
            empty(c + 1, b + 1),
            0,
            empty(a + 1, 1).long().expand(-1, b + 1),
            empty(a + 1, b + 1),
            "amax",
        )
    ),
    "max pool": lambda a, b, c: ("max_pool2d", strided(empty(a % 9 + 1, 32, b + 1, c + 1), 0, 2, 3, 1), 3, 2, 1),
    "average of whole lines": lambda a, b, c: ("avg_pool2d", empty(a + 1, b + 1, c + 9), (1, c + 9)),
    "adaptive average": lambda a, b, c: ("adaptive_avg_pool2d", empty(a + 1, b + 1, c + 1), 7),
    "upsampling": lambda a, b, c: ("interpolate", empty(2, a + 1, b + 1, c + 1), None, 2.0),
    "resampling": lambda a, b, c: ("interpolate", empty(2, a + 1, b + 1), c + 1),
    "softmax": lambda a, b, c: ("softmax", empty(a, b, c), 2),
    "softmax of columns": lambda a, b, c: ("log_softmax", empty(a, b, c), 1),
    "layer norm": lambda a, b, c: ("layer_norm", empty(a, b, c), [c], empty(c), empty(c)),
    "rms norm": lambda a, b, c: ("rms_norm", empty(b, a, 64).transpose(0, 1), [64], empty(64)),
    "loss": lambda a, b, c: ("cross_entropy", empty(a, b * c + 1), empty(a, dtype=torch.int64)),
    "group norm": lambda a, b, c: ("group_norm", strided(empty(a % 9 + 1, 32, b + 1, c + 1), 0, 2, 3, 1), 8),
    "batch norm": lambda a, b, c: ("batch_norm", empty(a % 9 + 2, 16, b + 1, c + 1), None, None, None, None, True),
    "cat": lambda a, b, c: ("cat", [empty(a, b, 16), empty(a, c, 16)], 1),
    "cat with a cast": lambda a, b, c: ("cat", [empty(a, b), empty(a, c, dtype=torch.float32), empty(a, 1)], 1),
    "stack": lambda a, b, c: ("stack", [empty(a, b, c) for _ in range(3)], 1),
    "clone of a slice": lambda a, b, c: ("clone", empty(a, b + 3, c)[:, :b].transpose(0, 2)),
    "transpose": lambda a, b, c: ("copy_", empty(a, b, c), strided(empty(a, b, c), 0, 2, 1)),
    "cast": lambda a, b, c: ("to", empty(a, b), torch.float32),
    "fill": lambda a, b, c: ("fill_", empty(a, b + 1)[:, :b], 3),
    "fill with a float": lambda a, b, c: ("fill_", empty(a, b), -0.5),
    "pad with a float": lambda a, b, c: ("pad", empty(a, b, 8), (0, 0, 0, 3), "constant", 1.5),
    "norm of a float order": lambda a, b, c: ("vector_norm", empty(a, b + 1), 2.0, 1),
    "norm of another order": lambda a, b, c: ("vector_norm", empty(a, b + 1), 1.5, 1),
    "largest norms of a list": lambda a, b, c: ("foreach_norm", [empty(a + 1, b + 1), empty(c + 1)], float("inf")),
    "layer norm with a changing eps": lambda a, b, c: ("layer_norm", empty(a, 64), [64], None, None, 0.1 / (b + 1)),
    "batch norm with a changing momentum": lambda a, b, c: (
        ("batch_norm", empty(a + 2, 16), empty(16), empty(16), None, None, True, 1 / (b + 1), 1e-3)
    ),
    "loss with smoothing": lambda a, b, c: (
        ("cross_entropy", empty(a, b + 1), empty(a, dtype=torch.int64), None, None, -100, None, "mean", 0.1 * (c % 5))
    ),
    "pad": lambda a, b, c: ("pad", empty(a, b, 8), (0, 0, 0, c % 7)),
    "roll": lambda a, b, c: ("roll", empty(a, b, 8), [c, -1], [0, 1]),
    "flat roll": lambda a, b, c: ("roll", empty(a, b), c),
    "flip": lambda a, b, c: ("flip", empty(a, b, c), [1]),
}


def layouts(results):
    return [(each.shape, each.stride(), each.dtype) for each in tensors_of([results], {})]


class Counting(OpTest):
    def setUp(self):
        super().setUp()
        forget_plans()
        self.addCleanup(forget_plans)
        self.rules = self.enterContext(mock.patch.object(replay, "is_worth_a_rule", wraps=replay.is_worth_a_rule))

    @contextmanager
    def deciding_at_most(self, calls):
        """So many of the calls inside may reach Python."""
        self.rules.reset_mock()
        with mock.patch.object(executable.Executable, "run", side_effect=AssertionError("Python ran it")):
            yield
        self.assertLessEqual(self.rules.call_count, calls)


class Launches(Counting):
    """Nothing is compiled or run, so the shapes can be many and large."""

    def setUp(self):
        super().setUp()
        self.launched = []
        self.enterContext(mock.patch.object(interpreted, "_run", self.note))
        self.enterContext(mock.patch("torch_native.interpreter.GlobalMemory", self))
        self.enterContext(mock.patch.object(kernel_cache, "artifacts", lambda configs, *unused: dict.fromkeys(configs)))
        self.enterContext(mock.patch.dict(executable._loaded))

    def of(self, inputs, outputs, scratch):
        self.tensors = [*inputs, *outputs, *scratch]
        self.launched.append([each.numel() for each in scratch])
        return mock.Mock(spec=["check_outputs_written"])

    def note(self, stream, launched, config, architecture, address):
        words = list((ctypes.c_uint64 * (config.schema.size // 8)).from_address(address))
        positions = {each.data_ptr(): f"tensor {number}" for number, each in enumerate(self.tensors)}
        for at in config.schema.operand_words:
            words[at] = positions.get(words[at], words[at])
        attributes = [(each.id, each.value[0]) for each in launched.attributes[: launched.attribute_count]]
        self.launched.append((config, *launched.grid, *launched.block, launched.shared_bytes, attributes, words))

    def assert_routes_agree(self, name, *args):
        found = []
        for route in (getattr(torch_native, name), lambda *args: python_route(name, *args)):
            self.launched = []
            found.append((layouts(route(*args)), self.launched))
        self.assertEqual(*found)

    def test_rules_launch_what_python_would(self):
        self.rules.side_effect = lambda *unused: True
        for title, call in CALLS.items():
            generator = random.Random(title)
            self.rules.reset_mock()
            with self.subTest(title):
                for _ in range(12):
                    around = [2 ** generator.uniform(-1, most) for most in (9, 8, 7)]
                    for _ in range(10):
                        sizes = [int(each * generator.uniform(1, 1.3)) for each in around]
                        self.assert_routes_agree(*call(*sizes))
                self.assertLess(self.rules.call_count, 100, "rules served too few of them")

    def test_a_family_gets_its_rules_even_if_the_first_ones_serve_few_calls(self):
        self.enterContext(mock.patch.object(rules, "HOST", replace(HOST, free_rules=4)))
        function = torch_native.fuse(lambda x, mask: x.masked_fill(mask, -1e4).softmax(-1))
        sizes = random.Random(0).sample(list(product(range(1, 5), range(16, 384))), 700)
        calls = [(empty(batch, 2, 3, length), empty(batch, 1, 1, length).bool()) for batch, length in sizes]
        for arguments in calls[:600]:
            function(*arguments)
        with self.deciding_at_most(5):
            for arguments in calls[600:]:
                function(*arguments)

    def test_new_numbers_of_elements_and_of_segments_stay_in_cpp(self):
        with self.deciding_at_most(12):  # these sizes span three plans
            for count in range(1000, 1100):
                bounds = empty(count, dtype=torch.int64)
                torch_native.segment_reduce(empty(20 * count, 64), "mean", offsets=bounds)
                torch_native.segment_reduce(empty(20 * count, 64), "max", lengths=bounds, unsafe=True, initial=-1.5)
                torch_native.reduce(empty(20 * count, 64), ScaledSum(2.0), offsets=bounds)
                torch_native.embedding_dense_backward(empty(count, 64), bounds, 5000, 0, False)

    def test_a_refusal_at_a_new_length_stays_in_cpp(self):
        """BERT's token types are one row, expanded over the batch."""
        calls = [(empty(16, length, 4), torch.zeros(length).long().expand(16, -1)) for length in range(200, 220)]
        with self.deciding_at_most(1):
            for gradient, types in calls:
                torch_native.embedding_dense_backward(gradient, types, 2, -1, False)
        self.assertEqual(self.launched, [])

    def test_a_new_float_stays_in_cpp(self):
        x = empty(8, 64)
        with self.deciding_at_most(1):
            for step in range(20):
                torch_native.layer_norm(x, [64], None, None, 1 / (step + 2))

    def test_with_64_bit_offsets(self):
        whole = empty(3 << 30, dtype=torch.uint8)
        with mock.patch.object(replay, "is_worth_a_rule", return_value=True) as asked:
            for rows in range(1001, 1040):
                self.assert_routes_agree("amax", whole.as_strided((rows, rows + 2, 96), (1 << 21, 128, 1)), 2)
        self.assertLess(asked.call_count, 5)

    def test_a_training_step_of_a_new_length_stays_in_cpp(self):
        weight = empty(64).requires_grad_()

        def step(length):
            x = empty(8, length, 64).requires_grad_()
            images = strided(empty(2, 64, length, length + 8), 0, 2, 3, 1).requires_grad_()
            labels = torch.zeros(8 * length, dtype=torch.int64)
            results = [
                functional.layer_norm(x, [64], weight, weight),
                functional.group_norm(images, 8, weight, weight),
                functional.batch_norm(images, None, None, weight, weight, True),
                functional.cross_entropy(x.view(-1, 64), labels),
                *add_rms_norm(x, x, weight),
                torch_native.reduce(x.detach(), ScaledSum(2.0), 2).requires_grad_(),
                x.softmax(-1).mean(1),
                torch.cat([x, x[:, :1]], 1),
                functional.pad(x, (0, 0, 0, 64 - length)),
                x.transpose(0, 1).contiguous().clone(),
            ]
            torch.autograd.grad(results, [x, images, weight], results)

        with torch_native.enabled():
            for length in (36, 40, 44, 48):
                step(length)
            native.loaded().forget_shapes()
            with self.deciding_at_most(0):
                step(36)
            with self.deciding_at_most(6):
                for length in range(37, 48):
                    step(length)

    def test_a_family_whose_rules_serve_nothing_stops_getting_them(self):
        with mock.patch.object(replay, "rule_for", return_value=None) as traced:
            for rows in range(2, 60):
                torch_native.sum(empty(rows, 64), 1)
        self.assertEqual(traced.call_count, HOST.free_rules)

    def test_a_long_list_gets_a_rule_at_its_second_shape(self):
        for length, decided in ((64, 1), (72, 1), (80, 0)):
            with self.deciding_at_most(decided):
                torch_native.foreach_norm([empty(length) for _ in range(100)])
            self.assertEqual(self.rules.call_count, decided)

    def test_an_op_that_reads_a_size_past_its_symbols_gets_no_rule(self):
        usual = OPS["sum"].prepare
        for rows_of in (lambda x: x.nbytes // 128, lambda x: torch.numel(x) // 64, lambda x: len(x.tolist())):
            forget_plans()
            with mock.patch.object(OPS["sum"], "prepare", lambda x, f=rows_of: usual(x, 1, f(x) > 3)):
                self.assertEqual([torch_native.sum(empty(rows, 64)).dim() for rows in (4, 3, 5)], [2, 1, 2])

    def test_a_new_shape_that_is_invalid_gets_torchs_error(self):
        for rows in (8, 9):
            torch_native.cat([empty(rows, 8), empty(rows, 8)], 1)
            torch_native.amax(empty(rows, 8), 0)
            torch_native.layer_norm(empty(rows, 8), [8], empty(8))
        self.assertRaises(RuntimeError, torch_native.cat, [empty(10, 8), empty(11, 8)], 1)
        self.assertRaises(IndexError, torch_native.amax, empty(0, 8), 0)
        self.assertRaises(IndexError, torch_native.amax, empty(10, 8), 2)
        self.assertRaises(RuntimeError, torch_native.layer_norm, empty(10, 8), [8], empty(9))

    def test_a_copy_that_needs_many_rules_is_left_to_aten_until_it_repeats(self):
        def served(lengths):
            for length in lengths:
                torch.cat([x[:length], x[:8]])
            return torch_native.report(reset=True).served["cat"]

        x = empty(1 << 25)
        repeats = HOST.plan_bytes // HOST.least_call_bytes
        self.enterContext(mock.patch.dict(os.environ, TORCH_NATIVE_STRICT="0"))
        self.enterContext(torch_native.enabled())
        served([])
        self.assertEqual(served(range(16, 8000, 8)), 998)
        forget_plans()
        self.enterContext(mock.patch.object(replay, "rule_for", return_value=None))
        self.assertEqual(served(range(8, 800, 8)), HOST.free_plans)
        self.assertEqual(served([16000] * (repeats + 2)), 3)
        self.assertEqual(served([len(x)] * (repeats // 4 + 2)), 3)

    def test_copies_that_wait_for_a_kernel_are_not_each_planned(self):
        x = empty(4096)
        self.enterContext(mock.patch.dict(os.environ, TORCH_NATIVE_STRICT="0"))
        self.enterContext(torch_native.enabled())
        forget_plans()
        with mock.patch.object(override, "put_off_if_new", side_effect=PutOff) as asked:
            for length in range(16, 816, 8):
                self.assertEqual(len(torch.cat([x[:length], x[:8]])), length + 8)
            self.assertIn(asked.call_count, range(1, 10))
        with mock.patch.dict(os.environ, TORCH_NATIVE_STRICT="1"):
            torch_native.report(reset=True)
            torch.cat([x[:16], x[:8]])
            self.assertEqual(torch_native.report().served["cat"], 1)


@also_on_gpu
class Bits(Counting):
    @seeded(25)
    @given(st.integers(2, 40), st.integers(33, 47))
    def test_both_routes_give_the_same(self, rows, length):
        x = self.random(rows, 8 * length)
        weight = self.random(8 * length)
        for name, *args in (
            ("mean", x, 1),
            ("sum", x, 0),
            ("softmax", x, 1),
            ("layer_norm", x, [8 * length], weight, weight),
            ("cat", [x, x[:1]]),
            ("contiguous", x.T),
        ):
            self.assert_same_bits(getattr(torch_native, name)(*args), *python_route(name, *args))

    def test_an_out_that_overlaps_is_noticed_at_a_new_shape(self):
        whole = torch.arange(256.0, device=self.device)
        torch_native.cat([whole[:16]], out=whole[128:144])
        self.assertRaisesRegex(RuntimeError, "memory location", torch_native.cat, [whole[:32]], out=whole[16:48])
