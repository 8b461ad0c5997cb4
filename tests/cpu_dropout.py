"""Lets the interpreter run a fused dropout. Torch has CUDA's mask on no CPU, so its tensor formula is the reference."""

import itertools
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.nn import functional

from torch_native.fusion import dropout

THREADS = 24  # so few that a small tensor takes several rounds


def states():
    return (dropout.State(torch.tensor([5, 2**32 - 4]), -(2**40), 400 * number) for number in itertools.count())


def cuda_like(x, probability):
    """`F.dropout` reaches this op only on CUDA."""
    return functional.dropout(x, probability) if x.is_cuda else torch.native_dropout(x, probability, True)[0]


@contextmanager
def seeded_draws(device):
    """Inside, fused dropouts and torch's draw the same masks, as long as a function has only one kind of them."""
    torch.manual_seed(0)
    with ExitStack() as stack:
        if device == "cpu":
            upcoming = states()
            stack.enter_context(mock.patch.object(dropout, "can_draw", lambda device: True))
            stack.enter_context(mock.patch.object(dropout, "threads_on", lambda device: THREADS))
            stack.enter_context(mock.patch.object(dropout, "draw", lambda *unused: next(upcoming)))
        yield


def as_reference(device):
    return dropout.Redrawing(states(), THREADS) if device == "cpu" else ExitStack()
