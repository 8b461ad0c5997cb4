"""Building the C++ extension, and doing without it."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from tests.support import HAS_GPU, NO_COMPILER, ROOT, run_python
from torch_native.dispatch import native
from torch_native.runtime import extension

CALLS = f"""
import hashlib, torch, torch_native
from torch_native.dispatch import native
torch.manual_seed(0)
x = torch.randn(4, 1 << 16).to({"cuda" if HAS_GPU else "cpu"!r})
with torch_native.interpret():
    results = [torch_native.sum(x), torch_native.cat([x[0, :99], x[1, :9].half()], out=x.new_empty(0))]
    with torch_native.enabled():
        results += [x[:, :999].var(1), *x[:, :999].aminmax(dim=1), x[0, :9].norm(3)]
print(hashlib.sha256(torch.hstack(results).cpu().numpy()).hexdigest(), dict(torch_native.report().served))
print(native.is_loaded())
"""
LOAD = "from torch_native.dispatch import native; assert native.module()"
INTERRUPTED_LOAD = """
import os, signal
from torch_native.dispatch import native
os.setsid()
os.environ["GROUP"] = str(os.getpid())
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    native.module()
except KeyboardInterrupt:
    print("interrupted")
native.module()
"""
INTERRUPTS_ONCE = """
if [ -e "$LOG" ]; then echo "error: the second attempt"; exit 1; fi
touch "$LOG"; kill -INT -$GROUP; sleep 5
"""


class Extension(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def test_without_a_compiler_one_warning_says_so_and_the_bits_are_the_same(self):
        usual = run_python("-c", CALLS).stdout.splitlines()
        plain = run_python("-W", "always", "-c", CALLS, TORCH_NATIVE_CACHE_DIR=str(self.folder), **NO_COMPILER)
        self.assertEqual((usual[1], plain.stdout.splitlines()), ("True", [usual[0], "False"]))
        self.assertEqual(plain.stderr.count("no C++ compiler (no-such-compiler was not found)"), 1)

    def test_a_compilers_error_is_passed_on(self):
        (source := self.folder / "broken.cpp").write_text("#include <missing_header.h>\n")
        self.assertRaisesRegex(extension.BuildError, "missing_header.h", extension.build, source, self.folder)

    def test_the_key_covers_torch_and_the_source(self):
        paths = {extension.path_for(native.SOURCE)}
        for patch in (mock.patch("torch.__version__", "9"), mock.patch.object(Path, "read_bytes", return_value=b"")):
            with patch:
                paths.add(extension.path_for(native.SOURCE))
        self.assertEqual(len(paths), 3)

    def test_after_ctrl_c_the_next_call_builds_again(self):
        log, compiler = self.folder / "log", self.folder / "c++"
        compiler.write_text(f'#!/bin/sh\ncase "$*" in *replay.cpp*) ;; *) exec c++ "$@";; esac\n{INTERRUPTS_ONCE}')
        compiler.chmod(0o755)
        done = run_python(
            "-c", INTERRUPTED_LOAD, TORCH_NATIVE_CACHE_DIR=str(self.folder / "cache"), CXX=str(compiler), LOG=str(log)
        )
        self.assertEqual(done.stdout, "interrupted\n")
        self.assertIn("the second attempt", done.stderr)

    def test_after_a_killed_build_three_processes_share_one_that_has_no_warnings(self):
        log, compiler = self.folder / "log", self.folder / "c++"
        real = shutil.which(os.environ.get("CXX", "c++"))
        compiler.write_text(f'#!/bin/sh\ncase "$*" in *replay.cpp*) echo >>{log};; esac\nexec {real} -Werror "$@"\n')
        compiler.chmod(0o755)
        (scratch := self.folder / "it's two words").mkdir()
        environment = {
            "TORCH_NATIVE_CACHE_DIR": str(self.folder / "cache"),
            "CXX": str(compiler),
            "TMPDIR": str(scratch),
        }
        killed = subprocess.Popen(
            [sys.executable, "-c", LOAD], cwd=ROOT, env=os.environ | environment, start_new_session=True
        )
        while not log.exists() and killed.poll() is None:
            time.sleep(0.1)
        os.killpg(killed.pid, signal.SIGKILL)
        self.assertEqual(killed.wait(), -signal.SIGKILL)
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda _: run_python("-c", LOAD, **environment), range(3)))
        self.assertEqual(log.read_text(), "\n\n")
