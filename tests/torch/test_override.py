"""`enable()`. In the interpreter it overrides the CPU's kernels, so all of this runs without a GPU too."""

import os
import tempfile
import warnings
from contextlib import nullcontext
from unittest import mock

import torch

import torch_native
from tests.support import OpTest, also_on_gpu, run_python
from torch_native.dispatch import native, override
from torch_native.dispatch.cards import forget_plans
from torch_native.dispatch.declaration import OPS
from torch_native.errors import NotOurs


def served():
    return dict(torch_native.report(reset=True).served)


def aten_kernels(work):
    """How many of ATen's reductions and cats it launches."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        work()
        torch.cuda.synchronize()
    return sum("::reduce_kernel" in event.name or "CatArrayBatchedCopy" in event.name for event in profiler.events())


class ExcitedBlock(torch.nn.Conv2d):
    """A convolution with a bias, squeeze-and-excitation, and a dense connection."""

    def forward(self, x):
        y = super().forward(x).relu()
        return torch.cat([x, y * y.mean((2, 3), keepdim=True).sigmoid()], 1)


@also_on_gpu
class Override(OpTest):
    def setUp(self):
        super().setUp()
        self.decline_norms_of_order_3()
        served()

    def test_functional_and_out_overloads_reach_our_kernels(self):
        x, out = self.random(4, 1000), self.random(4)
        with torch_native.enabled():
            results = (
                x.sum(1),
                torch.sum(x, 1, out=out),
                x.mean(),
                torch.cat([x, x]),
                x.norm(),
                x.var(1),
                x.aminmax(dim=1),
            )
        self.assertEqual(served(), {"sum": 2, "mean": 1, "cat": 1, "vector_norm": 1, "var": 1, "aminmax": 1})
        self.assert_same_bits(results[0], torch_native.sum(x, 1))
        torch.testing.assert_close(
            results, (x.sum(1), x.sum(1), x.mean(), torch.cat([x, x]), x.norm(), x.var(1), x.aminmax(dim=1))
        )

    def test_selections_nest_and_aten_is_restored(self):
        def tables():
            return [
                torch._C._dispatch_dump_table(overload.aten.name()) for op in OPS.values() for overload in op.overloads
            ]

        def run():
            x.sum(), x.mean(), x.fill_(1)
            return set(served())

        x, before = self.random(8), tables()
        torch_native.enable(exclude=["mean", "copy_"])
        self.addCleanup(torch_native.disable)
        self.assertEqual(run(), {"sum"})
        with self.assertRaises(KeyError), torch_native.enabled([torch_native.mean, "fill_"]):
            self.assertEqual(run(), {"mean", "fill_"})
            raise KeyError
        self.assertEqual(run(), {"sum"})
        self.assertRaisesRegex(ValueError, "not one of the ops", torch_native.enable, ["matmul"])
        torch_native.disable()
        self.assertEqual((run(), tables()), (set(), before))

    def test_an_in_place_call_bumps_the_version_once(self):
        x = self.random(8)
        version = x._version
        with torch_native.enabled("all"):
            self.assertIs(x.fill_(2), x)
            self.assertEqual(torch.ones(3, device=self.device).tolist(), [1] * 3)
        self.assertEqual((x.tolist(), x._version, served()), ([2] * 8, version + 1, {"fill_": 2}))

    def test_a_declined_call_reaches_aten_and_is_reported(self):
        x = self.random(8)
        expected = x.norm(3)
        with torch_native.enabled():
            self.assertRaises(IndexError, x.sum, 3)
            self.assertRaises(torch_native.StrictError, x.norm, 3)
            torch_native.report(reset=True)
            with mock.patch.dict(os.environ, TORCH_NATIVE_STRICT="0"):
                self.assert_same_bits(x.norm(3), expected)
        self.assertRegex(str(torch_native.report()), r"^ +1  vector_norm declined: this test says so")

    def test_dynamo_does_not_trace_into_it(self):
        def looping(x):
            total = 0
            for row in x:
                torch._dynamo.graph_break()
                total = total + row.sum() + torch_native.sum(row)
            return total

        self.addCleanup(torch.compiler.reset)
        x, graphs = self.random(3, 23, dtype=torch.int8).float(), []
        expected = 2 * x.sum()
        with torch_native.enabled("sum"):
            actual = torch.compile(looping, backend=lambda graph, inputs: graphs.append(graph.code) or graph)(x)
        self.assert_same_bits(actual, expected)
        self.assertEqual(served(), {"sum": 3})
        self.assertNotRegex("".join(graphs), "empty|stride")

    def test_what_is_traced_under_it_leaves_later_traces_whole(self):
        def function(x, target):
            pooled = torch.max_pool2d(x.clone(), 2)
            return torch.nn.functional.cross_entropy(pooled.flatten(1), target) + x.square().sum()

        def gradient(function):
            return torch.autograd.grad(function(x, target), x)

        self.addCleanup(torch.compiler.reset)
        x = self.random(3, 2, 4, 4).requires_grad_()
        target = torch.tensor([0, 7, 3], device=self.device)
        expected = gradient(function)
        for overload in (overload.aten for op in OPS.values() for overload in op.overloads if overload.aten):
            overload._dispatch_cache.clear()  # of earlier tests' traces
        for context in (torch_native.enabled, nullcontext, torch_native.enabled):
            torch.compiler.reset()
            with context():
                torch.testing.assert_close(gradient(torch.compile(function, backend="aot_eager")), expected)

    def test_another_librarys_override_may_go_first(self):
        key, x = self.device.upper(), self.random(8)
        expected, other = x.norm(3), torch.library.Library("aten", "IMPL")
        self.enterContext(warnings.catch_warnings(action="ignore"))
        other.impl("linalg_vector_norm", lambda x, *args, **kwargs: x.new_zeros(()), key, allow_override=True)
        with torch_native.enabled(), mock.patch.dict(os.environ, TORCH_NATIVE_STRICT="0"):
            self.assertEqual(x.norm(3).item(), 0)
            other._destroy()
            self.assert_same_bits(x.norm(3), expected)
            x.norm(2)
        self.assertEqual(served(), {"vector_norm": 1})

    def test_another_librarys_override_may_go_over_ours_and_hand_calls_on(self):
        """As torch's own DSL kernels do when they are switched off and on again."""

        def register():
            beneath = torch.library.get_kernel("aten::linalg_vector_norm", key)
            library = torch.library.Library("aten", "IMPL")
            library.impl("linalg_vector_norm", beneath.call_boxed, key, with_keyset=True, allow_override=True)
            return library

        key, x = self.device.upper(), self.random(8)
        expected, table = x.norm(3), torch._C._dispatch_dump("aten::linalg_vector_norm")
        self.enterContext(warnings.catch_warnings(action="ignore"))
        self.enterContext(mock.patch.dict(os.environ, TORCH_NATIVE_STRICT="0"))
        for is_there_before in (False, True)[: 1 + native.is_loaded()]:
            earlier = register() if is_there_before else None
            with torch_native.enabled():
                if earlier:
                    earlier._destroy()
                later = register()
                self.assert_same_bits(x.norm(3), expected)
                x.norm(2)
            self.assert_same_bits(x.norm(3), expected)
            x.norm(2)
            self.assertEqual(served(), {"vector_norm": 1})
            later._destroy()
            with torch_native.enabled():
                self.assert_same_bits(x.norm(3), expected)
            self.assertEqual(torch._C._dispatch_dump("aten::linalg_vector_norm"), table)

    def test_an_error_in_a_backward_pass_keeps_its_type(self):
        class Declines(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x * 1)
            backward = staticmethod(lambda context, gradient: gradient.norm(3))

        with torch_native.enabled():
            self.assertRaises(torch_native.StrictError, Declines.apply(self.random().requires_grad_()).backward)

    def test_it_may_be_switched_off_between_two_decisions_on_one_call(self):
        x = self.random(8)
        forget_plans()
        with torch_native.enabled(), mock.patch.object(override, "put_off_if_new", side_effect=[None, NotOurs]):
            joined = torch.cat([x, x])  # a tensor that is passed twice has its call decided again
        self.assertEqual(joined.tolist(), 2 * x.tolist())

    def test_switching_while_other_threads_run_ops(self):
        output = run_python("-m", "tests.process.switching", self.device, 3, TORCH_NATIVE_STRICT="0").stdout
        self.assertRegex(output, r"[1-9]\d* rounds, [1-9]\d* switches, [1-9]\d* served")

    def check_training(self, model, step):
        gradients = []
        for context in (nullcontext(), torch_native.enabled()):
            with context:
                step()
            gradients.append([parameter.grad for parameter in model.parameters()])
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)
        report = torch_native.report()
        self.assertFalse(report.declined)
        self.assertLessEqual({"sum", "mean", "cat"}, set(report.served))
        if self.device == "cuda":
            self.assertGreater(aten_kernels(step), 0)
            with torch_native.enabled():
                self.assertEqual(aten_kernels(step), 0)

    def test_a_channels_last_conv_net_trains(self):
        model = torch.nn.Sequential(ExcitedBlock(3, 5, 3, padding=1), ExcitedBlock(8, 8, 3, padding=1))
        model.to(self.device, torch.float64, memory_format=torch.channels_last)
        images = self.random(2, 12, 12, 3, dtype=torch.float64).permute(0, 3, 1, 2)

        def step():
            model.zero_grad()
            model(images).square().mean().backward()

        self.check_training(model, step)

    def test_qwen3_trains_and_decodes(self):
        from examples.transformer import build, decode, train

        model, tokens = build(1, 32, self.device).float(), self.random(2, 8, dtype=torch.uint8).long()
        self.check_training(model, lambda: train(model, tokens))
        expected = decode(model, tokens, 3)
        with torch_native.enabled():
            self.assert_same_bits(decode(model, tokens, 3), expected)

    def test_ddp_fsdp_and_dtensor(self):
        with tempfile.TemporaryDirectory() as folder:
            output = run_python("-m", "tests.process.distributed_ranks", self.device, f"{folder}/rendezvous").stdout
        self.assertEqual(output.count("agrees"), 3 * (2 if self.device == "cpu" else 1))


class Example(OpTest):
    def test_transformer_prints_both_timings(self):
        output = run_python("examples/transformer.py", "--layers", "1", "--width", "32", "--tokens", "8").stdout
        self.assertEqual(output.count("ms enabled"), 2)


@also_on_gpu
class WithoutACompiler(OpTest):
    def test_the_python_route_passes_the_overrides_tests(self):
        tests = "overloads or selections or version or declined or dynamo or traced or another or backward"
        kind = f"tests/torch/test_override.py::Override{'OnGpu' if self.device == 'cuda' else ''}"
        self.assertIn("9 passed", run_python("-m", "pytest", "-q", kind, "-k", tests, "--python-route").stdout)
