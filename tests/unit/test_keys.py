"""Which edits give a kernel a new place in the disk cache."""

import os
import unittest
from pathlib import Path
from unittest import mock

from tests.support import ROOT, configs, meta
from torch_native.runtime import keys

CALLS = {"reduce": ("sum", meta(3, 64), 1), "rows": ("softmax", meta(3, 64), 1), "copy": ("cat", [meta(64)] * 2)}


class Keys(unittest.TestCase):
    def keys(self):
        keys._body_digest.cache_clear()
        self.addCleanup(keys._body_digest.cache_clear)
        return {body: keys.kernel_key(configs(*call)[0], "sm_90a") for body, call in CALLS.items()}

    def recompiled_after_editing(self, edited):
        before = self.keys()
        read = Path.read_bytes
        with mock.patch.object(Path, "read_bytes", lambda path: read(path) + b"#" * path.samefile(edited)):
            after = self.keys()
        return {body for body in CALLS if after[body] != before[body]}

    def test_an_edit_to_one_body_recompiles_that_alone(self):
        for body in CALLS:
            own = [*ROOT.glob(f"torch_native/kernels/{body}/[a-z]*.py"), ROOT / f"torch_native/ir/configs/{body}.py"]
            for path in own:
                self.assertEqual(self.recompiled_after_editing(path), {body}, path)

    def test_an_edit_to_what_they_share_recompiles_all_that_use_it(self):
        shared = [*ROOT.glob("torch_native/kernels/primitives/[a-z]*.py"), ROOT / "torch_native/runtime/compiler.py"]
        for path in (*shared, ROOT / "torch_native/ir/schema.py", ROOT / "torch_native/ir/limits.py"):
            self.assertEqual(self.recompiled_after_editing(path), set(CALLS), path)
        for path in ("kernels/collectives/merges.py", "kernels/collectives/shared.py", "ir/exchange.py"):
            self.assertEqual(self.recompiled_after_editing(ROOT / "torch_native" / path), {"reduce", "rows"}, path)

    def test_the_key_covers_the_compiler_and_the_switches_that_affect_code(self):
        def key(driver=13, versions=("4.9.0",), compilers=(12, 13), **environment):
            def installed(package):
                return list(versions) if not package[-1].isdigit() or int(package[-2:]) in compilers else []

            for cached in (keys._toolchain, keys.switches):
                cached.cache_clear()
                self.addCleanup(cached.cache_clear)
            machine = mock.patch.multiple(keys, _driver_version=lambda: driver, _versions_of=installed)
            with machine, mock.patch.dict(os.environ, environment):
                return self.keys()["rows"]

        self.assertEqual(len({key(), key(driver=12), key(versions=["4.8.0"]), key(CUTE_DSL_LINEINFO="1")}), 4)
        self.assertEqual(len({key(), key(driver=14), key(CUTE_DSL_LIBS="/here"), key(CUTE_DSL_CACHE_DIR="/there")}), 1)
        self.assertEqual(key(driver=12), key(compilers=[12]))

    def test_an_edit_to_policy_recompiles_nothing(self):
        self.assertEqual(self.recompiled_after_editing(ROOT / "torch_native/planning/tuning/rows.py"), set())
