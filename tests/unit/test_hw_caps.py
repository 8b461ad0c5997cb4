import json
import unittest

import torch

from tests.support import needs_gpu, run_python
from torch_native import caps
from torch_native.hw_caps import H100, PRESETS


class Occupancy(unittest.TestCase):
    def test_each_limit(self):
        for arguments, blocks in (
            ((32,), 32),
            ((256,), 8),
            ((65,), 21),
            ((256, 33), 6),
            ((96, 100), 5),
            ((128, 0, 48 << 10), 4),
        ):
            self.assertEqual(H100.blocks_per_sm(*arguments), blocks, arguments)

    def test_an_oversized_block_counts_as_one(self):
        for arguments in ((4096,), (1024, 255), (32, 0, 1 << 20)):
            self.assertEqual(H100.blocks_per_sm(*arguments), 1)

    def test_bad_sizes(self):
        for call in (
            lambda: H100.blocks_per_sm(0),
            lambda: H100.waves(0, -1),
            lambda: H100.waves(-1, 32),
            lambda: H100.fill_blocks(32, -1),
        ):
            self.assertRaises(ValueError, call)

    def test_waves_and_fill_blocks_are_inverses(self):
        self.assertEqual([H100.waves(blocks, 256) for blocks in (0, 528, 2112)], [0.0, 0.5, 2.0])
        self.assertEqual(H100.fill_blocks(256), 1056)
        self.assertEqual(
            H100.waves(H100.fill_blocks(256, 2.5, registers_per_thread=64), 256, registers_per_thread=64), 2.5
        )

    def test_presets_have_the_datasheet_bandwidth(self):
        self.assertEqual([round(preset.peak_bw_bytes / 1e12, 1) for preset in PRESETS.values()], [3.4, 4.8, 7.7])

    def test_only_cuda_devices_have_caps(self):
        self.assertRaises(ValueError, caps, "cpu")

    def test_command(self):
        self.assertEqual(
            json.loads(run_python("hw_caps.py", "--preset", "h200", "--json").stdout)["name"], "NVIDIA H200"
        )
        failed = run_python("hw_caps.py", "--device", "99", check=False)
        self.assertEqual(failed.returncode, 1)
        self.assertNotIn("Traceback", failed.stderr)


@needs_gpu
class Device(unittest.TestCase):
    def test_every_spelling_gives_one_object(self):
        self.assertEqual(len({id(caps(device)) for device in (None, 0, "cuda", "cuda:0", torch.device("cuda", 0))}), 1)
        for preset in PRESETS.values():
            if preset.name == caps().name:
                self.assertEqual(caps(), preset)
