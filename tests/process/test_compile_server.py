"""The helper that compiles: what it does on idle cores, and what happens when it or its disk fails."""

import os
import tempfile
import unittest
from pathlib import Path
from unittest import mock

from tests.support import HAS_GPU, run_python
from torch_native.dispatch import native
from torch_native.runtime import compile_client, entries, extension

START = f"""
import hashlib, os, signal, sys, time, psutil, torch, torch_native
from torch_native.runtime import compile_client, kernel_cache
(block := torch_native.interpret()).__enter__()
torch.manual_seed(0)

def random(*shape):
    return torch.randn(shape).to({"cuda" if HAS_GPU else "cpu"!r})

def until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)

def is_compiled(*call):
    return all(kernel_cache.is_compiled(each.config, "sm_90a") for each in torch_native.explain(*call).plan.launches)

def helpers():
    found = psutil.process_iter(["cmdline", "environ"])
    return [
        each for each in found if "torch_native.runtime.compile_server" in (each.info["cmdline"] or ())
        and (each.info["environ"] or {{}}).get("TORCH_NATIVE_CACHE_DIR") == os.environ["TORCH_NATIVE_CACHE_DIR"]
    ]

def sum_is_right(length=64):
    x = random(4, length)
    torch.testing.assert_close(torch_native.sum(x, 1), x.sum(1), rtol=1e-4, atol=1e-3)
"""


class CompileServer(unittest.TestCase):
    def setUp(self):
        """The cache starts with no kernel."""
        built = extension.path_for(native.SOURCE)
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        (self.folder / built.name).write_bytes(built.read_bytes())
        self.enterContext(mock.patch.dict(os.environ, TORCH_NATIVE_CACHE_DIR=str(self.folder), TMPDIR=str(self.folder)))

    def run_script(self, script, **environment):
        return run_python("-c", START + script, **environment).stdout

    def kernels(self):
        return [file for file in entries.stored(self.folder) if file.path.name.startswith("sm_")]

    def test_bits_are_the_same_on_an_empty_and_a_full_cache_which_needs_no_dsl(self):
        script = """
import random as sizes
sizes.seed(0)
digest = hashlib.sha256()
with torch_native.enabled():
    for _ in range(12):
        x = random(sizes.randint(2, 30), 8 * sizes.randint(33, 47)).requires_grad_()
        y = torch.cat([x, x.softmax(1)]).T.contiguous().mean(1)
        for each in (y, *torch.autograd.grad(y, x, y)):
            digest.update(each.detach().cpu().numpy().tobytes())
assert not {"cutlass", "tvm_ffi"} & set(sys.modules)
print(digest.hexdigest(), bool(helpers()))
"""
        empty = self.run_script(script, TORCH_NATIVE_IDLE_JOBS="1")
        self.run_script(script)  # which waits for the copies
        self.assertEqual(self.run_script(script), empty.replace("True", "False"))

    def test_idle_cores_compile_the_backward_pass_and_other_lengths(self):
        script = """
torch_native.enable()
x = random(4, 64).requires_grad_()
y = x.softmax(1)
until(lambda: is_compiled("_softmax_backward_data", x, x, 1, x.dtype) and is_compiled("softmax", random(4, 128), 1))
y.backward(y)
random(4, 128).softmax(1)
print(kernel_cache.compiled_count)
"""
        self.assertEqual(self.run_script(script, TORCH_NATIVE_IDLE_JOBS="2"), "1\n")

    def test_a_copy_runs_on_aten_until_its_kernel_is_there(self):
        script = """
x = random(4, 64)
def is_served():
    assert torch.equal(torch.cat([x, x])[4:], x)
    return torch_native.report(reset=True).served["cat"]
with torch_native.enabled("cat"):
    assert not is_served()
    until(is_served)
print(kernel_cache.compiled_count)
"""
        self.assertEqual(self.run_script(script, TORCH_NATIVE_IDLE_JOBS="1"), "0\n")
        impatient = "object.__setattr__(torch_native.planning.host_tuning.HOST, 'put_off_seconds', 0.5)\n"
        for file in self.kernels():
            file.path.unlink()
        never_stored = "kernel_cache.compile_client.compile_when_idle = lambda jobs: None\n"
        self.assertEqual(self.run_script(impatient + never_stored + script, TORCH_NATIVE_IDLE_JOBS="1"), "1\n")

    def test_it_ends_with_its_process(self):
        self.run_script("sum_is_right()", TORCH_NATIVE_IDLE_JOBS="2")
        self.run_script("until(lambda: not helpers())")
        self.assertEqual(list(self.folder.glob("tmp*")), [])

    def test_after_it_is_killed_between_compiles_and_during_one(self):
        script = """
def kill(*unused):
    for each in helpers():
        each.kill()
sum_is_right()
kill()
sum_is_right(4096)
torch_native.dispatch.replay.foretell = lambda *unused: (until(lambda: len(helpers()) > 1), kill())
x = random(4, 4099)
torch.testing.assert_close(torch_native.softmax(x, 1), x.softmax(1))
"""
        self.run_script(script)
        self.assertTrue(all(entries.read(file.path, "cubin") for file in self.kernels() if file.path.suffix == ".zip"))

    def test_on_a_full_disk(self):
        """Only the cache's files fail, with the error that a full disk gives."""
        (self.folder / "sitecustomize.py").write_text(
            "import errno, zipfile\n"
            "def full(*unused): raise OSError(errno.ENOSPC, 'No space left on device')\n"
            "zipfile.ZipFile.writestr = full\n"
        )
        search = os.pathsep.join([str(self.folder), os.environ.get("PYTHONPATH", "")])
        self.run_script("sum_is_right(); sum_is_right()", PYTHONPATH=search)
        self.assertEqual(self.kernels(), [])
        self.run_script("sum_is_right()")
        self.assertEqual(len(self.kernels()), 1)

    def test_a_package_that_changes_under_a_program_spoils_no_entry(self):
        script = "torch_native.runtime.keys._toolchain = lambda: 'older'\nsum_is_right()"
        self.assertIn("has changed on disk", run_python("-c", START + script, check=False).stderr)
        self.assertEqual(self.kernels(), [])

    def test_it_keeps_the_cache_within_its_limit(self):
        for number in range(30):
            (old := self.folder / f"sm_90a-{number:032x}.zip").write_bytes(bytes(100_000))
            os.utime(old, (number, number))
        self.run_script("sum_is_right()", TORCH_NATIVE_CACHE_MB="1")
        self.run_script("until(lambda: not helpers()); sum_is_right(); assert not kernel_cache.compiled_count")
        self.assertTrue(800_000 < sum(file.size for file in entries.stored(self.folder)) <= 1_000_000)
        self.assertTrue(old.exists())

    def test_workers_are_bounded_by_cores_and_memory(self):
        self.addCleanup(compile_client._usual_idle_workers.cache_clear)
        del os.environ["TORCH_NATIVE_IDLE_JOBS"]
        for cores, gibibytes, expected in ((16, 128, 15), (224, 2000, 16), (16, 4, 3), (1, 8, 0), (8, 0, 0)):
            compile_client._usual_idle_workers.cache_clear()
            memory = mock.patch("psutil.virtual_memory", return_value=mock.Mock(available=gibibytes << 30))
            with memory, mock.patch.object(compile_client, "cpu_count", return_value=cores):
                self.assertEqual(compile_client.idle_workers(), expected)

    def test_the_servers_of_a_host_share_their_idle_cores(self):
        script = """
from filelock import FileLock
x = random(4, 64)
with torch_native.enabled("cat"):
    with FileLock(f"{os.environ['TMPDIR']}/torch_native-{os.getuid()}-0.lock"):  # as another rank's worker would
        torch.cat([x, x])
        sum_is_right()
        sum_is_right(4096)
        assert not is_compiled("cat", [x, x]) and sum(each.nice() == 19 for each in helpers()) == 1
    until(lambda: is_compiled("cat", [x, x]))
"""
        self.run_script(script, TORCH_NATIVE_IDLE_JOBS="1")
