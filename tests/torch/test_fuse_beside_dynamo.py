"""`fuse` leaves the user's Dynamo, threads and objects alone."""

import gc
import os
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch

import torch_native
from examples import fused as examples
from tests.support import also_on_gpu, meta
from tests.torch.test_fuse_capture import CaptureTest, Gain
from torch_native import StrictError, fuse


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
