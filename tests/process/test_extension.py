"""Building the C++ extension, and doing without it."""

import os
import shutil
import signal
import tempfile
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from tests.support import HAS_GPU, NO_COMPILER, run_python
from torch_native.dispatch import native
from torch_native.runtime import entries, extension

CALLS = f"""
import hashlib, os, pathlib, threading, torch, torch_native
from torch_native.dispatch import native
torch.manual_seed(0)
x = torch.randn(4, 1 << 16).to({"cuda" if HAS_GPU else "cpu"!r})
weight = x[0, :64].clone().requires_grad_()
(block := torch_native.interpret()).__enter__()

def calls():
    torch_native.report(reset=True)
    results = [torch_native.sum(x), torch_native.cat([x[0, :99], x[1, :9].half()], out=x.new_empty(0))]
    with torch_native.enabled():
        results += [x[:, :999].var(1), *x[:, :999].aminmax(dim=1), x[0, :9].norm(3)]
        loss = torch.nn.functional.cross_entropy(x[:, :64] * weight, x[:, 0].gt(0).long())
        results += torch.autograd.grad(loss, weight)
    served = {{op: count for op, count in torch_native.report().served.items() if op != "copy_"}}
    print(hashlib.sha256(torch.hstack(results).cpu().numpy()).hexdigest(), served)
"""
WAIT = "from torch_native.dispatch import native; print(bool(native.wait()))"
HELD = 'echo $$ >>"$0.log"; while [ ! -e "$0.go" ]; do sleep 0.05; done'


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class Extension(unittest.TestCase):
    def setUp(self):
        self.built = self.enterContext(tempfile.NamedTemporaryFile())
        Path(self.built.name).write_bytes(extension.cached(native.SOURCE))
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.log = self.folder / "c++.log"
        self.go = self.folder / "c++.go"
        self.addCleanup(self.go.touch)
        self.enterContext(mock.patch.dict(os.environ, TORCH_NATIVE_CACHE_DIR=str(self.folder / "cache")))

    def use_compiler(self, script):
        """After the script it pretends to compile."""
        compiler = self.folder / "c++"
        compiler.write_text(f'#!/bin/sh\n{script}\nfor last; do :; done; cp {self.built.name} "$last"\n')
        compiler.chmod(0o755)
        os.environ["CXX"] = str(compiler)

    def builds(self):
        return [int(line) for line in self.log.read_text().split()] if self.log.exists() else []

    def test_without_a_compiler_one_warning_says_so_and_the_bits_are_the_same(self):
        plain = run_python("-W", "always", "-c", CALLS + "print(native.wait()); calls(); calls()", **NO_COMPILER)
        self.assertEqual(plain.stderr.count("no C++ compiler (no-such-compiler was not found)"), 1)
        self.use_compiler("")
        usual = run_python("-c", CALLS + "assert native.wait(); calls(); calls()")
        self.assertEqual(plain.stdout, "None\n" + usual.stdout)

    def test_calls_go_on_during_the_build_and_then_move_to_cpp(self):
        self.use_compiler(HELD)
        script = f"""
torch_native.enable()
calls()
kernel = lambda: repr(torch.library.get_kernel("aten::sum.dim_IntList", x.device.type.upper()))
assert not native.is_loaded() and "override.h" not in kernel()
served = []
def work():
    while not native.is_loaded():
        served.append(x[:, :64].amax(1))
torch_native.report(reset=True)
threads = [threading.Thread(target=work) for _ in range(3)]
[thread.start() for thread in threads]
pathlib.Path({str(self.go)!r}).touch()
[thread.join() for thread in threads]
assert torch_native.report().served["amax"] == len(served) and "override.h" in kernel()
calls()
torch_native.dispatch.replay.Entry._in_python = None
x.sum(1), torch.ones(3, device="meta").sum(0), x[:2, :9].to_sparse().sum()
assert x[:, :3].to(torch.complex64).logsumexp(1).shape == (4,)  # which is declined
torch_native.disable()
assert "override.h" not in kernel() and "torch_native" not in kernel()
"""
        before, after = run_python("-c", CALLS + script).stdout.splitlines()
        self.assertEqual(before, after)

    def test_a_short_script_exits_and_its_build_goes_on(self):
        self.use_compiler(HELD)
        script = "import os, torch_native\nwith torch_native.interpret(): torch_native.enable()\nos.wait()"
        self.assertIn("ChildProcessError", run_python("-c", script, check=False).stderr)
        until(self.builds)
        self.assertIsNone(extension.cached(native.SOURCE))
        self.go.touch()
        until(lambda: extension.cached(native.SOURCE))
        self.assertEqual((run_python("-c", WAIT).stdout, len(self.builds())), ("True\n", 1))

    def test_eight_processes_share_a_build_and_another_follows_one_that_is_killed(self):
        self.use_compiler(HELD)
        with ThreadPoolExecutor(8) as pool:
            outputs = pool.map(lambda _: run_python("-c", WAIT).stdout, range(8))
            until(self.builds)
            os.killpg(os.getpgid(self.builds()[0]), signal.SIGKILL)
            until(lambda: len(self.builds()) == 2)
            self.go.touch()
            self.assertEqual(list(outputs), ["True\n"] * 8)
        self.assertEqual(len(self.builds()), 2)
        self.assertEqual([file.path.suffix for file in entries.stored(self.folder / "cache")], [".zip"])

    def test_a_build_that_is_always_killed_is_given_up(self):
        self.use_compiler('echo $$ >>"$0.log"; kill -9 $$')
        done = run_python("-c", WAIT)
        self.assertEqual((done.stdout, len(self.builds())), ("False\n", 3))
        self.assertIn("killed 3 times", done.stderr)

    def test_a_forked_child_gets_it_too(self):
        self.use_compiler(HELD)
        script = "import os\nfrom torch_native.dispatch import native\nnative.module()\nchild = os.fork()\n"
        script += f"open({str(self.go)!r}, 'w').close()\n{WAIT}\nchild and os.wait()"
        self.assertEqual(run_python("-c", script).stdout.replace("\n", ""), "TrueTrue")

    def test_with_a_cache_that_cannot_be_written(self):
        self.use_compiler("")
        self.assertEqual(run_python("-c", WAIT, TORCH_NATIVE_CACHE_DIR=f"{os.devnull}/cache").stdout, "True\n")

    def test_a_compilers_error_is_passed_on_and_leaves_no_entry(self):
        self.use_compiler("echo 'fatal error: No space left on device' >&2; exit 1")
        self.assertIn("No space left on device", run_python("-c", WAIT).stderr)
        self.assertEqual(entries.stored(self.folder / "cache"), [])

    def test_the_key_covers_torch_and_the_source(self):
        paths = {extension.path_for(native.SOURCE)}
        for patch in (mock.patch("torch.__version__", "9"), mock.patch.object(Path, "read_bytes", return_value=b"")):
            with patch:
                paths.add(extension.path_for(native.SOURCE))
        self.assertEqual(len(paths), 3)

    def test_the_real_build_has_no_warnings_in_any_temporary_folder(self):
        (scratch := self.folder / "it's two words").mkdir()
        compiler = shutil.which(os.environ.get("CXX", "c++"))
        done = run_python("-c", WAIT, CXX=f"{compiler} -Werror", TMPDIR=str(scratch))
        self.assertEqual(done.stdout, "True\n", done.stderr)
