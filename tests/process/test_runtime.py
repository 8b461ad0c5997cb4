"""The disk cache, imports and commands."""

import os
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

import torch_native
from tests.support import HAS_GPU, NO_COMPILER, configs, meta, random_matrices, run_python
from torch_native.commands.precompile import caps_for, configs_for
from torch_native.hw_caps import H100
from torch_native.runtime import disk_cache, kernel_cache

SUM = """
import torch, torch_native
with torch_native.interpret():
    assert torch_native.sum(torch.ones(3, 64, device="{device}"), 1).tolist() == [64] * 3
print(torch_native.runtime.kernel_cache.compiled_count)
"""


class DiskCache(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.enterContext(mock.patch.dict(os.environ, TORCH_NATIVE_CACHE_DIR=str(self.folder), **NO_COMPILER))
        (self.config,) = configs("sum", meta(3, 64), 1)
        self.path = kernel_cache.entry_path(self.config, "sm_90a")

    def compiles(self):
        before = kernel_cache.compiled_count
        self.assertIn(".entry", kernel_cache.artifact(self.config, "sm_90a").ptx)
        return kernel_cache.compiled_count - before

    def test_a_damaged_entry_is_compiled_again(self):
        self.assertEqual([self.compiles(), self.compiles()], [1, 0])
        whole = self.path.read_bytes()
        for damaged in (b"", whole[: len(whole) // 2], whole[:500] + bytes(8) + whole[508:]):
            self.path.write_bytes(damaged)
            self.assertEqual([self.compiles(), self.compiles()], [1, 0])

    def test_a_writer_that_is_killed_leaves_no_entry(self):
        script = f"""
import os, pathlib, zipfile
from torch_native.runtime import entries
zipfile.ZipFile.writestr = lambda *_: os.kill(os.getpid(), 9)
with entries.building(path := pathlib.Path({str(self.path)!r}), 0):
    entries.write(path, cubin=b"")
"""
        self.assertEqual(run_python("-c", script, check=False).returncode, -9)
        self.assertEqual({path.suffix for path in self.folder.glob("sm_*")}, {".draft", ".lock"})
        self.assertEqual([self.compiles(), self.compiles()], [1, 0])

    def test_a_folder_that_cannot_be_written(self):
        with mock.patch.dict(os.environ, TORCH_NATIVE_CACHE_DIR=os.path.join(os.devnull, "cache")):
            self.assertEqual([self.compiles(), self.compiles()], [1, 1])
        self.compiles()
        with mock.patch("os.utime", side_effect=PermissionError):
            self.assertEqual(self.compiles(), 0)

    def test_the_folder_does_not_follow_the_hub(self):
        self.enterContext(mock.patch.dict(os.environ, TORCH_NATIVE_CACHE_DIR="", TORCH_HOME=str(self.folder)))
        self.enterContext(mock.patch("torch.hub._hub_dir", "."))
        self.assertEqual(disk_cache.directory(), self.folder / "torch_native")

    def test_precompile_plans_for_the_card_that_is_present(self):
        card = replace(H100, name="a card with no preset", cc=(12, 0), sm_count=24)
        with mock.patch("torch_native.commands.precompile.present_caps", return_value=card):
            self.assertEqual([caps_for(name) for name in ("sm_120a", "sm_90a")], [card, H100])
            self.assertEqual(caps_for("sm_121a").max_cluster, 8)

    def test_eight_processes_on_a_cold_cache_and_then_none_compiles(self):
        script = SUM.format(device="cuda" if HAS_GPU else "cpu")
        with ThreadPoolExecutor(8) as pool:
            self.assertIn("1\n", [done.stdout for done in pool.map(lambda _: run_python("-c", script), range(8))])
        self.assertEqual(len(list(self.folder.glob("sm_*"))), 1)
        self.assertEqual(run_python("-c", script).stdout, "0\n")

    def test_precompile_command(self):
        arguments = ("-m", "torch_native", "precompile", "--ops", "zero_", "--dtypes", "complex128", "--jobs", "2")
        run_python(*arguments)
        for config in configs("zero_", meta(77, 5, dtype=torch.complex128)):
            self.assertTrue(kernel_cache.is_compiled(config, "sm_90a"))
        self.assertIn("sm_90a", run_python(*arguments, "--arch", "sm_80", check=False).stderr)

    def test_precompile_finds_the_kernels_of_shapes_that_it_has_not_seen(self):
        found = set(configs_for(["sum"], ["bfloat16"], "sm_90a"))
        needed = {
            config
            for x in random_matrices(1000, torch.bfloat16, 1)
            for dim in (0, 1, None)
            for config in configs("sum", x, dim)
        }
        self.assertEqual(needed - found, set())


class Process(unittest.TestCase):
    def test_importing_and_planning_need_neither_the_dsl_nor_cuda_and_a_fork_can_use_both(self):
        script = f"""
import os, sys, torch, torch_native
from hw_caps import caps
from examples.logsumexp import LogSumExp
torch_native.explain("reduce", torch.empty(9, device="meta"), LogSumExp())
assert not {{"cutlass", "sympy", "torch._dynamo"}} & set(sys.modules) and not torch.cuda.is_initialized()
if os.fork() == 0:
    exec({SUM.format(device="cuda" if HAS_GPU else "cpu")!r})
else:
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
        self.assertRegex(run_python("-c", script).stdout, r"^\d\n$")

    def test_demo(self):
        output = run_python("-m", "torch_native").stdout
        self.assertEqual(output.count("matches torch"), 2)
        self.assertRegex(output, "served in one step: .*batch_norm_backward")
        self.assertEqual(("ms stock" in output, "interpreted" in output), (HAS_GPU, not HAS_GPU))

    def test_cpu_tensors_go_to_torch_outside_the_interpreter(self):
        x = torch.ones(3)
        with torch_native.interpret():
            torch_native.sum(x)
        with mock.patch.dict(os.environ, TORCH_NATIVE_STRICT="1"):
            self.assertRaisesRegex(torch_native.StrictError, "cpu", torch_native.sum, x)
            self.assertRaises(IndexError, torch_native.sum, x, 1)
        with mock.patch.dict(os.environ, TORCH_NATIVE_STRICT="0"):
            self.assertEqual(torch_native.sum(x).item(), 3)
