"""The disk cache, imports, commands, and calls that go to torch."""

import os
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

import torch_native
from tests.support import HAS_GPU, OpTest, also_on_gpu, meta, run_python
from tests.test_planning import configs, random_matrices
from torch_native.commands.precompile import configs_for
from torch_native.hw_caps import H100
from torch_native.runtime import library, store

SUM = """
import torch, torch_native
with torch_native.interpret():
    assert torch_native.sum(torch.ones(3, 64, device="{device}"), 1).tolist() == [64] * 3
print(torch_native.runtime.library.compiled_count)
"""


class DiskCache(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.enterContext(mock.patch.dict(os.environ, TORCH_NATIVE_CACHE_DIR=str(self.folder)))
        (self.config,) = configs("sum", meta(3, 64), 1)
        self.path = store.entry_path(self.config, "sm_90a")

    def compiles(self):
        before = library.compiled_count
        self.assertIn(".entry", library.artifact(self.config, "sm_90a").ptx)
        return library.compiled_count - before

    def test_a_damaged_entry_is_compiled_again(self):
        self.assertEqual([self.compiles(), self.compiles()], [1, 0])
        whole = self.path.read_bytes()
        for damaged in (b"", whole[: len(whole) // 2], whole[:500] + bytes(8) + whole[508:]):
            self.path.write_bytes(damaged)
            self.assertEqual([self.compiles(), self.compiles()], [1, 0])

    def test_a_writer_that_is_killed_leaves_no_entry(self):
        script = "import os, zipfile; zipfile.ZipFile.writestr = lambda *_: os.kill(os.getpid(), 9)\n" + SUM.format(
            device="cpu"
        )
        self.assertEqual(run_python("-c", script, check=False).returncode, -9)
        self.assertEqual([path.suffix for path in self.folder.iterdir()], [".draft"])
        self.assertEqual([self.compiles(), self.compiles()], [1, 0])

    def test_a_folder_that_cannot_be_written(self):
        self.compiles()
        with mock.patch("zipfile.ZipFile.writestr", side_effect=PermissionError):
            self.assertEqual(self.compiles(), 0)
            self.path.unlink()
            self.assertEqual([self.compiles(), self.compiles()], [1, 1])
        with mock.patch.dict(os.environ, TORCH_NATIVE_CACHE_DIR=os.path.join(os.devnull, "cache")):
            self.assertEqual(self.compiles(), 1)

    def test_the_key_covers_configuration_architecture_source_and_versions(self):
        paths = {
            self.path,
            store.entry_path(self.config, "sm_100a"),
            store.entry_path(self.config._replace(wide=True), "sm_90a"),
        }
        self.addCleanup(store._build_identity.cache_clear)
        for patch in (
            mock.patch.object(Path, "read_bytes", return_value=b"edited"),
            mock.patch("importlib.metadata.distributions", return_value=[mock.Mock(version="9")]),
        ):
            store._build_identity.cache_clear()
            with patch:
                paths.add(store.entry_path(self.config, "sm_90a"))
        self.assertEqual(len(paths), 5)

    def test_eight_processes_on_a_cold_cache_and_then_none_compiles(self):
        script = SUM.format(device="cuda" if HAS_GPU else "cpu")
        with ThreadPoolExecutor(8) as pool:
            self.assertIn("1\n", [done.stdout for done in pool.map(lambda _: run_python("-c", script), range(8))])
        self.assertEqual(len(list(self.folder.iterdir())), 1)
        self.assertEqual(run_python("-c", script).stdout, "0\n")

    def test_precompile_command(self):
        arguments = ("-m", "torch_native", "precompile", "--ops", "zero_", "--dtypes", "complex128", "--jobs", "2")
        run_python(*arguments)
        for config in configs("zero_", meta(77, 5, dtype=torch.complex128)):
            self.assertIsNotNone(store.read(store.entry_path(config, "sm_90a")))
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
assert not {{"cutlass", "tvm_ffi", "torch._dynamo"}} & set(sys.modules) and not torch.cuda.is_initialized()
if os.fork() == 0:
    exec({SUM.format(device="cuda" if HAS_GPU else "cpu")!r})
else:
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
        self.assertRegex(run_python("-c", script).stdout, r"^\d\n$")

    def test_demo(self):
        output = run_python("-m", "torch_native").stdout
        self.assertEqual(output.count("matches torch"), 5)
        self.assertEqual(("GB/s" in output, "interpreted" in output), (HAS_GPU, not HAS_GPU))

    def test_cpu_tensors_go_to_torch_outside_the_interpreter(self):
        x = torch.ones(3)
        with torch_native.interpret():
            torch_native.sum(x)
        with mock.patch.dict(os.environ, TORCH_NATIVE_STRICT="1"):
            self.assertRaisesRegex(torch_native.StrictError, "cpu", torch_native.sum, x)
            self.assertRaises(IndexError, torch_native.sum, x, 1)
        with mock.patch.dict(os.environ, TORCH_NATIVE_STRICT="0"):
            self.assertEqual(torch_native.sum(x).item(), 3)


@also_on_gpu
class Routing(OpTest):
    def test_what_the_kernels_do_not_serve_gets_torchs_result(self):
        class Subclass(torch.Tensor):
            pass

        x = self.random(3, 4)
        for tensor in (
            x.as_subclass(Subclass),
            x.to_sparse(),
            torch._efficientzerotensor(3, device=self.device),
            x.to("meta"),
        ):
            self.assertRaises(torch_native.StrictError, torch_native.sum, tensor)
            with mock.patch.dict(os.environ, TORCH_NATIVE_STRICT=""):
                torch.testing.assert_close(torch_native.sum(tensor), torch.sum(tensor))

    def test_an_older_gpu_goes_to_torch(self):
        with mock.patch("torch_native.ops.tensors.caps_of", return_value=replace(H100, cc=(8, 0))):
            self.assertIn("SM90", torch_native.explain("sum", self.random(11, 13, 17)).reason)

    def test_64_bit_kernels(self):
        """Small tensors reach them here, so that they are tested without gigabytes."""
        self.addCleanup(torch_native.drivers.cache.forget_plans)
        torch_native.drivers.cache.forget_plans()
        x = self.random(9, 301, 21)
        with (
            mock.patch("torch_native.drivers.reduce.NARROW_LIMIT", 0),
            mock.patch("torch_native.drivers.copy.NARROW_LIMIT", 0),
        ):
            self.assertTrue(configs("sum", x, 1)[0].wide)
            for dim in (1, 2, (0, 2), None):
                self.assert_like_torch("sum", x, dim)
            self.assert_like_torch("argmax", x.mT)
            for tensors, dim in (([x, x[:, 1:]], 1), ([x, x], 2), ([x.mT], 0)):
                self.assert_like_torch("cat", tensors, dim)
            self.assert_like_torch("fill", x, 2)
