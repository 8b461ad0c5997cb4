"""`fuse_model`: what it fuses, what it says of that, and how many traces it takes."""

import copy
import importlib
import inspect
import re
from pathlib import Path
from unittest import mock

import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_native
from examples.transformer import build
from tests import zoo
from tests.small_models import Layer, ModelTest, Stack, step
from tests.support import also_on_gpu
from tests.torch.test_fuse import FuseTest, both_ways
from torch_native.dispatch import foretelling
from torch_native.fusion import backend, compiling
from torch_native.fusion.linear_loss import Layer as OutputLayer
from torch_native.fusion.pending_logits import PendingLogits
from torch_native.runtime import compile_client, kernel_cache

ALONE = "left alone, since fusing would save no kernel"


@also_on_gpu
class Blocks(ModelTest):
    def test_each_layer_is_a_block_and_all_share_a_trace(self):
        fusion = torch_native.fuse_model(self.model)
        self.assertEqual(list(fusion.modules), ["layers.0", "layers.1"])
        self.assertIn("has not been called yet", str(fusion))
        self.assert_fused_and_like(self.model, self.stock)
        self.assertEqual(self.traces.call_count, 1)
        self.assertEqual(
            [line.strip() for line in str(fusion).splitlines()],
            ["2  Layer", "fused: mean, sub, add, mul", "fused: silu, mul", f"{ALONE}: add"],
        )

    def test_it_can_be_repeated_and_undone(self):
        first, second = (torch_native.fuse_model(self.model) for _ in range(2))
        self.assertEqual(first.modules, second.modules)
        self.assert_fused_and_like(self.model, self.stock)
        second.undo()
        self.assertEqual(str(second), "nothing was fused")
        self.assertEqual(self.islands_in(lambda: self.model(self.x)), 0)
        for ours, theirs in zip(self.model.modules(), self.stock.modules(), strict=True):
            self.assertEqual(vars(ours).keys(), vars(theirs).keys())

    def test_a_size_takes_a_trace_when_it_first_changes(self):
        torch_native.fuse_model(self.model)
        for length in (5, 6, 7, 11):
            self.x = self.random(3, length, 24)
            self.assert_fused_and_like(self.model, self.stock)
        self.assertEqual(self.traces.call_count, 2)

    def test_layers_with_their_own_rates_of_stochastic_depth_share_a_trace(self):
        class Dropping(Layer):
            def forward(self, x):
                kept = x.new_empty((len(x), 1, 1)).bernoulli_(1 - self.rate).div_(1 - self.rate)
                return x + kept * super().forward(x.tanh())

        self.model.layers = nn.ModuleList([Dropping().to(self.device) for _ in range(5)])
        for number, layer in enumerate(self.model.layers):
            layer.rate = 0.1 + 0.2 * number
        stock = copy.deepcopy(self.model)
        torch_native.fuse_model(self.model)
        outcomes = []
        for model in (self.model, stock):
            torch.manual_seed(0)
            outcomes.append(step(model, self.random(16, 5, 24)))
        torch.testing.assert_close(*outcomes, rtol=1e-3, atol=1e-3)
        self.assertEqual(self.traces.call_count, 2)

    def test_blocks_share_the_islands_that_they_have_in_common(self):
        class Varying(nn.Module):
            def __init__(self, width):
                super().__init__()
                self.up, self.down = nn.Linear(24, width), nn.Linear(width, 24, bias=False)

            def forward(self, x):
                return self.down(self.up(x.tanh() * 2).exp() * 2)

        self.model.layers = nn.ModuleList([Varying(8), Varying(16)]).to(self.device)
        stock = copy.deepcopy(self.model)
        torch_native.fuse_model(self.model)
        with mock.patch.object(backend, "trace", side_effect=backend.trace) as traces:
            torch.testing.assert_close(step(self.model, self.x), step(stock, self.x), rtol=1e-4, atol=1e-4)
        self.assertEqual(traces.call_count, 3)

    def test_idle_cores_get_both_passes_of_all_its_islands_before_the_first_runs(self):
        queued = set()
        self.enterContext(mock.patch.object(compile_client, "idle_workers", lambda: 0 if runs.called else 1))
        self.enterContext(mock.patch.object(foretelling, "_is_compiled", lambda executable: False))
        self.enterContext(mock.patch.object(foretelling, "nearby_kernels", lambda *unused: {}))
        self.enterContext(mock.patch.object(kernel_cache, "compile_when_idle", lambda ranks, _: queued.update(ranks)))
        runs = self.watch_runs()
        torch_native.fuse_model(self.model)
        step(self.model, self.x)
        self.assertEqual(queued, {launch.config for run in runs.call_args_list for launch in run.args[0].plan.launches})

    def test_what_would_save_no_kernel_is_left_alone(self):
        class Joining(nn.Module):
            def forward(self, x):
                return torch.cat([x, x[..., :3], x[..., :5]], -1).relu()

        plain = nn.Sequential(
            nn.LayerNorm(24), nn.Dropout(0.0), nn.Linear(24, 24, False), nn.GELU(), nn.Dropout().eval()
        )
        for model, names in ((plain.to(self.device), "layer_norm, gelu"), (Joining(), "cat, relu")):
            fusion = torch_native.fuse_model(model)
            self.assertEqual(self.islands_in(lambda model=model: model(self.x)), 0)
            self.assertIn(f"{ALONE}: {names}", str(fusion))

    def test_autocasts_casts_are_made_by_the_island_before_them(self):
        fusion = torch_native.fuse_model(self.model)
        with torch.autocast(self.device, torch.bfloat16):
            self.assertEqual(self.islands_in(lambda: self.model(self.x)), 6)
            results = [each(self.x) for each in (self.model, self.stock)]
        self.assertIn("fused: mean, sub, add, mul, autocast", str(fusion))
        self.assertNotIn("autocast", str(fusion).splitlines()[-1])
        gradients = [
            torch.autograd.grad(y.sum(), each.parameters()) for y, each in zip(results, self.both, strict=True)
        ]
        torch.testing.assert_close([results[0], gradients[0]], [results[1], gradients[1]], rtol=2e-2, atol=2e-2)

    def test_a_batch_norms_counter_does_not_part_it_from_the_skip(self):
        class Residual(nn.Module):
            def __init__(self):
                super().__init__()
                self.norms = nn.ModuleList([nn.BatchNorm1d(5), nn.BatchNorm1d(5)])

            def forward(self, x):
                return (self.norms[0](x) + self.norms[1](x.flip(1))).relu()

        stock = Residual().to(self.device)
        fusion = torch_native.fuse_model(model := copy.deepcopy(stock))
        self.assertEqual(self.islands_in(lambda: model(self.x)), 1)
        self.assertNotIn(ALONE, str(fusion))
        stock(self.x)
        torch.testing.assert_close(model.state_dict(), stock.state_dict())

    def test_the_parts_of_a_block_that_cannot_be_captured_get_their_turn(self):
        class Branching(Layer):
            def forward(self, x):
                return super().forward(x) if x.isfinite().all() else x

        stock = Stack(Branching).to(self.device)
        fusion = torch_native.fuse_model(model := copy.deepcopy(stock))
        self.assert_fused_and_like(model, stock)
        self.assertRegex(str(fusion), r"Branching\s+runs as written because Dynamo.*\s+2  Centred\s+fused: mean")
        self.assertEqual(self.traces.call_count, 2)

    def test_strict_mode_objects_to_a_leaf_that_runs_as_written(self):
        class Branching(nn.Module):
            def forward(self, x):
                return x if x.isfinite().all() else -x

        torch_native.fuse_model(model := Branching())
        self.assertRaises(torch_native.StrictError, model, self.x)

    def test_a_bad_input_gets_torchs_error_and_spoils_nothing(self):
        torch_native.fuse_model(self.model)
        with self.assertRaisesRegex(RuntimeError, "must match the size"):
            self.model(self.random(3, 5, 7))
        self.assertEqual(self.islands_in(lambda: self.model(self.x)), 4)

    def test_windows_are_not_traced_for_every_size_of_image(self):
        class Windows(nn.Module):
            def forward(self, x):
                batch, height, width, channels = x.shape
                return x.view(batch, height // 2, 2, width // 2, 2, channels).transpose(2, 3).relu() + 1

        torch_native.fuse_model(model := Windows())
        for shape, islands in (((2, 4, 4, 8), 1), ((3, 4, 4, 8), 1), ((3, 6, 8, 8), 0)):
            self.assertEqual(self.islands_in(lambda shape=shape: model(self.random(*shape))), islands)

    def test_a_row_has_the_same_bits_in_any_batch(self):
        norm = self.model.layers[0].norm
        torch_native.fuse_model(norm)
        x = self.random(300, 24)
        for rows in (1, 2, 37):
            self.assert_same_bits(norm(x[:rows]).detach(), norm(x)[:rows].detach())


@also_on_gpu
class Transformers(ModelTest):
    def test_decoding_takes_no_trace_for_each_layer(self):
        stock = build(4, 128, self.device, vocabulary=64).float().eval()
        fusion = torch_native.fuse_model(model := copy.deepcopy(stock))
        prompt = torch.randint(64, (1, 3), device=self.device)
        options = {"do_sample": False, "min_new_tokens": 4, "max_new_tokens": 4, "pad_token_id": 0}
        options |= {"return_dict_in_generate": True, "output_logits": True}
        ours, theirs = (each.generate(prompt, **options) for each in (model, stock))
        torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-4, atol=1e-4)
        self.assertIs(type(ours.past_key_values.layers), list)
        self.assertRegex(str(fusion), r"4  Qwen3DecoderLayer\s+fused")
        traced = [type(call.args[1][0]).__name__ for call in self.traces.call_args_list]
        self.assertEqual(traced.count("Qwen3DecoderLayer"), 3)  # the prompt, a token, and a cache of any length

    def test_a_layer_may_read_another_layers_cache(self):
        class Reading(nn.Module):
            def __init__(self, index):
                super().__init__()
                self.layer_idx = index

            def forward(self, x, cache):
                cache.update(x, x, self.layer_idx)
                return (x + cache.layers[0].keys).relu()

        layers = nn.ModuleList(map(Reading, range(3)))
        torch_native.fuse_model(layers)
        cache = transformers.DynamicCache(config=transformers.LlamaConfig(num_hidden_layers=3))
        inputs = self.random(3, 1, 2, 4, 8)
        for layer, x in zip(layers, inputs, strict=True):
            self.assert_same_bits(layer(x, cache), (x + inputs[0]).relu())
        self.assert_same_bits(torch.stack([each.keys for each in cache.layers]), inputs)

    def test_norms_that_are_written_in_other_ways(self):
        modules = {
            "olmo.OlmoLayerNorm": "fused: to, layer_norm",
            "nemotron.NemotronLayerNorm1P": "fused: add, layer_norm",
            "qwen3_next.Qwen3NextRMSNormGated": "fused: to, pow, mean",
            "convnextv2.ConvNextV2GRN": "fused: linalg_vector_norm, mean",
        }
        x = self.random(2, 3, 4, 16, dtype=torch.bfloat16)
        for name, line in modules.items():
            family, kind = name.split(".")
            module = getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), kind)(16)
            arguments = [x, -x] if "Gated" in kind else [x]
            expected = module.to(x)(*arguments)
            fusion = torch_native.fuse_model(module)
            torch.testing.assert_close(module(*arguments), expected)
            self.assertIn(line, str(fusion))

    def test_only_a_next_token_loss_is_replaced(self):
        sizes = {"vocab_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 32}
        for model, losses in (
            (transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)), 1),
            (transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)), 0),
            (transformers.Qwen3ForSequenceClassification(transformers.Qwen3Config(**sizes, num_key_value_heads=1)), 0),
        ):
            self.assertEqual(len(torch_native.fuse_model(model).losses), losses, type(model))

    def test_a_causal_model_has_its_loss_and_gradients(self):
        stock = build(1, 128, self.device, vocabulary=101).float().train()
        tokens = torch.randint(101, (2, 5), device=self.device)
        for logits in (True, False):
            fusion = torch_native.fuse_model(model := copy.deepcopy(stock), logits=logits)
            self.assertTrue(str(fusion).endswith("the loss of Qwen3ForCausalLM" + ", without logits" * (not logits)))
            for options in ({}, {"num_items_in_batch": torch.tensor(3)}):
                outputs = self.assert_same_step(model, stock, tokens, **options)
                self.assertEqual(outputs.logits is not None, logits)
            fusion.undo()
            self.assertIs(model.loss_function, stock.loss_function)
            self.assertIsNotNone(model(tokens, labels=tokens).logits)

    def test_without_logits_a_scale_or_a_softcap_still_holds(self):
        tokens = torch.randint(3, 101, (2, 5), device=self.device)
        for name, setting in (("gemma2", "final_logit_softcapping"), ("granite", "logits_scaling")):
            stock = zoo.build(name).to(self.device)
            stock.training = True
            setattr(stock.config, setting, 0.25)
            model = copy.deepcopy(stock)
            torch_native.fuse_model(model, logits=False)
            torch_native.fuse_model(model.model).undo()  # the layers are beside the point
            with mock.patch.object(PendingLogits, "_compute", side_effect=AssertionError):
                self.assert_same_step(model, stock, tokens)

    def test_logits_are_returned_whenever_they_may_be_wanted(self):
        stock = build(1, 128, self.device, vocabulary=101).float().train()
        fusion = torch_native.fuse_model(model := copy.deepcopy(stock), logits=False)
        torch_native.fuse_model(model.model).undo()
        tokens = torch.randint(101, (2, 5), device=self.device)
        self.assertIs(type(model(tokens).logits), torch.Tensor)
        self.assertIs(type(model.eval()(tokens, labels=tokens).logits), torch.Tensor)
        model.train().lm_head.register_forward_hook(lambda module, args, logits: logits)
        self.assertIsNotNone(self.assert_same_step(model, stock, tokens).logits)
        self.assertIn("with logits", str(fusion))
        self.assertRaises(ValueError, torch_native.fuse_model, self.model, logits=False)

    def test_pending_logits_are_computed_for_any_other_use(self):
        x, weight = self.random(2, 3, 8), self.random(5, 8)
        pending = PendingLogits.of(OutputLayer(x, weight, None)) / 2
        self.assertIsNone(pending.computed)
        self.assertEqual((pending.shape, pending.dtype, pending.size(-1)), ((2, 3, 5), torch.float32, 5))
        pending[..., 0] = 1
        torch.testing.assert_close(pending * 2, (x @ weight.T).index_fill(2, self.tensor([0]), 2))

    def assert_same_step(self, model, stock, tokens, **options):
        outputs = [each(tokens, labels=tokens, use_cache=False, **options) for each in (model, stock)]
        found = [
            (output.loss, torch.autograd.grad(output.loss, [*each.parameters()]))
            for output, each in zip(outputs, (model, stock), strict=True)
        ]
        torch.testing.assert_close(*found, rtol=1e-3, atol=1e-5)
        return outputs[0]


@also_on_gpu
class AsABackend(ModelTest):
    def setUp(self):
        super().setUp()
        self.addCleanup(torch.compiler.reset)

    def test_layers_share_their_islands(self):
        compiled = torch.compile(self.model, backend=compiling.torch_native, fullgraph=True)
        with mock.patch.object(backend, "trace", side_effect=backend.trace) as tracing:
            self.assertEqual(self.islands_in(lambda: compiled(self.x)), 4)
        self.assertEqual(tracing.call_count, 3)  # the second norm also has the first layer's addition
        for length in (5, 6, 7):
            self.x = self.random(3, length, 24)
            self.assert_fused_and_like(compiled, self.stock)

    def test_a_checkpoint_is_fused_and_runs_again(self):
        def function(x):
            for layer in self.model.layers:
                x = checkpoint(layer, x, use_reentrant=False)
            return x

        compiled = torch.compile(function, backend=compiling.torch_native, fullgraph=True)
        for length in (5, 6):
            x = self.random(3, length, 24)
            self.assertEqual(self.islands_in(lambda x=x: both_ways(compiled, x)), 8)
            torch.testing.assert_close(both_ways(compiled, x), both_ways(self.stock, x), rtol=1e-4, atol=1e-4)

    def test_islands_that_differ_in_a_number_a_mode_or_an_order_are_not_shared(self):
        def function(x, y):
            with torch.no_grad():
                results = [(x - y).mul(2) @ y.mT]
            for first, second, factor in ((x, y, 2), (x, y, 3), (y, x, 2), (x, x, 2), (x, y, 2)):
                results.append((first - second).mul(factor) @ results[-1].new_ones(24, 2))
            return tuple(results)

        arguments = self.x, self.random(3, 5, 24)
        compiled = torch.compile(function, backend=compiling.torch_native, fullgraph=True)
        torch.testing.assert_close(both_ways(compiled, *arguments), both_ways(function, *arguments))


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
            self.assertTrue(torch_native.fuse_model(module).modules)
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
