"""An index out of range stops the program, as in torch. On a GPU that ends the process, so each case has its own."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch.nn import functional

import torch_native
from tests.support import GpuTest, OpTest, also_on_gpu, run_python

CALLS = {
    "loss": lambda x, index: torch_native.cross_entropy(x, index),
    "enabled": lambda x, index: torch_native.enabled()(functional.cross_entropy)(x, index, reduction="none"),
    "gather": torch_native.fuse(lambda x, index: x.gather(-1, index.unsqueeze(-1))),
    "scatter": torch_native.fuse(lambda x, index: x.scatter(-1, index.unsqueeze(-1), 1.0)),
}
ON_DEVICE = """
import sys, torch
from tests.kernels.test_indices import CALLS
call, in_graph = CALLS[sys.argv[1]], sys.argv[2] == "True"
x, index = torch.randn(3, 5, device="cuda"), torch.tensor([0, 4, 1], device="cuda")
call(x, index)
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    call(x, index)
graph.replay()
torch.cuda.synchronize()
print("in range")
index[1] = 5
graph.replay() if in_graph else call(x, index)
torch.cuda.synchronize()
"""


class OutOfRange(OpTest):
    def test_the_kernel_stops_and_leaves_its_inputs(self):
        for shape in ((3, 5), (3, 5000)):
            x = self.random(*shape)
            before = x.clone()
            for name, call in CALLS.items():
                for wrong in (shape[1], -1, 2**32):
                    with self.subTest(name), self.assertRaisesRegex(RuntimeError, "assert triggered: .* out of range"):
                        call(x, self.tensor([0, wrong, 1]))
            self.assert_same_bits(x, before)

    def test_a_target_among_extra_dims(self):
        target = torch.zeros(2, 70, dtype=torch.int64)
        target[1, 69] = 5
        self.assertRaisesRegex(RuntimeError, "out of range", torch_native.cross_entropy, self.random(2, 5, 70), target)


@also_on_gpu
class InRange(OpTest):
    def test_threads_beyond_the_last_row_check_nothing(self):
        def last_positive(x):
            return x.gather(-1, (x > 0).sum(-1, keepdim=True) - 1)

        x = self.random(3, 5).abs()
        self.assert_same_bits(torch_native.fuse(last_positive)(x), last_positive(x))


class OutOfRangeOnDevice(GpuTest):
    def test_the_process_gets_torchs_error_also_from_a_graph(self):
        cases = [*((name, True) for name in CALLS), ("enabled", False)]
        with ThreadPoolExecutor() as pool:
            for done in pool.map(lambda case: run_python("-c", ON_DEVICE, *case, check=False), cases):
                self.assertIn("in range", done.stdout, done.stderr)
                self.assertIn("device-side assert triggered", done.stderr)
                self.assertIn("is out of range", done.stdout + done.stderr)
