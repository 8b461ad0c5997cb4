"""`fuse` follows Python as written, holds for every size, and leaves the user's Dynamo alone."""

import gc
import math
import os
import pickle
import random
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import torch
from torch import nn
from torch.nn import functional

import torch_native
from examples import fused as examples
from tests.support import GpuTest, also_on_gpu, meta
from tests.torch.test_fuse import FuseTest, both_ways
from torch_native import StrictError, fuse
from torch_native.dispatch.replay import Entry
from torch_native.fusion import captures, fused
from torch_native.planning.host_tuning import HOST
from torch_native.runtime import kernel_cache

STEP = 0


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


@also_on_gpu
class OneTrace(CaptureTest):
    def test_for_every_size(self):
        def masked_softmax(x, mask):
            return (x / math.sqrt(x.shape[-1])).masked_fill(mask, -1e4).softmax(-1)

        def norms(x, weight):
            normed = functional.layer_norm(x, x.shape[-1:], weight) + functional.rms_norm(x, x.shape[-1:], weight)
            return normed.view(-1, x.shape[-1]), x.var(-1) + x.logsumexp(-1) + x.norm(dim=-1) + x.mean(-1)

        functions = fuse(masked_softmax), fuse(norms), fuse(examples.softcapped_loss.__wrapped__)
        for batch, length in ((4, 4), (3, 8), (5, 4), (8, 8), (2, 28)):
            x = self.random(batch, 4, length)
            self.assert_like_eager(functions[0], x, self.random(batch, 1, length) > 0)
            self.assert_like_eager(functions[1], x, self.random(length))
            self.assert_like_eager(functions[2], x, self.labels(x))
        self.assertEqual(self.captures.call_count, 3)

    def test_for_a_view_of_any_tensor(self):
        function = fuse(lambda x: x.softmax(-1))
        for x in (self.random(64).view(4, 16), self.x, self.random(1, 6, 16)[0], self.random(9, 16)[:5]):
            torch.testing.assert_close(function(x), x.softmax(-1))
        self.assertEqual(self.captures.call_count, 1)

    def test_new_sizes_and_numbers_stay_in_cpp(self):
        function = fuse(lambda x, scale, step: ((x * scale + step).square().mean(-1) * x.shape[-1] ** -0.5).sum())
        for step in (2, 3):
            self.assert_like_eager(function, self.random(step + 3, 116 + 4 * step), 0.3 * step, step)
        compiled = kernel_cache.compiled_count
        with mock.patch.object(Entry, "_load", side_effect=AssertionError("decided in Python")):
            for step, length in ((4, 100), (5, 104), (6, 108)):
                self.assert_like_eager(function, self.random(6, length), 0.3 * step, step)
        self.assertEqual((self.captures.call_count, kernel_cache.compiled_count), (2, compiled))

    def test_a_number_gives_the_same_bits_once_it_has_changed(self):
        def function(x, a, n):
            return (x / a + a).clamp(max=a).masked_fill(x > a, a).sum() * a, x.long() * n, x**a

        x = self.x.abs()
        changing = fuse(function)
        for a, n in ((0.3, 3), (0.7, 2**40 + 1), (2.0, -5), (0.3, 3)):
            torch.testing.assert_close(changing(x, a, n), fuse(function)(x, a, n), rtol=0, atol=0)
            self.assert_like_eager(changing, x, a, n)

    def test_a_counter_in_a_global_or_a_module(self):
        @fuse
        def counting(x):
            global STEP
            STEP += 1
            return x * STEP

        module = Gain(16).to(self.device)
        first = STEP + 1
        for step in range(first, first + 8):
            self.assert_same_bits(counting(self.x), self.x * step)
            module(self.x)
        self.assertEqual((STEP, module.calls), (first + 7, 8))
        self.assertLessEqual(self.captures.call_count, 3 + 2)

    def test_a_changing_number_is_checked_in_each_call(self):
        function = fuse(lambda x, a: (x / a, x.masked_fill(x > 0, a)))
        x = self.x.half()
        for a in (1.0, 2.0, 0.0, -0.0, math.inf):
            torch.testing.assert_close(function(x, a), function.__wrapped__(x, a), rtol=0, atol=0)
        with self.lenient(), self.assertRaisesRegex(RuntimeError, "without overflow"):
            function(x, 1e9)

    def test_tracing_ends_if_it_never_settles(self):
        names = ["a"]
        function = fuse(lambda x: x * len(names[0]))
        with mock.patch.object(captures, "HOST", replace(HOST, captures_of_a_kind=2)):
            for _ in range(4):
                names[0] += "a"
                with self.lenient():
                    self.assert_same_bits(function(self.x), self.x * len(names[0]))
            self.assertRaisesRegex(StrictError, "keeps changing", function, self.x)
            self.assertEqual(self.captures.call_count, 2)
            function(self.x.double())
            torch.compiler.reset()
            function(self.x)


@also_on_gpu
class BesideDynamo(CaptureTest):
    def test_the_users_settings_caches_and_limits_stay(self):
        def function(x):
            return x.softmax(-1)

        graphs = []
        compiled = torch.compile(function, backend=lambda module, inputs: graphs.append(inputs) or module)
        compiled(self.x)
        names = set(function.__globals__)
        settings = {"recompile_limit": 2, "fail_on_recompile_limit_hit": True, "specialize_float": True}
        with torch._dynamo.config.patch(settings), torch.compiler.set_stance("fail_on_recompile"):
            before = torch._dynamo.config.get_config_copy()
            ours = fuse(function)
            for dtype in (torch.float32, torch.float16, torch.float64):
                self.assert_like_eager(ours, self.random(5, 16, dtype=dtype))
            self.assertEqual(torch._dynamo.config.get_config_copy(), before)
            compiled(self.x)
        self.assertEqual((len(graphs), set(function.__globals__)), (1, names))
        self.assertEqual(len(torch._dynamo.eval_frame._debug_get_cache_entry_list(function.__code__)), 1)

    def test_after_a_reset_and_with_dynamo_switched_off(self):
        function = fuse(lambda x: x.softmax(-1))
        expected = function(self.x)
        torch.compiler.reset()
        self.assert_same_bits(function(self.x), expected)
        self.assertEqual(self.captures.call_count, 2)
        with mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="1"):
            self.assertRaisesRegex(StrictError, "switched off", fuse(lambda x: x.exp()), self.x)

    def test_an_outer_compile_has_no_graph_break(self):
        module = Gain(16).to(self.device)
        others = [fuse(lambda x, power=power: x**power) for power in range(10)]
        for function in (module, *others, lambda x: others[2](module(x)), lambda x: fuse(torch.exp)(x)):
            graphs = []
            compiled = torch.compile(function, backend=lambda own, _, to=graphs: to.append(own) or own, fullgraph=True)
            compiled(self.x)
            self.assertEqual(len(graphs), 1)
        self.assertFalse(self.captures.called)

    def test_explain_names_attributes_and_has_no_side_effect(self):
        module = Gain(64).to("meta", torch.bfloat16)
        text = str(torch_native.explain(module.forward, meta(8, 64)))
        self.assertIn("takes x, self.weight, self.offset", text)
        self.assertEqual(module.calls, 0)
        self.assertIn("goes to torch because `cumsum`", str(torch_native.explain(fuse(torch.cumsum), meta(8, 64), 1)))

    def test_it_keeps_nothing_alive_and_a_node_outlives_it(self):
        module = Gain(16).to(self.device)
        x = self.random(4, 16).requires_grad_()
        module(x)
        y = fuse(lambda x: x.square().sum(-1))(self.x.requires_grad_())
        self.captures.reset_mock()
        references = list(map(weakref.ref, (x, module, module.weight)))
        del x, module
        gc.collect()
        self.assertEqual([each() for each in references], [None] * 3)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), self.x)[0], 2 * self.x.detach())

    def test_a_hook_on_all_modules_has_its_effect_whenever_it_comes(self):
        module = torch.nn.ReLU()
        function = fuse(lambda x: module(x) + 1)
        self.assert_same_bits(function(self.x), self.x.relu() + 1)
        with torch.nn.modules.module.register_module_forward_hook(lambda module, args, y: -y):
            self.assert_same_bits(function(self.x), 1 - self.x.relu())

    def test_threads_and_pickles(self):
        function = fuse(lambda x: x.softmax(-1))
        inputs = [self.random(2 + number, 16) for number in range(8)]
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(function, inputs))
        torch.testing.assert_close(results, [each.softmax(-1) for each in inputs])
        self.assertIs(pickle.loads(pickle.dumps(examples.add_rms_norm)), examples.add_rms_norm)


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
