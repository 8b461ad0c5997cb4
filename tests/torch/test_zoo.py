"""Whole models, stock beside `enable()`, with float64 as the judge. A handful run in the interpreter, all on a GPU."""

import copy
import warnings
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves

import torch_native
from tests import zoo
from tests.support import GpuTest, OpTest

NUDGES = 12


class Step(NamedTuple):
    layouts: list  # of each module's outputs, and of their gradients
    numbers: list  # the loss, and the gradients of all weights as one vector


def step(name, model, memory_format, context=nullcontext):
    layouts = []

    def note(label, tensor):
        if tensor is not None:
            layouts.append((label, tensor.shape, tensor.dtype, tensor.stride()))

    def note_outputs(label, module, inputs, outputs):
        for output in filter(torch.is_tensor, tree_leaves(outputs)):
            note(label, output)
            if output.requires_grad:
                output.register_hook(partial(note, f"the gradient of {label}"))

    model = copy.deepcopy(model).to(memory_format=memory_format)
    for label, module in model.named_modules():
        module.register_forward_hook(partial(note_outputs, label))
    with context():
        loss = zoo.loss_of(name, model, memory_format)
    gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return Step(layouts, [loss.detach().double(), torch.cat([each.double().flatten() for each in gradients])])


def nudged(model):
    """Each weight moves by about a unit in the last place."""
    model = copy.deepcopy(model)
    for weight in model.parameters():
        weight.detach().mul_(1 + 2**-23 * torch.randn_like(weight))
    return model


def errors(found, exact):
    return torch.stack([(x - y).norm() / y.norm() for x, y in zip(found.numbers, exact.numbers, strict=True)])


class ZooTest(OpTest):
    def setUp(self):
        super().setUp()
        self.enterContext(warnings.catch_warnings(action="ignore"))
        self.enterContext(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))

    def check(self, name):
        model = zoo.build(name).to(self.device)
        exact = step(name, copy.deepcopy(model).double(), torch.contiguous_format)
        formats = [torch.contiguous_format, *[torch.channels_last] * (name in zoo.IMAGE_MODELS)]
        for memory_format in formats:
            self.compare(name, model, exact, memory_format)
        if self.device == "cuda":
            self.compare(name, model, exact, formats[-1], partial(torch.autocast, "cuda", torch.bfloat16))

    def compare(self, name, model, exact, *setup):
        """One rounding can flip a ReLU. So our error is held against torch's on weights that differ by one, too."""
        stock = step(name, model, *setup)
        torch_native.report(reset=True)
        with torch_native.enabled():
            ours = step(name, model, *setup)
        self.assertTrue(torch_native.report().served)
        self.assertEqual(len(ours.layouts), len(stock.layouts))
        for found, wanted in zip(ours.layouts, stock.layouts, strict=True):
            self.assertEqual(found, wanted, setup)

        of_ours, of_torch = errors(ours, exact), errors(stock, exact)
        print(name, setup[0], "autocast" * len(setup[1:]), "errors:", of_ours.tolist(), "torch's:", of_torch.tolist())
        rounding = 2**-8 if setup[1:] else 1e-6
        for _ in range(NUDGES):
            if (of_ours <= 3 * of_torch + rounding).all():
                return
            of_torch = torch.maximum(of_torch, errors(step(name, nudged(model), *setup), exact))
        self.fail(
            f"in {setup}, the loss and the gradients are off by {of_ours.tolist()}, torch's by {of_torch.tolist()}"
        )


class Handful(ZooTest):
    pass


class ZooOnDevice(ZooTest, GpuTest):
    def test_bit_agrees_in_float64(self):
        """Its float32 gradient is so ill-conditioned that it would hide a fault."""
        name = "resnetv2_50x1_bit"
        model = zoo.build(name).to("cuda", torch.float64)
        exact = step(name, model, torch.contiguous_format)
        with torch_native.enabled():
            self.assertLess(errors(step(name, model, torch.channels_last), exact).max(), 1e-9)


for _case, _names in (
    (Handful, ("llama", "bert", "poolformer", "bit", "resnet")),
    (ZooOnDevice, (*zoo.TEXT_MODELS, *zoo.IMAGE_MODELS)),
):
    for _name in _names:
        setattr(_case, f"test_{_name.replace('-', '_')}", lambda self, name=_name: self.check(name))
del _case  # or pytest would collect its tests a second time
