"""How tensors are laid along the dims of a domain."""

import math
import unittest

import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import seeded
from torch_native.errors import Declined
from torch_native.ir.axes import Axis
from torch_native.ir.domain import SCALAR, Domain
from torch_native.ir.row_programs import Kind


@st.composite
def regrouped(draw, factors):
    """A shape whose extents are products of neighbouring factors."""
    cuts = sorted(draw(st.lists(st.integers(0, len(factors)), max_size=4)))
    return [math.prod(factors[start:stop]) for start, stop in zip([0, *cuts], [*cuts, len(factors)], strict=True)]


class Domains(unittest.TestCase):
    @seeded(500)
    @given(st.lists(st.sampled_from([2, 3, 4]), min_size=1, max_size=4), st.data())
    def test_a_tensor_gets_the_strides_of_torchs_view_or_is_declined_where_there_is_none(self, factors, data):
        shape = data.draw(regrouped(factors))
        new_shape = data.draw(regrouped(data.draw(st.permutations(factors))))
        gaps = data.draw(st.lists(st.sampled_from([0, 0, 1]), min_size=len(shape), max_size=len(shape)))
        padded = torch.empty([extent + gap for extent, gap in zip(shape, gaps, strict=True)], dtype=torch.uint8)
        x = padded[tuple(map(slice, shape))]
        domain = Domain.of(new_shape, [0])
        try:
            view = x.view(domain.shape)
        except RuntimeError:
            self.assertRaises(Declined, domain.strides_of, x.shape, x.stride(), 2, domain.full)
            return
        found = domain.strides_of(x.shape, x.stride(), 2, domain.full)
        long = [dim for dim in domain.full if domain.shape[dim] > 1]
        self.assertEqual([found[dim] for dim in long], [2 * view.stride(dim) for dim in long])

    def test_group_norms_tensors_differ_only_in_their_dims(self):
        domain = Domain.of((8, 4, 3, 49), reduced=[3], joined=[2])
        for shape, strides, dims, kind, expected in (
            ((8, 12, 7, 7), (588, 1, 84, 12), domain.full, Kind.FULL, [588, 3, 1, 12]),
            ((12,), (2,), (1, 2), Kind.ROW, [0, 6, 2, 0]),
            ((8, 4), (4, 1), (0, 1), Kind.ROW, [4, 1, 0, 0]),
            ((49,), (1,), domain.per_column, Kind.COLUMN, [0, 0, 0, 1]),
            ((), (), SCALAR, Kind.SCALAR, [0, 0, 0, 0]),
        ):
            self.assertEqual((domain.kind_of(dims), domain.strides_of(shape, strides, 1, dims)), (kind, expected))

    def test_a_tensor_of_another_size_is_declined(self):
        domain = Domain.of((4, 6), [1])
        self.assertRaisesRegex(Declined, "does not fit", domain.strides_of, (5,), (1,), 4, domain.per_row)

    def test_a_single_row_and_a_single_element_still_have_every_kind(self):
        for domain in (Domain.of((6,), [0]), Domain.of((), [])):
            kinds = [domain.kind_of(dims) for dims in (domain.full, domain.per_row, domain.per_column)]
            self.assertEqual(kinds, [Kind.FULL, Kind.ROW, Kind.COLUMN])

    def test_axes_merge_only_where_every_operand_continues(self):
        domain = Domain.of((2, 3, 5), [2])
        self.assertEqual(domain.axes(domain.kept, [(15, 5, 1), (3, 1, 0)]), (Axis(6, (5, 1)),))
        self.assertEqual(domain.axes(domain.kept, [(15, 5, 1), (0, 1, 0)]), (Axis(3, (5, 1)), Axis(2, (15, 0))))
