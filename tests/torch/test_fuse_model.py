"""`fuse_model`: what it finds, and that the model stays a model."""

import copy
import importlib
import inspect
import pickle
import re
from pathlib import Path
from unittest import mock

import torch
import transformers
from torch import nn

import torch_native
from examples.transformer import build
from tests.support import OpTest, also_on_gpu
from tests.torch.test_fuse import FuseTest, both_ways
from torch_native.fusion import fused, models


class Centred(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain, self.offset = nn.Parameter(torch.randn(width)), 1.0

    def forward(self, x):
        return (x - x.mean(-1, keepdim=True)) * (self.offset + self.gain) * (2 if self.training else 1)


@also_on_gpu
class Models(OpTest):
    def setUp(self):
        super().setUp()
        self.runs = self.watch_runs()
        self.model = nn.Sequential(nn.Linear(24, 24), Centred(24), nn.GELU(), nn.Dropout(0.0), Centred(24)).to(
            self.device
        )
        self.stock, self.x = copy.deepcopy(self.model), self.random(3, 5, 24)

    def assert_fused_and_like(self, model, stock, x):
        self.forget_runs(self.runs)
        torch.testing.assert_close(both_ways(model, x), both_ways(stock, x), rtol=1e-4, atol=1e-4)
        self.assertTrue(self.runs.called)

    def test_it_finds_row_programs_by_tracing_and_can_be_undone(self):
        fusion = torch_native.fuse_model(self.model)
        self.assertEqual((list(fusion.modules), str(fusion).split()), (["1", "4"], ["fused:", "2", "Centred"]))
        self.assertEqual(list(self.model.state_dict()), list(self.stock.state_dict()))
        self.assert_fused_and_like(self.model, self.stock, self.x)
        self.assertEqual(list(torch_native.fuse_model(self.model).modules), ["1", "4"])
        fusion.undo()
        self.forget_runs(self.runs)
        self.assert_same_bits(self.model(self.x).detach(), self.stock(self.x).detach())
        self.assertFalse(self.runs.called)

    def test_attributes_modes_parameters_and_dtypes_may_change(self):
        torch_native.fuse_model(self.model)
        self.model(self.x)
        for change in (
            lambda model: setattr(model[1], "offset", 3.0),
            lambda model: model.eval(),
            lambda model: setattr(model[4], "gain", nn.Parameter(model[4].gain.detach() * 2)),
            lambda model: model.double(),
        ):
            for model in (self.model, self.stock):
                change(model)
            self.assert_fused_and_like(self.model, self.stock, self.x.to(self.stock[1].gain.dtype))

    def test_a_module_that_keeps_state_goes_on_keeping_it(self):
        class Remembering(Centred):
            def forward(self, x):
                self.latest = x.mean(-1)
                return super().forward(x)

        module = Remembering(24).to(self.device)
        self.assertEqual(list(torch_native.fuse_model(module).modules), [""])
        self.assertFalse(hasattr(module, "latest"))
        for x in (self.x, -self.x):
            module(x)
            torch.testing.assert_close(module.latest, x.mean(-1))

    def test_copies_are_fused_and_have_their_own_parameters(self):
        torch_native.fuse_model(self.model)
        copies = copy.deepcopy(self.model), pickle.loads(pickle.dumps(self.model))
        nn.init.zeros_(self.model[1].gain)
        for each in copies:
            self.assert_fused_and_like(each, self.stock, self.x)

    def test_hooks_run_and_like_modules_share_a_trace(self):
        calls = []
        self.model[1].register_forward_hook(lambda module, args, output: calls.append(output.shape))
        torch_native.fuse_model(self.model)
        models._fused.cache_clear()
        with mock.patch.object(fused, "capture", side_effect=fused.capture) as tracing:
            self.model(self.x)
        self.assertEqual((calls, tracing.call_count), ([self.x.shape], 1))

    def test_a_causal_model_has_its_loss_and_gradients(self):
        stock = build(1, 128, self.device).float()
        model, tokens = copy.deepcopy(stock), torch.randint(1000, (2, 5), device=self.device)
        fusion = torch_native.fuse_model(model)
        self.assertEqual(
            str(fusion).split(), ["fused:", "5", "Qwen3RMSNorm", "1", "the", "loss", "of", "Qwen3ForCausalLM"]
        )
        for options in ({}, {"num_items_in_batch": torch.tensor(3)}):
            losses = [each(tokens, labels=tokens, use_cache=False, **options).loss for each in (model, stock)]
            gradients = [
                torch.autograd.grad(loss, [*each.parameters()])
                for loss, each in zip(losses, (model, stock), strict=True)
            ]
            torch.testing.assert_close([losses[0], gradients[0]], [losses[1], gradients[1]], rtol=1e-3, atol=1e-5)
        fusion.undo()
        self.assertIs(model.loss_function, stock.loss_function)

    def test_only_a_next_token_loss_is_replaced(self):
        sizes = {"vocab_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 32}
        for model, losses in (
            (transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)), 1),
            (transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)), 0),
            (transformers.Qwen3ForSequenceClassification(transformers.Qwen3Config(**sizes, num_key_value_heads=1)), 0),
        ):
            self.assertEqual(len(torch_native.fuse_model(model).losses), losses, type(model))


def norm_classes():
    """Those of transformers that are made from a width alone, and take rows of it."""
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        for name in re.findall(r"(?m)^class (\w+(?:RMS|Layer)Norm)\(nn\.Module\)", path.read_text()):
            try:
                kind = getattr(importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}"), name)
                module = kind(64).bfloat16()
                module(torch.ones(3, 5, 64, dtype=torch.bfloat16))
            except Exception:
                continue
            if len(inspect.signature(kind.forward).parameters) == 2:
                yield module


class NormsOfTransformers(FuseTest):
    def test_nearly_all_fuse_and_match(self):
        modules, x = list(norm_classes()), self.random(3, 5, 64, dtype=torch.bfloat16)
        left = []
        for module in modules:
            values = [self.random(*each.shape, dtype=each.dtype) for each in module.parameters()]
            names = [name for name, _ in module.named_parameters()]

            def call(x, *values, module=module, names=names):
                return torch.func.functional_call(module, dict(zip(names, values, strict=True)), x)

            expected = both_ways(call, x, *values)
            if not torch_native.fuse_model(module).modules:
                left.append(type(module).__name__)
                continue
            try:
                actual = both_ways(call, x, *values)
            except torch_native.StrictError:
                left.append(type(module).__name__)
                continue
            with self.subTest(type(module).__name__):
                torch.testing.assert_close(actual, expected, rtol=2e-2, atol=5e-2)
        print(len(modules), "norm classes; not fused:", left)
        self.assertGreater(len(modules), 100)
        self.assertLess(len(left), 0.05 * len(modules))
