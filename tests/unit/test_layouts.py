"""What ops work out about a layout without asking torch, so that a rule can follow them, is what torch would say."""

import itertools
import unittest

import torch

from torch_native.dispatch.cards import planning_on
from torch_native.dispatch.stand_ins import Untraceable, with_symbols
from torch_native.hw_caps import H100
from torch_native.ops.layouts import describe, layout_like

FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def layouts(count):
    """Dense or with gaps, in any order, with ties among the strides and with dims of size 0 and 1."""
    generator = torch.Generator().manual_seed(0)
    for rank in itertools.islice(itertools.cycle(range(6)), count):
        shape = torch.tensor([1, 1, 2, 2, 3, 3, 3, 0])[torch.randint(8, (rank,), generator=generator)].tolist()
        order = torch.randperm(rank, generator=generator).tolist()
        yield torch.empty_permuted(shape, order)
        yield torch.empty(999).as_strided(shape, (2 ** torch.randint(6, (rank,), generator=generator) // 2).tolist())


class Layouts(unittest.TestCase):
    def test_a_stand_in_is_contiguous_when_its_tensor_is(self):
        for x in layouts(3000):
            stand_in = with_symbols(x, iter([*x.shape, *x.stride()]))
            for memory_format in (torch.contiguous_format, *FORMATS.values()):
                self.assertEqual(stand_in.is_contiguous(memory_format), x.is_contiguous(memory_format=memory_format))
        self.assertRaises(Untraceable, getattr, stand_in, "data_ptr")

    def test_a_new_tensor_has_the_strides_of_empty_like(self):
        self.enterContext(planning_on(H100))
        for x in layouts(3000):
            if not x.numel() or 0 in x.stride():  # torch is asked about these
                continue
            layout = describe(torch.empty_strided(x.shape, x.stride(), device="meta"))
            for memory_format in (torch.preserve_format, torch.contiguous_format, FORMATS.get(x.dim())):
                expected = torch.empty_like(x, memory_format=memory_format).stride()
                self.assertEqual(layout_like(layout, memory_format).strides, expected, (x.shape, x.stride()))
