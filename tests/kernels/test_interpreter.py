"""The interpreter on real kernels, and against the GPU."""

import random
import re
import struct
import unittest

import torch

import torch_native
from tests.support import DTYPES, FLOATS, GpuTest, bits, meta
from torch_native import KernelFault, interpreter
from torch_native.runtime import kernel_cache


class Mutations(unittest.TestCase):
    """Removing a safeguard from the real kernel's PTX must not go unnoticed."""

    def run_with(self, pattern, replacement):
        x = torch.randint(1, 9, (2, 8191)).bfloat16()
        (launch,) = torch_native.explain("sum", meta(2, 8191), 1, dtype=torch.float32).plan.launches
        ptx, changes = re.subn(pattern, replacement, kernel_cache.artifact(launch.config, "sm_90a").ptx)
        self.assertGreater(changes, 0)
        out = torch.empty(2)
        parameter = struct.pack("2Q", x.data_ptr(), out.data_ptr()) + launch.parameter[16:]
        grid = interpreter.Grid(launch.grid, launch.block, launch.cluster, launch.shared_bytes)
        interpreter.run(interpreter.parse(ptx), "mutant", grid, parameter, interpreter.GlobalMemory.of([x], [out], []))
        return torch.equal(out, x.float().sum(1))

    def test_unchanged(self):
        self.assertTrue(self.run_with("ret;", "ret;"))

    def test_without_the_barrier(self):
        self.assertRaisesRegex(KernelFault, "no barrier", self.run_with, r"bar.sync 0;", "")

    def test_without_the_tail_mask(self):
        self.assertFalse(self.run_with(r"vote.sync.all.pred\s+(%p\d+).*;", r"mov.pred \1, 1;"))

    def test_without_the_shuffle(self):
        self.assertFalse(self.run_with(r"shfl.sync.bfly.b32\s+(%r\d+).*;", r"mov.b32 \1, 0;"))


class AgainstTheGpu(GpuTest):
    def test_random_problems_have_the_same_bits(self):
        generator = random.Random(0)
        for number in range(220):
            name = generator.choice(["sum"] * 4 + ["mean", "var_mean", "vector_norm", "argmax", "aminmax", "cat"])
            dtype = generator.choice(DTYPES if name in ("sum", "cat") and number % 2 else FLOATS[:3])
            size, share = 2 ** generator.uniform(3, 19), generator.random()
            shape, offset = (round(size**share) + 1, round(size ** (1 - share)) + 1), generator.choice([0, 1])
            dim = generator.choice([0, 1] if name == "cat" else [0, 1, None])
            storage = self.random(shape[0] * shape[1] + offset, dtype=dtype)
            if dtype in FLOATS[:3] and number % 10 == 0:
                storage[-1], storage[0] = float("nan"), float("inf")
            results = []
            for x in (storage[offset:].view(shape), storage.cpu()[offset:].view(shape)):
                with torch_native.interpret():
                    result = getattr(torch_native, name)([x, x] if name == "cat" else x, dim=dim)
                results.append([bits(each) for each in ([result] if torch.is_tensor(result) else result)])
            with self.subTest(name, dtype=dtype, shape=shape, dim=dim):
                torch.testing.assert_close(*results, rtol=0, atol=0)
