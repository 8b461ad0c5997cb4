"""Whole models, under `enable()` and fused, with float64 as the judge. A handful run on the CPU, all on a GPU."""

import copy
import os
import warnings
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

import torch_native
from tests import zoo
from tests.small_models import ModelTest
from tests.support import GpuTest, OpTest

NUDGES = 12


class Step(NamedTuple):
    layouts: list  # of each module's outputs, and of their gradients
    numbers: list  # the loss, and the gradients of all weights as one vector


def step(name, model, memory_format, context=nullcontext, is_watched=True):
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
    for label, module in model.named_modules() if is_watched else ():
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
        stock = step(name, model, *setup)
        torch_native.report(reset=True)
        with torch_native.enabled():
            ours = step(name, model, *setup)
        self.assertTrue(torch_native.report().served)
        self.assertEqual(len(ours.layouts), len(stock.layouts))
        for found, wanted in zip(ours.layouts, stock.layouts, strict=True):
            self.assertEqual(found, wanted, setup)
        self.assert_as_close(name, model, ours, stock, exact, setup)

    def assert_as_close(self, name, model, ours, stock, exact, setup):
        """One rounding can flip a ReLU. So our error is held against torch's on weights that differ by one, too."""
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


class FusedHandful(ZooTest, ModelTest):
    def compare(self, name, model, exact, *setup):
        """With no hooks, which would part the blocks."""
        torch_native.fuse_model(fused := copy.deepcopy(model))
        self.launches = 0
        ours = step(name, fused, *setup, is_watched=False)
        self.assertTrue(self.launches)
        self.assert_as_close(name, model, ours, step(name, model, *setup), exact, setup)

    def setUp(self):
        super().setUp()
        self.enterContext(mock.patch.dict(os.environ, TORCH_NATIVE_STRICT="0"))  # for the routers of experts


class ZooOnDevice(ZooTest, GpuTest):
    def test_bit_agrees_in_float64(self):
        """Its float32 gradient is so ill-conditioned that it would hide a fault."""
        name = "resnetv2_50x1_bit"
        model = zoo.build(name).to("cuda", torch.float64)
        exact = step(name, model, torch.contiguous_format)
        with torch_native.enabled():
            self.assertLess(errors(step(name, model, torch.channels_last), exact).max(), 1e-9)


class FusedZooOnDevice(FusedHandful, GpuTest):
    def test_dropout_and_autocast_follow_stock_with_the_same_seed(self):
        for name in ("gpt2", "bert"):
            stock = zoo.build(name).cuda().train()
            fusion = torch_native.fuse_model(model := copy.deepcopy(stock))
            found = []
            for each in (model, stock):
                torch.manual_seed(1)
                with torch.autocast("cuda", torch.bfloat16):
                    loss = zoo.loss_of(name, each, torch.contiguous_format)
                gradients = torch.autograd.grad(loss, list(each.parameters()), materialize_grads=True)
                found.append(Step([], [loss.detach(), torch.cat([own.flatten() for own in gradients])]))
            self.assertIn("fused: dropout, add, layer_norm", str(fusion))
            self.assertLess(errors(*found).max(), 2e-2)


for _case, _names in (
    (Handful, ("llama", "bert", "poolformer", "bit", "resnet")),
    (FusedHandful, ("gpt2", "resnet")),
    (ZooOnDevice, (*zoo.TEXT_MODELS, *zoo.IMAGE_MODELS)),
    (FusedZooOnDevice, (*zoo.TEXT_MODELS, *zoo.IMAGE_MODELS)),
):
    for _name in _names:
        setattr(_case, f"test_{_name.replace('-', '_')}", lambda self, name=_name: self.check(name))
del _case  # or pytest would collect its tests a second time
