"""The CuTe DSL's switches, and what may happen while it compiles. Each case takes a process of its own."""

import os
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from tests.support import HAS_GPU, NO_COMPILER, run_python

DEVICE = "cuda" if HAS_GPU else "cpu"
SUMS = f"""
import torch, torch_native
from unittest import mock
def sums(device={DEVICE!r}):
    with torch_native.interpret():
        x = torch.ones(4, 10001, device=device)
        assert torch_native.sum(x, 1).tolist() == [10001] * 4
        assert torch_native.sum(x.view(-1, 4), 0).tolist() == [10001] * 4
"""


class Toolchain(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.enterContext(mock.patch.dict(os.environ, TORCH_NATIVE_CACHE_DIR=str(self.folder), **NO_COMPILER))

    def test_under_each_switch_kernels_are_right_and_have_entries_of_their_own(self):
        switches = ["ENABLE_PYIR=1", "AUTO_M2S=1", "LINEINFO=1", "DEBUG=1", "ARCH=sm_80", "COMPILER_OPT=opt-level=0"]
        environments = [{}, *(dict([f"CUTE_DSL_{switch}".split("=", 1)]) for switch in switches)]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda each: run_python("-c", SUMS + "sums(); sums('cpu')", **each), environments))
        self.assertEqual(len(list(self.folder.glob("sm_*"))), 2 * len(environments))

    def test_a_switch_under_which_nothing_compiles_is_named(self):
        for name, value in (("CUTE_DSL_DRYRUN", "1"), ("CUTE_DSL_COMPILER_BACKEND", "none")):
            failed = run_python("-c", SUMS + "sums()", check=False, **{name: value})
            self.assertRegex(failed.stderr.strip().splitlines()[-1], f"RuntimeError: .*{name}")
        self.assertEqual(list(self.folder.glob("sm_*")), [])

    def test_any_name_for_the_temporary_folder(self):
        (odd := self.folder / "it's \"a {b}, $c\\ é").mkdir()
        run_python("-c", SUMS + "sums()", TMPDIR=str(odd))

    def test_ctrl_c_during_a_compile(self):
        script = """
import os, signal
os.setsid()
signal.signal(signal.SIGINT, signal.default_int_handler)
with mock.patch("torch_native.dispatch.replay.foretell", lambda *unused: os.killpg(0, signal.SIGINT)):
    try:
        sums()
    except KeyboardInterrupt:
        print("interrupted")
sums()
"""
        done = run_python("-W", "ignore", "-c", SUMS + script)
        self.assertEqual((done.stdout, done.stderr), ("interrupted\n", ""))

    def test_a_fork_while_another_thread_compiles(self):
        script = """
import os, signal, sys, threading, time
started = threading.Event()
torch_native.dispatch.replay.foretell = lambda *unused: (started.set(), time.sleep(0.5))
threading.Thread(target=sums, args=["cpu"]).start()
started.wait()
if os.fork() == 0:
    signal.alarm(120)
    torch.set_num_threads(1)
    with torch_native.interpret():
        os._exit(torch_native.amax(torch.ones(3, 64)).item() != 1)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
        run_python("-c", SUMS + script)
