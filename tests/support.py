"""What the tests share: the two back ends, and tensors of any layout."""

import os
import random
import subprocess
import sys
import unittest
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from hypothesis import HealthCheck, settings

import torch_native
from torch_native.dispatch import native
from torch_native.dispatch.cards import forget_plans, planning_with, present_caps
from torch_native.dispatch.declaration import OPS, with_parts
from torch_native.errors import Declined
from torch_native.hw_caps import H100
from torch_native.ops.reductions import vector_norm
from torch_native.planning.tuning import HOPPER
from torch_native.runtime.executable import Executable

ROOT = Path(__file__).parent.parent
HAS_GPU = present_caps() is not None
needs_gpu = unittest.skipUnless(HAS_GPU, "Hopper+ required")
TINY_CARD = replace(H100, sm_count=4, l2_bytes=0)
NOTHING_IS_SMALL = replace(
    HOPPER,
    rows=replace(HOPPER.rows, small_vectors_per_sm=-1),
    columns=replace(
        HOPPER.columns,
        small_elements=0,
        small_unaligned_elements=0,
        short_column=16,
        medium_column=64,
        folded_length=64,
    ),
    scans=replace(HOPPER.scans, small=0, repeating_threads_per_sm=0),
    select=replace(HOPPER.select, small=0, threads_per_sm=32, shallow_length=0),
    segments=replace(HOPPER.segments, few_threads_per_sm=0, threads_per_sm=0),
    sorts=replace(HOPPER.sorts, few_keys_per_sm=0),
    windows=replace(HOPPER.windows, threads_per_sm=0),
    staged_elements=2048,
    copy=replace(
        HOPPER.copy,
        small_bytes=0,
        small_single_bytes=0,
        small_near_bytes=0,
        own_launch_bytes=256 << 10,
        tiles_per_sm=1,
        spare_vector_bytes=0,
    ),
)
NO_COMPILER = {"CXX": "no-such-compiler"}  # spares a process with a cache of its own the C++ build

ROUNDED = ("sum", "mean", "var", "var_mean", "std", "std_mean", "vector_norm", "logsumexp", "nansum", "nanmean", "prod")
ROUNDED += ("cumsum", "cumprod", "logcumsumexp")
COPIES = ("cat", "stack", "fill", "fill_", "zero_", "copy_", "clone", "contiguous", "to", "pad", "roll", "flip")
TORCH_ERRORS = (RuntimeError, IndexError, TypeError, ValueError)
FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
DTYPES = (*FLOATS, *INTEGERS, torch.bool, torch.complex64, torch.complex128)
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu)
BITS_ONLY = (torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2)


def seeded(examples):
    return settings(
        max_examples=examples, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )


@contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True, warn_only=True)  # for the calls that go to ATen's atomics
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def bits(tensor):
    return (
        tensor.resolve_conj()
        .resolve_neg()
        .clone(memory_format=torch.contiguous_format)
        .reshape(-1)
        .view(torch.uint8)
        .cpu()
    )


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def random_matrices(count, dtype, seed=0):
    generator = random.Random(seed)
    for _ in range(count):
        size, share = 2 ** generator.uniform(4, 28), generator.random()
        multiple = generator.choice((1, 8))
        yield meta(*(multiple * max(1, round(size**part / multiple)) for part in (share, 1 - share)), dtype=dtype)


def configs(*args, **kwargs):
    return [launch.config for launch in torch_native.explain(*args, **kwargs).plan.launches]


def python_route(name, *args):
    """The results of an op as Python plans and launches it, with no record and no rule."""
    call = OPS[name].prepare_direct(args, {})
    executable = call.executable
    kernels = executable.load(call.kernel_name(name))
    written = executable.run(kernels, call.inputs, call.outputs, call.scalars or executable.scalars)
    return [written[number] for number in call.returned]


def run_python(*arguments, check=True, **environment):
    environment = {**os.environ, **environment}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), environment.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


class OpTest(unittest.TestCase):
    """Runs in strict mode, in the interpreter. `also_on_gpu` makes the twin that runs on the GPU."""

    device = "cpu"
    as_if_large = False

    def setUp(self):
        if self.as_if_large:
            self.enterContext(planning_with(TINY_CARD, NOTHING_IS_SMALL))
        torch.manual_seed(0)
        self.enterContext(mock.patch.dict(os.environ, TORCH_NATIVE_STRICT="1"))
        if self.device == "cpu":
            self.enterContext(torch_native.interpret())

    def watch_runs(self):
        """A mock that is called whenever one of our plans is made ready. Reset it with `forget_runs`."""
        forget_plans()
        return self.enterContext(mock.patch.object(Executable, "load", autospec=True, side_effect=Executable.load))

    def decline_norms_of_order_3(self):
        """For tests that need a valid call which goes to torch."""
        usual = vector_norm._norm

        def rule(elements, order, dtype):
            if order == 3:
                raise Declined("this test says so")
            return usual(elements, order, dtype)

        forget_plans()
        self.addCleanup(forget_plans)
        self.enterContext(mock.patch.object(vector_norm, "_norm", rule))

    def forget_runs(self, runs):
        native.forget_records()
        runs.reset_mock()

    @contextmanager
    def only_replays(self):
        """No call inside may be decided in Python."""
        failure = AssertionError("not replayed")
        with ExitStack() as patches:
            for op in with_parts(OPS.values()):
                patches.enter_context(mock.patch.object(op, "prepare", side_effect=failure))
            patches.enter_context(mock.patch("torch_native.ops.own._OwnOp.prepare", side_effect=failure))
            yield

    def random(self, *shape, dtype=torch.float32):
        """The tensor is its whole storage, so a read past either end is caught."""
        if dtype.is_floating_point or dtype.is_complex:
            values = torch.randn(shape, dtype=torch.complex128 if dtype.is_complex else torch.float64)
        else:
            values = torch.randint(-100 if dtype.is_signed else 0, 2 if dtype == torch.bool else 100, shape)
        return values.to(dtype).to(self.device)

    def tensor(self, values, dtype=None):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def strided(self, shape, strides, offset, dtype):
        size = offset + 1 + sum(max(0, extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
        return self.random(size, dtype=dtype).as_strided(shape, strides, offset)

    def assert_same_bits(self, actual, expected):
        self.assert_same_kind(actual, expected, strides=False)
        if not torch.equal(bits(actual), bits(expected)):  # only then, since printing takes minutes under initcheck
            self.fail(f"{actual}\nis not\n{expected}")

    def assert_same_kind(self, actual, expected, strides=True):
        self.assertEqual((actual.shape, actual.dtype, actual.device), (expected.shape, expected.dtype, expected.device))
        if strides and expected.numel():
            long = [dim for dim, extent in enumerate(expected.shape) if extent > 1]
            self.assertEqual([actual.stride(dim) for dim in long], [expected.stride(dim) for dim in long])

    def assert_refused_like_torch(self, name, *args, **kwargs):
        self.assertFalse(self.compare_with_torch(name, *args, **kwargs), "torch takes this call")

    def assert_like_torch(self, name, *args, **kwargs):
        self.assertTrue(self.compare_with_torch(name, *args, **kwargs), "torch refuses this call")

    def compare_with_torch(self, name, *args, **kwargs):
        """The same exception type, or the same shapes, dtypes, strides and values. Returns whether it is valid."""
        reference = OPS[name].reference
        try:
            expected = reference(*args, **kwargs)
        except TORCH_ERRORS as error:
            self.assertFalse(self.device == "cpu" and "not implemented for" in str(error), "the CPU has no reference")
            with self.assertRaises(type(error)) as caught:
                getattr(torch_native, name)(*args, **kwargs)
            self.assertNotIsInstance(caught.exception, torch_native.StrictError)
            return False
        actual = getattr(torch_native, name)(*args, **kwargs)
        self.assertIs(type(actual), type(expected))
        pairs = [(actual, expected)] if isinstance(expected, torch.Tensor) else zip(actual, expected, strict=True)
        for ours, theirs in pairs:
            self.assert_same_kind(ours, theirs)
            if name in COPIES:
                self.assert_same_bits(ours, theirs)
            elif name in ROUNDED and (ours.is_floating_point() or ours.is_complex()):
                count = max(1, args[0].numel() // max(1, theirs.numel()))
                epsilon, inner = torch.finfo(theirs.dtype).eps, min(torch.finfo(theirs.dtype).eps, 2**-23)
                tolerance = 2 * epsilon + 200 * inner
                spread = count**0.5 if name.endswith("sum") else count**-0.5
                torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance * spread, equal_nan=True)
            else:
                torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
        return True


@needs_gpu
class GpuTest(OpTest):
    device = "cuda"


def _add_twin(case, suffix, **attributes):
    twin = type(case.__name__ + suffix, (case,), {"__module__": case.__module__, **attributes})
    setattr(sys.modules[case.__module__], twin.__name__, twin)
    return twin


def also_on_gpu(case):
    needs_gpu(_add_twin(case, "OnGpu", device="cuda"))
    return case


def also_as_if_large(case):
    """Adds twins in which small tensors get the plans of large ones."""
    also_on_gpu(_add_twin(case, "AsIfLarge", as_if_large=True))
    return case
