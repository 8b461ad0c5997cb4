"""`fuse` follows Python as written."""

import gc
import os
import random
import warnings
import weakref
from contextlib import contextmanager
from unittest import mock

import torch
from torch import nn

from tests.support import GpuTest, also_on_gpu
from tests.torch.test_fuse import FuseTest, both_ways
from torch_native import fuse
from torch_native.fusion import captures, fused


class Gain(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width))
        self.register_buffer("offset", torch.randn(width))
        self.calls = 0

    @fuse
    def forward(self, x):
        self.calls += 1
        return (x * self.weight + self.offset).tanh() * (2 if self.training else 5)


class CaptureTest(FuseTest):
    def setUp(self):
        super().setUp()
        self.x = self.random(4, 16)
        self.captures = self.enterContext(mock.patch.object(captures, "capture", side_effect=captures.capture))

    @contextmanager
    def lenient(self):
        with mock.patch.dict(os.environ, TORCH_NATIVE_STRICT="0"), warnings.catch_warnings(action="ignore"):
            yield


@also_on_gpu
class AsWritten(CaptureTest):
    def test_dims_of_size_1(self):
        function = fuse(lambda x: x.sum(-1).squeeze(1))
        for shape in ((4, 3, 16), (4, 1, 16), (1, 1, 16), (4, 1, 1)):
            self.assert_like_eager(function, self.random(*shape))

    def test_an_assignment_to_data(self):
        def rounded(x):
            y = x * 3
            y.data = y.data.round()
            return y * x

        with self.lenient():
            self.assert_like_eager(rounded, self.x)

    def test_branches_on_a_layout_and_on_torchs_flags(self):
        @fuse
        def function(x):
            flags = x.is_contiguous(), torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()
            return x.sum(-1) * (1 + flags[0] + 2 * flags[1] + 4 * flags[2])

        ones = torch.ones(4, 4, device=self.device)
        self.assertEqual([function(ones)[0].item(), function(ones.T)[0].item()], [16, 12])
        self.assertEqual(torch.no_grad()(function)(ones)[0].item(), 8)
        self.addCleanup(torch.use_deterministic_algorithms, False)
        torch.use_deterministic_algorithms(True)
        self.assertEqual(function(ones)[0].item(), 32)

    def test_an_attribute_behind_an_alias_or_a_list(self):
        def helper():
            pass

        helpers = [helper]

        @fuse
        def function(x):
            alias = helper
            return x * alias.scale + helpers[0].shift

        for helper.scale, helper.shift in ((2.0, 1), (4.0, 1), (4.0, 3), (0.5, -2)):
            self.assert_same_bits(function(self.x), self.x * helper.scale + helper.shift)

    def test_side_effects_happen_once_and_on_real_tensors(self):
        log = []
        latest = {}
        count = 0

        @fuse
        def function(x):
            nonlocal count
            count += 1
            y = x.softmax(-1)
            log.append(y.amax(-1))
            latest["length"] = 2 * y.shape[-1]
            return {"y": y, "rest": [None, "text"]}

        for number in (1, 2, 3):
            result = function(self.x * number)
            self.assertEqual(
                (len(log), count, latest, result["rest"]), (number, number, {"length": 32}, [None, "text"])
            )
            self.assertIs(type(log[-1]), torch.Tensor)
            self.assert_same_bits(log[-1], result["y"].amax(-1))

    def test_what_dynamo_cannot_follow_has_its_side_effects_once_too(self):
        log = []

        def function(x):
            log.append(random.uniform(0, 1))
            return x.sum(-1) if x.sum() > 0 else x.amax(-1)

        def unlowered(x):
            log.append(random.uniform(0, 1))
            return x.cumsum(-1)

        for each in (function, unlowered):
            random.seed(0)
            with self.lenient():
                self.assert_same_bits(fuse(each)(self.x), each(self.x))
            random.seed(0)
            self.assertEqual(log, [random.uniform(0, 1), random.uniform(0, 1)])
            log.clear()

    def test_code_that_has_died_is_not_taken_for_its_successor_at_the_same_address(self):
        own = fused.Fused(lambda x, step: step(x), "test")
        for factor in range(2, 6):
            step = eval(f"lambda x: x * {factor}", {})
            self.assert_same_bits(own.run((self.x, step), {}), self.x * factor)
            self.captures.reset_mock()
            died = weakref.ref(step.__code__)
            del step
            gc.collect()
            self.assertEqual(died() is None, own.captures.known[0].compiled.is_cached() is None)
        self.assertEqual(own.captures.attempts.total(), 4)

    def test_a_method_reads_self_and_a_function_its_closure(self):
        module = Gain(16).to(self.device)
        bias = self.random(16).requires_grad_()
        for _ in range(2):
            y = module(self.x) + fuse(lambda x: (x + bias).softmax(-1))(self.x)  # noqa: B023
            expected = 2 * (self.x * module.weight + module.offset).tanh() + (self.x + bias).softmax(-1)
            gradients = [torch.autograd.grad(each.square().sum(), [module.weight, bias]) for each in (y, expected)]
            torch.testing.assert_close((y, gradients[0]), (expected, gradients[1]), rtol=1e-4, atol=1e-4)
            module.weight = nn.Parameter(self.random(16))
            bias = self.random(16).requires_grad_()
        self.assertEqual(module.calls, 2)

    def test_changes_that_dynamo_overlooks_by_default(self):
        inner = nn.LayerNorm(16).to(self.device)

        def plain(x, scale=2.0):
            return inner(x) * scale

        function = fuse(plain)
        for change in (
            lambda: None,
            lambda: inner.requires_grad_(False),
            lambda: inner.register_forward_hook(lambda module, args, y: y + 1),
            lambda: setattr(plain, "__defaults__", (3.0,)),
        ):
            change()
            for _ in range(2):
                actual = function(self.x)
                torch.testing.assert_close(actual, plain(self.x))
                self.assertEqual(actual.requires_grad, inner.weight.requires_grad)

    def test_the_sign_of_a_zero(self):
        function = fuse(lambda x, zero: x / zero)
        for zero in (0.0, -0.0, 0.0):
            self.assert_same_bits(function(self.x, zero), self.x / zero)

    def test_a_second_derivative_is_that_of_the_forward_pass_that_ran(self):
        module = Gain(16).to(self.device)
        x = self.x.requires_grad_()
        y = module(x)
        (expected,) = torch.autograd.grad(y.sum(), x, retain_graph=True)
        module.eval()
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x, create_graph=True)[0], expected)
        self.assertEqual(module.calls, 1)

    def test_results_share_memory_where_the_functions_do(self):
        def function(x):
            y = x * 2
            first_view = y.view(-1)
            y += 1
            return x.float(), x.unsqueeze(0), y, y.float(), first_view, y.detach(), y.chunk(2, -1)[1]

        def memory(results):
            starts = [each.untyped_storage().data_ptr() for each in (self.x, *results)]
            return [starts.index(each) for each in starts], results[0] is self.x, results[2] is results[3]

        self.assert_like_eager(function, self.x)
        self.assertEqual(memory(fuse(function)(self.x)), memory(function(self.x)))

    def test_modes_that_it_switches(self):
        def with_a_constant(x):
            with torch.no_grad():
                peak = x.amax(-1, keepdim=True)
            return x * peak

        def switching(x):
            torch.set_grad_enabled(False)
            return x.exp()

        self.assert_like_eager(with_a_constant, self.x)
        with self.lenient(), torch.enable_grad():
            fuse(switching)(self.x)
            self.assertFalse(torch.is_grad_enabled())
        with self.lenient(), torch.no_grad():
            self.assertTrue(fuse(torch.enable_grad()(lambda x: x.exp()))(self.x.requires_grad_()).requires_grad)

    def test_a_refusal_inside_autocast_leaves_none_open(self):
        """Torch would then never drop the casts of weights that it has cached."""

        def function(x):
            with torch.autocast(self.device, torch.bfloat16):
                return (x * 2).t_().exp()

        with self.lenient():
            self.assert_like_eager(function, self.x)
        self.assertFalse(torch.is_autocast_enabled(self.device))
        self.assertEqual((torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()), (1, 0))

    def test_an_autograd_function_keeps_its_second_derivative(self):
        class Cube(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x**3

            @staticmethod
            def backward(ctx, gradient):
                return 3 * gradient * ctx.saved_tensors[0] ** 2

        x = self.x.requires_grad_()
        with self.lenient():
            (first,) = torch.autograd.grad(fuse(lambda x: Cube.apply(x))(x).sum(), x, create_graph=True)
        torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], 6 * x.detach())

    def test_its_own_errors_come_with_no_warning_and_spoil_no_later_call(self):
        @fuse
        def function(x, y):
            if x.shape[0] > 4:
                raise KeyError("too many rows")
            return x + y

        with warnings.catch_warnings(action="error"):
            self.assertRaisesRegex(KeyError, "too many rows", function, self.random(5, 16), self.x)
            self.assertRaisesRegex(RuntimeError, "must match", function, self.x, self.random(4, 15))
            self.assertRaises(TypeError, function, self.x)
            self.assert_same_bits(function(self.x, self.x), 2 * self.x)

    def test_a_failed_capture_gives_one_warning(self):
        function = fuse(lambda x: x * os.getpid())
        with self.lenient(), warnings.catch_warnings(record=True, action="always") as caught:
            for _ in range(2):
                self.assert_same_bits(function(self.x), self.x * os.getpid())
        self.assertEqual([each.filename for each in caught if each.category is UserWarning], [__file__])

    def test_a_function_mode_sees_the_calls(self):
        class Doubling(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                return func(*args, **kwargs or {}) * (2 if func is torch.neg else 1)

        function = fuse(lambda x: torch.neg(x))
        with torch.device(self.device):
            self.assert_same_bits(function(self.x), -self.x)
        function(self.x)
        with Doubling():
            doubled = function(self.x)
        self.assert_same_bits(doubled, -2 * self.x)


class CaptureOnDevice(CaptureTest, GpuTest):
    def test_a_first_call_inside_a_cuda_graph(self):
        function = fuse(lambda x: x.softmax(-1))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = function(self.x)
        self.x.normal_()
        graph.replay()
        self.assert_same_bits(y, function(self.x))

    def test_the_generator_is_left_as_it_was(self):
        before = torch.cuda.get_rng_state()
        both_ways(fuse(lambda x: x.softmax(-1)), self.x)
        self.assertTrue(torch.equal(torch.cuda.get_rng_state(), before))
