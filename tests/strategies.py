"""Hypothesis strategies for layouts and dims."""

from hypothesis import strategies as st

EXTENTS = st.sampled_from([1, 2, 3, 4, 5, 8, 9, 16, 33, 0])


def shapes(min_rank=0):
    return st.lists(EXTENTS, min_size=min_rank, max_size=4)


@st.composite
def layouts(draw, shape):
    """The shape, strides and offset of a view that may be permuted, sliced, stepped or broadcast."""
    order = draw(st.one_of(st.just(range(len(shape))), st.permutations(range(len(shape)))))
    strides, stride = [0] * len(shape), 1
    for dim in reversed(order):
        step, padding = draw(st.sampled_from([(1, 0), (1, 0), (1, 0), (1, 3), (2, 0), (0, 0)]))
        strides[dim] = stride * step
        stride *= max(1, shape[dim] * step + padding)
    return tuple(shape), tuple(strides), draw(st.sampled_from([0, 0, 1, 3, 8]))


def dims(rank):
    """Mostly valid, but sometimes out of range or repeated."""
    one = st.sampled_from([*range(-rank, rank)] * 4 + [0, -1, rank + 1])
    return st.one_of(one, st.lists(one, max_size=3), st.none())
