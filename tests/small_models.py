"""A model of two layers, and what the tests of `fuse_model` share."""

import copy
from unittest import mock

import torch
from torch import nn
from torch.nn import functional

from tests.support import OpTest
from torch_native.fusion import backend, captures
from torch_native.fusion.passes import Passes


class Centred(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain, self.offset = nn.Parameter(torch.randn(width)), 1.0

    def forward(self, x):
        return (x - x.mean(-1, keepdim=True)) * (self.offset + self.gain) * (2 if self.training else 1)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = Centred(24)
        self.gate, self.up, self.down = nn.Linear(24, 16), nn.Linear(24, 16), nn.Linear(16, 24)

    def forward(self, x):
        h = self.norm(x)
        return x + self.down(functional.silu(self.gate(h)) * self.up(h))


class Stack(nn.Module):
    def __init__(self, layer=Layer):
        super().__init__()
        self.layers = nn.ModuleList([layer(), layer()])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def step(model, x):
    """The result, and the gradients of the input and the weights."""
    x = x.clone().requires_grad_()
    model.zero_grad()
    y = model(x)
    y.square().mean().backward()
    return y.detach(), x.grad, [each.grad for each in model.parameters()]


class ModelTest(OpTest):
    def setUp(self):
        super().setUp()
        self.model = Stack().to(self.device)
        self.stock = copy.deepcopy(self.model)
        self.both = self.model, self.stock
        self.x = self.random(3, 5, 24)
        self.traces = self.enterContext(mock.patch.object(captures, "capture", side_effect=captures.capture))
        self.enterContext(mock.patch.object(backend, "_without_symbols", {}))  # which other tests have left
        self.launches = 0
        usual = Passes.launch

        def launch(passes, tensors, numbers):
            self.launches += 1
            return usual(passes, tensors, numbers)

        self.enterContext(mock.patch.object(Passes, "launch", launch))

    def islands_in(self, work):
        before = self.launches
        work()
        return self.launches - before

    def assert_fused_and_like(self, model, stock):
        before = self.launches
        found = step(model, self.x)
        self.assertGreater(self.launches, before)
        torch.testing.assert_close(found, step(stock, self.x), rtol=1e-4, atol=1e-4)
