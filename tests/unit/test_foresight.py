"""What idle cores are given is what changing shapes go on to need."""

import unittest

import torch

from tests.support import meta
from torch_native.dispatch.cards import planning_on
from torch_native.dispatch.declaration import OPS
from torch_native.hw_caps import H100
from torch_native.planning import foresight
from torch_native.planning.host_tuning import HOST
from torch_native.planning.tuning import Card


class Foresight(unittest.TestCase):
    def setUp(self):
        self.enterContext(planning_on(H100))
        foresight._last_lengths.clear()

    def foretold(self, name, *args):
        return foresight.nearby_kernels(OPS[name].prepare_direct(args, {}).executable.problem, Card.of(H100))

    def missed(self, name, arguments, first, later):
        needed = [OPS[name].prepare_direct(arguments(size), {}).executable.plan.launches for size in later]
        foretold = self.foretold(name, *arguments(first))
        self.assertLess(len(foretold), HOST.foretold_kernels + 4)
        return {launch.config for launches in needed for launch in launches} - foretold.keys()

    def test_attention_of_other_lengths(self):
        for first in (64, 101, 350):
            self.assertEqual(self.missed("softmax", lambda n: (meta(16, 12, n, n), 3), first, range(64, 384)), set())

    def test_a_bias_gradient_of_other_batches(self):
        self.assertEqual(self.missed("sum", lambda n: (meta(16 * n, 768), 0), 101, range(32, 384)), set())

    def test_the_later_stages_of_a_convolutional_network(self):
        def arguments(stage):
            x = meta(256, 112 >> stage, 112 >> stage, 64 << stage).permute(0, 3, 1, 2)
            return x, *[meta(64 << stage, dtype=torch.float32) for _ in range(4)], True

        self.assertEqual(self.missed("batch_norm", arguments, 0, range(5)), set())

    def test_scans_and_top_k_of_other_lengths(self):
        self.assertEqual(self.missed("cumsum", lambda n: (meta(4, n), 1), 101, range(64, 512)), set())
        self.assertEqual(self.missed("topk", lambda n: (meta(n, 64), 8), 1000, range(100, 30000, 100)), set())

    def test_an_embedding_of_other_numbers_of_tokens(self):
        def arguments(tokens):
            return meta(tokens, 768), meta(tokens, dtype=torch.int64), 30522, 0, False

        self.assertEqual(self.missed("embedding_dense_backward", arguments, 3500, range(3100, 14000, 100)), set())

    def test_larger_groups(self):
        self.assertEqual(self.missed("group_norm", lambda n: (meta(128, 64 << n, 56, 56), 32), 0, range(4)), set())

    def test_a_norms_width_is_not_expected_to_vary_until_it_has(self):
        counts = [len(self.foretold("rms_norm", meta(512, n), [n], meta(n))) for n in (768, 1536, 1000)]
        self.assertLess(max(counts[:2]), 24)
        self.assertGreater(counts[2], 32)

    def test_an_empty_problem_foretells_nothing(self):
        self.assertEqual(self.foretold("sum", meta(4, 0), 1), {})
