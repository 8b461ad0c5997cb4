"""Tracers, modes and the profiler see a direct call, also one that has been replayed before."""

import threading

import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, is_in_torch_dispatch_mode

import torch_native
from examples.expert_sum import ScaledSum
from tests.kernels.test_reduction import SumAndCountAbove
from tests.support import OpTest, also_on_gpu

CALLS = {
    "sum": lambda x: torch_native.sum(x, 1),
    "cat": lambda x: torch_native.cat([x, x]),
    "reduce": lambda x: torch_native.reduce(x, ScaledSum(0.5), 1),
    "reduce to two": lambda x: torch_native.reduce(x, SumAndCountAbove(2), -1, keepdim=True),
}


class Wrapper(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


TRACERS = {
    **{mode: lambda f, x, mode=mode: make_fx(f, tracing_mode=mode)(x) for mode in ("real", "fake", "symbolic")},
    "pre-dispatch": lambda f, x: make_fx(f, pre_dispatch=True)(x),
    "export": lambda f, x: torch.export.export(Wrapper(f), (x,)).module(),
}
if hasattr(torch.jit, "trace"):  # before torch 2.16
    TRACERS["jit"] = torch.jit.trace


@also_on_gpu
class Watching(OpTest):
    def setUp(self):
        super().setUp()
        self.ones, self.threes = (torch.full((2, 8), value, device=self.device) for value in (1.0, 3.0))
        self.expected = {name: call(self.threes) for name, call in CALLS.items()}

    def test_a_trace_computes_with_its_input(self):
        self.assertEqual(self.expected["sum"].tolist(), [24, 24])
        for title, trace in TRACERS.items():
            for name, call in CALLS.items():
                with self.subTest(title, op=name):
                    torch.testing.assert_close(trace(call, self.ones)(self.threes), self.expected[name])

    def test_modes_see_the_call(self):
        class Functions(TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                seen.append(func.__name__)
                return func(*args, **kwargs or {})

        class Dispatches(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                seen.append(func.overloadpacket.__name__)
                return func(*args, **kwargs or {})

        for mode in (Functions, Dispatches):
            for name, call in [*CALLS.items()] * 2:
                seen = []
                with mode():
                    result = call(self.threes)
                self.assertEqual(seen, name.split()[:1])
                torch.testing.assert_close(result, self.expected[name])

    def test_forward_ad_sees_the_call(self):
        with forward_ad.dual_level():
            CALLS["sum"](self.ones)
            tangent = forward_ad.unpack_dual(CALLS["sum"](forward_ad.make_dual(self.ones, self.threes))).tangent
        torch.testing.assert_close(tangent, self.expected["sum"])

    def test_the_profiler_sees_the_call(self):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            for call in CALLS.values():
                call(self.ones)
            torch_native.var(self.ones, 1, correction=8)  # this warns, so Python runs it
        names = [event.name.removeprefix("torch_native::") for event in profiler.events() if "native" in event.name]
        self.assertEqual(names, ["sum", "cat", "reduce", "reduce", "var"])

    def test_a_reduction_from_another_process_is_named(self):
        self.assertRaisesRegex(
            RuntimeError,
            "Mine_0_0 was traced",
            torch.ops.torch_native.reduce,
            self.ones,
            "Mine_0_0",
            "",
            [],
            False,
            None,
        )

    def test_threads_that_record_gradients_leave_no_mode_behind(self):
        seen = []

        def work():
            x = self.random(4).requires_grad_()
            for _ in range(30):
                torch_native.sum(x)
                seen.append(is_in_torch_dispatch_mode())

        threads = [threading.Thread(target=work) for _ in range(3)]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
        self.assertEqual(seen, [False] * 90)
