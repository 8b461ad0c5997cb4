"""Which edits give a kernel a new place in the disk cache."""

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
        return {body: keys.kernel_key(configs(*call)[0], "sm_90a", {}) for body, call in CALLS.items()}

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

    def test_an_edit_to_policy_recompiles_nothing(self):
        self.assertEqual(self.recompiled_after_editing(ROOT / "torch_native/planning/tuning.py"), set())
