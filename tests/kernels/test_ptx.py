"""What the kernels compile to."""

import re
import unittest

from tests.support import configs, meta
from torch_native.runtime import kernel_cache


class Compiled(unittest.TestCase):
    def test_wide_loads_no_local_memory_and_explicit_rounding(self):
        calls = [
            ("sum", meta(*shape), dim)
            for shape, dim in (((64, 256), 1), ((64, 8191), 1), ((4096, 4096), None), ((4096, 4095), 0))
        ]
        calls += [("var", meta(4, 50000), 1), ("cat", [meta(3), *[meta(40960)] * 50])]
        for architecture in ("sm_90a", "sm_100a"):
            for call in calls:
                with self.subTest(architecture, call=call):
                    ptx = kernel_cache.artifact(configs(*call)[0], architecture).ptx
                    self.assertIn(f".target {architecture}", ptx)
                    self.assertRegex(ptx, r"ld\.global\S*\.v4\.b32")
                    self.assertIsNone(re.search(r"\.local|\b(add|sub|mul|fma|atom\S*|red\S*)\.f(32|64)", ptx))
