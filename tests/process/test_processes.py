"""The package in unusual processes: with subinterpreters, before a fork, in a green context, and without PTX."""

import tempfile
import unittest

import torch

from tests.support import HAS_GPU, needs_gpu, run_python

START = f"""
import torch, torch_native
device = {"cuda" if HAS_GPU else "cpu"!r}
def softmax_is_right(length):
    x = torch.randn(8, length, device=device)
    torch.testing.assert_close(torch_native.softmax(x, 1), x.softmax(1))
"""


def run_strictly(script, **environment):
    return run_python("-c", START + script, TORCH_NATIVE_STRICT="1", **environment)


class AnyMachine(unittest.TestCase):
    def test_after_a_subinterpreter(self):
        script = """
import importlib, sys
interpreters = importlib.import_module("_interpreters" if sys.version_info >= (3, 13) else "_xxsubinterpreters")
interpreters.destroy(interpreters.create())
with torch_native.interpret(), torch_native.enabled():
    x = torch.ones(4, 8, device=device)
    for _ in range(2):
        assert x.sum().item() == torch_native.sum(x).item() == 32
print(torch_native.report().served["sum"])
"""
        self.assertEqual(run_strictly(script).stdout, "2\n")

    def test_a_star_import_hides_nothing_of_pythons(self):
        exec(
            "import math\nfrom torch_native import *\nassert math.pi > max(1, min(2, sum([3]))) and all([any([1])])", {}
        )

    def test_setting_up_does_not_ask_the_driver_for_devices(self):
        script = """
import os
import torch._dynamo
torch.cuda._is_compiled = torch.cuda._device_count_nvml = lambda: True
torch._C._cuda_getDeviceCount = os.abort
with torch_native.interpret():
    torch_native.enable()
assert torch_native.fuse_model(torch.nn.RMSNorm(8)).modules
print(os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK"))
"""
        self.assertEqual(run_strictly(script).stdout, "None\n")


@needs_gpu
class OnDevice(unittest.TestCase):
    def test_a_forked_child_starts_cuda(self):
        script = """
import os
torch_native.enable()
model = torch.nn.RMSNorm(8)
assert torch_native.fuse_model(model).modules
if not os.fork():
    print(model.cuda()(torch.ones(2, 8, device="cuda")).sum().round().item(), flush=True)
    os._exit(0)
os.wait()
"""
        done = run_strictly(script)
        self.assertEqual(done.stdout, "16.0\n", done.stderr)

    def test_without_the_drivers_ptx_compiler(self):
        with tempfile.TemporaryDirectory() as empty:
            script = "softmax_is_right(152064); print(torch_native.caps().max_cluster)"
            done = run_strictly(script, CUDA_DISABLE_PTX_JIT="1", CUDA_CACHE_PATH=empty)
        self.assertGreaterEqual(int(done.stdout), 8)

    @unittest.skipUnless(hasattr(torch.cuda, "GreenContext"), "torch has no green contexts")
    def test_a_row_has_the_same_bits_in_green_contexts(self):
        script = """
x = torch.randn(8, 152064, device="cuda")
def work():
    with torch_native.enabled():
        return torch_native.softmax(x, 1), x.softmax(1), x.sum(1)
expected = work()
torch.cuda.synchronize()
contexts = [torch.cuda.GreenContext.create(num_sms=count, device_id=0) for count in (8, 64)]
for context in contexts:
    context.set_context()
    torch.testing.assert_close(work(), expected, rtol=0, atol=0)
    print(torch_native.caps().max_cluster)
    context.pop_context()
    with torch.cuda.stream(context.Stream()):
        torch.testing.assert_close(work(), expected, rtol=0, atol=0)
"""
        self.assertLessEqual(int(run_strictly(script).stdout.split()[0]), 8)
