"""A fused kernel follows the layout that most of its tensors have, so that it stages as few as it can."""

import torch
from torch.nn import functional

from tests.support import NOTHING_IS_SMALL, also_on_gpu
from tests.torch.test_fuse import FuseTest
from torch_native.dispatch.cards import planning_with
from torch_native.ir.configs.copy import CopyConfig
from torch_native.ir.configs.rows import Access, RowConfig


def normed(x):
    return functional.silu(functional.batch_norm(x, None, None, training=True))


@also_on_gpu
class Layouts(FuseTest):
    def setUp(self):
        super().setUp()
        self.enterContext(planning_with(tuning=NOTHING_IS_SMALL))
        self.runs = self.watch_runs()

    def image(self, memory_format=torch.channels_last):
        return self.random(3, 16, 6, 12).contiguous(memory_format=memory_format)

    def staged_and_strided(self, function, *args):
        """For each pass, how many tensors it copies, and how many lie across the threads that read or write them."""
        self.assert_like_eager(function, *args)
        found = []
        for run in self.runs.call_args_list:
            configs = [launch.config for launch in run.args[0].plan.launches]
            along_rows = [each for each in configs if isinstance(each, RowConfig) and each.along_rows]
            accesses = [access for each in along_rows for access in each.accesses]
            found.append((sum(isinstance(each, CopyConfig) for each in configs), accesses.count(Access.STRIDED)))
        return found

    def test_a_batch_norm_that_is_padded(self):
        forward, backward = self.staged_and_strided(lambda x: functional.pad(normed(x), (0, 1, 0, 1)), self.image())
        self.assertEqual(forward, (0, 0))
        self.assertLessEqual(sum(backward), 2)  # the test's gradient is contiguous, and so is the input's in torch

    def test_a_batch_norm_and_the_mean_of_each_plane(self):
        forward, _ = self.staged_and_strided(lambda x: (y := normed(x), y.mean((2, 3), keepdim=True)), self.image())
        self.assertEqual(forward, (0, 0))

    def test_only_the_tensors_of_the_rarer_format_are_staged(self):
        def function(odd, x, y, z):
            return functional.group_norm(odd.contiguous() * x * y * z, 2).to(memory_format=torch.channels_last)

        images = [self.image(), *[self.image(torch.contiguous_format) for _ in range(3)]]
        forward, _ = self.staged_and_strided(function, *images)
        self.assertEqual(sum(forward), 2)

    def test_a_staged_gradient_lies_in_an_output_that_is_written_later(self):
        def function(x, skip, keep):
            return (functional.batch_norm(x, None, None, training=True) + skip).where(keep, 0)

        images = [self.random(8, 16, 56, 56).to(torch.bfloat16, memory_format=torch.channels_last) for _ in range(2)]
        _, (staged, _) = self.staged_and_strided(function, *images, images[1] > 0)
        self.assertEqual(staged, 1)
        self.assertLess(sum(self.runs.call_args.args[0].plan.scratch), images[0].nbytes)

    def test_a_block_reads_whole_sectors_of_a_transposed_input(self):
        scores = [self.random(2, 150, 150, dtype=torch.float16) for _ in range(2)]
        forward, _ = self.staged_and_strided(lambda x, y: (x + y.mT).softmax(-1), *scores)
        self.assertEqual(forward, (0, 1))
