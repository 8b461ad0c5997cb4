"""PyTorch's own reference and error inputs. With -s, each test prints how many of them ran on our kernels."""

import random
import warnings
from collections import Counter
from contextlib import nullcontext
from unittest import mock

import torch

import torch_native
from tests.row_support import ROW_OPS, with_gradients
from tests.support import OpTest, also_on_gpu, deterministic
from torch_native.dispatch.declaration import OPS

CHANNEL_NORMS = ("group_norm", "batch_norm")
OPINFO_NAMES = {"vector_norm": "linalg.vector_norm", "foreach_norm": "_foreach_norm", "fill_": "fill"}
WINDOWS = (*(name for name in OPS if "pool" in name), "interpolate")
INDEXED = tuple(name for name in OPS if name.startswith(("index_", "scatter_")))
OPINFO_NAMES |= {
    name: f"nn.functional.{name}"
    for name in ("layer_norm", "rms_norm", "cross_entropy", "pad", *CHANNEL_NORMS, *WINDOWS)
}
OPINFO_NAMES |= {"segment_reduce": "_segment_reduce"} | {name: name.removesuffix("_") for name in INDEXED}
MOST_SAMPLES = {"cpu": 150, "cuda": 10**6}  # of a pool, which has thousands

COPIES = ("clone", "contiguous", "to", "pad")


def batch_norm_outcome(function, sample):
    """With the running statistics that it leaves."""
    running = [each if each is None else each.clone() for each in sample.args[:2]]

    def call(x, *affine):
        return function(x, *running, *affine, **sample.kwargs)

    return with_gradients(call, (sample.input, *sample.args[2:]), {}), running


def outcome(function, sample):
    x = (
        sample.input.clone()
        if isinstance(sample.input, torch.Tensor) and function.__name__.endswith("_")
        else sample.input
    )
    try:
        if function.__name__ == "batch_norm":
            return batch_norm_outcome(function, sample)
        if function.__name__ in (*ROW_OPS, "group_norm", *WINDOWS):
            return with_gradients(function, (x, *sample.args), sample.kwargs)
        return function(x, *sample.args, **sample.kwargs)
    except Exception as error:
        return type(error)


@also_on_gpu
class OpInfo(OpTest):
    def assert_meant_for_torch(self, name, route, sample, result):
        reason = torch_native.explain(name, sample.input, *sample.args, **sample.kwargs).reason
        if reason:
            self.assertRegex(reason, "probabilities|nothing to|two tensors|between devices|not cover|nearest|scale")
            return
        if name.startswith("adaptive"):  # torch takes the mean of a whole plane, and that is another op
            self.assertEqual((route, result[0].size(-1)), ("enabled", 1), sample)
            return
        self.assertEqual((route, name in COPIES), ("enabled", True), sample)
        if name == "pad":  # `enable()` takes over only the constant one
            self.assertIn(sample.kwargs.get("mode") or sample.args[1], ("reflect", "replicate", "circular"))
        elif result.numel():  # it is one memcpy
            self.assert_same_kind(result, sample.input)

    def check(self, name):
        with mock.patch("torch.backends.disable_global_flags"):  # importing this would freeze them for all tests
            from torch.testing._internal.common_methods_invocations import foreach_reduce_op_db, op_db

        samples = []
        for info in (*op_db, *foreach_reduce_op_db):
            if info.name == OPINFO_NAMES.get(name, name):
                for sample in info.reference_inputs(self.device, torch.float32):
                    if isinstance(sample.input, torch.Tensor):  # one of logsumexp's is always on the CPU
                        sample.input = sample.input.to(self.device)
                    samples.append(sample)
                samples += (
                    [error.sample_input for error in info.error_inputs(self.device)] if info.error_inputs_func else []
                )
        self.assertTrue(samples)
        if name in WINDOWS:
            samples = random.Random(0).sample(samples, min(len(samples), MOST_SAMPLES[self.device]))
        for sample in samples:
            sample.kwargs.pop("disable_fastpath", None)  # which is for torch's own test of lists

        runs = self.watch_runs()
        self.enterContext(warnings.catch_warnings(action="ignore"))
        reference, counts = OPS[name].reference, Counter()
        expected = [outcome(reference, sample) for sample in samples]
        if name in INDEXED:  # of which `enable()` otherwise takes only large calls
            self.enterContext(deterministic())
        for route, function, context in (
            ("direct", getattr(torch_native, name), nullcontext()),
            ("enabled", reference, torch_native.enabled(name)),
        ):
            results = []
            with context:
                for sample in samples:
                    self.forget_runs(runs)
                    results.append((outcome(function, sample), runs.called))
            for sample, wanted, (actual, ran) in zip(samples, expected, results, strict=True):
                counts[route, "errors" if isinstance(wanted, type) else "on our kernels" if ran else "on torch's"] += 1
                if isinstance(wanted, type):
                    self.assertIs(actual, wanted, sample)
                    continue
                torch.testing.assert_close(
                    actual, wanted, equal_nan=True, rtol=1e-4, atol=1e-4, msg=lambda text, s=sample: f"{text}\n{s}"
                )
                if name in (*COPIES, "roll", "flip"):
                    self.assert_same_bits(actual, wanted)
                    self.assert_same_kind(actual, wanted, strides=self.device == "cuda" or name not in ("pad", "roll"))
                if not ran:
                    self.assert_meant_for_torch(name, route, sample, wanted)
        print("OpInfo", name, dict(counts))


for _name in sorted(OPS.keys() - {"copy_", "embedding_dense_backward"}):  # which have no samples of their own
    setattr(OpInfo, f"test_{_name}", lambda self, name=_name: self.check(name))
