"""`precompiling()`, its command, and the progress that a first use shows."""

import io
import os
import tempfile
import unittest
from contextlib import redirect_stderr
from pathlib import Path
from unittest import mock

from tests.support import HAS_GPU, configs, meta, run_python
from torch_native.dispatch import native
from torch_native.runtime import extension, kernel_cache

STEP = f"""
import sys, torch, torch_native
from torch_native.runtime import kernel_cache
(block := torch_native.interpret()).__enter__()
torch_native.enable(["sum", "cat", "softmax"])

def step():
    x = torch.ones(4, 64, device="{"cuda" if HAS_GPU else "cpu"}", requires_grad=True)
    y = torch.cat([x, x], 1).softmax(1).sum(1)
    y.backward(y)
    assert y.tolist() == [1] * 4 and x.grad.tolist() == [[0] * 64] * 4
"""
SERVES = """
torch_native.report(reset=True)
for _ in range(3):
    step()
assert set(torch_native.report().served) == {"sum", "cat", "softmax", "softmax_backward"}
assert kernel_cache.compiled_count == 0
"""


class Precompiling(unittest.TestCase):
    def setUp(self):
        """The cache starts with no kernel."""
        built, self.folder = extension.path_for(native.SOURCE), Path(self.enterContext(tempfile.TemporaryDirectory()))
        (self.folder / built.name).write_bytes(built.read_bytes())
        self.enterContext(mock.patch.dict(os.environ, TORCH_NATIVE_CACHE_DIR=str(self.folder)))
        self.script = self.folder / "step.py"

    def test_other_processes_compile_what_one_step_needs(self):
        self.script.write_text(f"{STEP}\nwith torch_native.precompiling(2):\n    step()\n{SERVES}")
        run_python(self.script)
        self.assertEqual(len(list(self.folder.glob("sm_*"))), 4)

    def test_the_command_runs_a_script_and_a_later_process_compiles_nothing(self):
        self.script.write_text(f"{STEP}\nassert sys.argv[1:] == ['--jobs', 'its own']\nstep()\nsys.exit()")
        command = "-m", "torch_native", "precompile", "--jobs", "1", "--script"
        run_python(*command, self.script, "--jobs", "its own")
        run_python("-c", STEP + SERVES)
        self.assertIn("needs a Python file", run_python(*command, self.folder, check=False).stderr)

    def test_a_terminal_is_told_of_each_compile(self):
        terminal, (config,) = io.StringIO(), configs("sum", meta(3, 64), 1)
        terminal.isatty = lambda: True
        with redirect_stderr(terminal):
            for _ in range(2):
                kernel_cache.artifact(config, "sm_90a")
        self.assertRegex(terminal.getvalue(), r"^\s*torch_native: compiling kernel \d+ \(TileReduce rows\)\s*$")
