"""A fused model pads its linear layers of odd width, and nothing outside can tell."""

import copy
from dataclasses import replace
from itertools import product
from unittest import mock

import torch
import transformers
from torch import nn
from torch.profiler import ProfilerActivity, profile

import torch_native
from tests.small_models import step
from tests.support import GpuTest, OpTest, also_on_gpu
from torch_native.fusion import padded_linear
from torch_native.planning.host_tuning import HOST

half = torch.bfloat16
PADDED = "padded in large calls: linear"


def widths_of_products(work):
    """The extents of all matrices that it multiplies."""
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as run:
        work()
    products = [event for event in run.events() if event.name in ("aten::mm", "aten::addmm")]
    return {extent for event in products for shape in event.input_shapes for extent in shape}


@also_on_gpu
class Padding(OpTest):
    def setUp(self):
        super().setUp()
        small = replace(HOST, least_padded_width=8, least_padded_rows=4, least_padded_products=0)
        self.enterContext(mock.patch.object(padded_linear, "HOST", small))

    def test_either_width_may_be_odd(self):
        for (inputs, outputs), has_bias in product(((16, 101), (21, 24), (21, 101)), (False, True)):
            with self.subTest(inputs=inputs, outputs=outputs, has_bias=has_bias):
                stock = nn.Linear(inputs, outputs, has_bias, self.device, half)
                model = copy.deepcopy(stock)
                fusion = torch_native.fuse_model(model)
                x = self.random(2, 4, inputs, dtype=half)
                torch.testing.assert_close(step(model, x), step(stock, x), rtol=2e-2, atol=2e-3, check_stride=True)
                self.assertIn(PADDED, str(fusion))
                widths = widths_of_products(lambda model=model, x=x: step(model, x))
                self.assertEqual({width % 8 for width in widths}, {0})

    def test_few_rows_and_float32_are_left_alone(self):
        for rows, dtype in ((3, half), (8, torch.float32)):
            model = nn.Linear(16, 101, device=self.device, dtype=dtype)
            torch_native.fuse_model(model)
            x = self.random(rows, 16, dtype=dtype)
            step(model, x)
            self.assertEqual(widths_of_products(lambda model=model, x=x: step(model, x)), {rows, 16, 101})

    def test_a_wrong_width_gets_torchs_error(self):
        model = nn.Linear(21, 101, device=self.device, dtype=half)
        torch_native.fuse_model(model)
        model(self.random(8, 21, dtype=half))
        self.assertRaisesRegex(RuntimeError, r"8x22 and 21x101", model, self.random(8, 22, dtype=half))

    def test_the_logits_of_language_models_under_autocast(self):
        sizes = {"vocab_size": 101, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        tokens = torch.randint(101, (2, 4), device=self.device)
        for stock in (
            transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)),
            transformers.BertForMaskedLM(transformers.BertConfig(**sizes, intermediate_size=30)),
        ):
            model = copy.deepcopy(stock.to(self.device).eval())
            torch_native.fuse_model(model)

            def outcome(each):
                with torch.autocast(self.device, half):
                    outputs = each(tokens, labels=tokens)
                return outputs.logits, torch.autograd.grad(outputs.loss, each.parameters())

            torch.testing.assert_close(outcome(model), outcome(stock), rtol=2e-2, atol=5e-3, check_stride=True)
            self.assertFalse({101, 30} & widths_of_products(lambda model=model: outcome(model)))


class OnDevice(GpuTest):
    def test_a_whole_vocabulary_under_enable(self):
        stock = nn.Linear(768, 50257, device="cuda")
        model = copy.deepcopy(stock)
        torch_native.fuse_model(model)
        x = torch.randn(2, 300, 768, device="cuda")
        with torch.autocast("cuda", half):
            expected = step(stock, x)
            with torch_native.enabled():
                y, of_x, (of_weight, of_bias) = step(model, x)
                self.assertNotIn(50257, widths_of_products(lambda: step(model, x)))
        self.assertTrue(y.is_contiguous())
        for found, wanted in zip((y, of_x, of_weight, of_bias), (*expected[:2], *expected[2]), strict=True):
            self.assertLess((found - wanted).float().norm() / wanted.float().norm(), 0.01)
