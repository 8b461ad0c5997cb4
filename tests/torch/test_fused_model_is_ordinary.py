"""Whatever can be done with a model can be done with a fused one."""

import copy
import gc
import io
import pickle
import tempfile
import threading
import warnings
import weakref
from pathlib import Path

import peft
import torch
import transformers
from accelerate import hooks
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_native
from tests import zoo
from tests.small_models import Centred, ModelTest, step
from tests.support import also_on_gpu


@also_on_gpu
class Ordinary(ModelTest):
    def setUp(self):
        super().setUp()
        self.fusion = torch_native.fuse_model(self.model)

    def test_it_keeps_its_classes_and_its_state_dict(self):
        self.assertEqual(repr(self.model), repr(self.stock))
        self.assertEqual([*map(type, self.model.modules())], [*map(type, self.stock.modules())])
        self.assertEqual(list(self.model.state_dict()), list(self.stock.state_dict()))

    def test_attributes_modes_parameters_and_dtypes_may_change(self):
        self.model(self.x)
        for change in (
            lambda layer: setattr(layer.norm, "offset", 3.0),
            lambda layer: layer.eval(),
            lambda layer: setattr(layer.norm, "gain", nn.Parameter(layer.norm.gain.detach() * 2)),
            lambda layer: setattr(layer, "norm", nn.Tanh()),
            lambda layer: setattr(layer.up, "forward", lambda x: x[..., :16]),
        ):
            for model in self.both:
                change(model.layers[1])
            self.assert_fused_and_like(*self.both)
        self.x = self.x.double()
        self.assert_fused_and_like(self.model.double(), self.stock.double())

    def test_fusing_runs_nothing_and_a_module_goes_on_keeping_its_state(self):
        class Remembering(Centred):
            def forward(self, x):
                self.seen.append(x.mean(-1))
                return super().forward(x)

        module = Remembering(24).to(self.device)
        module.seen = []
        torch_native.fuse_model(module)
        self.assertEqual(module.seen, [])
        self.assertEqual(self.islands_in(lambda: [module(self.x), module(-self.x)]), 2)
        torch.testing.assert_close(module.seen, [self.x.mean(-1), -self.x.mean(-1)])

    def test_deep_copies_and_pickles_are_fused_and_have_their_own_weights(self):
        self.model(self.x)
        copies = copy.deepcopy(self.model), pickle.loads(pickle.dumps(self.model))
        nn.init.zeros_(self.model.layers[0].norm.gain)
        for each in copies:
            self.assert_fused_and_like(each, self.stock)

    def test_shallow_copies_and_replicas_have_their_own_weights_and_mode(self):
        norm, wanted = self.model.layers[0].norm, self.stock.layers[1].norm.eval()
        norm(self.x)
        for twin in (copy.copy(norm), norm._replicate_for_data_parallel()):
            twin._parameters = {"gain": wanted.gain}
            twin.training = False
            self.assertEqual(self.islands_in(lambda twin=twin: twin(self.x)), 1)
            torch.testing.assert_close([twin(self.x), twin.forward(self.x)], [wanted(self.x)] * 2)

    def test_a_deleted_modules_weights_go_at_once(self):
        self.model(self.x)
        gc.collect()  # what Dynamo's trace has left
        gc.disable()
        self.addCleanup(gc.enable)
        self.model(self.x)
        weight = weakref.ref(self.model.layers[0].norm.gain)
        del self.fusion, self.model.layers[0]
        self.traces.reset_mock()
        self.assertIsNone(weight())

    def test_hooks_added_at_any_time_see_what_they_would(self):
        self.model(self.x)
        seen = {model: [] for model in self.both}
        for model, own in seen.items():
            first, second = model.layers
            first.register_forward_hook(lambda module, args, y, own=own: own.append(y.detach()))
            first.register_forward_pre_hook(lambda module, args: args[0] * 2)
            second.norm.register_full_backward_hook(lambda module, _, of_y, own=own: own.append(of_y[0]))
        self.assertEqual(self.islands_in(lambda: step(self.model, self.x)), 3)
        step(self.stock, self.x)
        torch.testing.assert_close(*seen.values())
        self.assertIn("its `norm` has a hook", str(self.fusion))

    def test_a_hook_on_all_modules_sees_each_call(self):
        self.model(self.x)
        seen = []
        with nn.modules.module.register_module_forward_hook(lambda module, args, y: seen.append(module)):
            self.model(self.x)
        self.assertEqual(len(seen), 11)
        self.assertEqual(self.islands_in(lambda: self.model(self.x)), 4)

    def test_accelerates_hooks_may_come_before_or_after_and_go(self):
        for is_first in (True, False):
            model = copy.deepcopy(self.stock)
            fusion = None if is_first else torch_native.fuse_model(model)
            for module in model.modules():
                hooks.add_hook_to_module(module, hooks.AlignDevicesHook(self.device))
            fusion = fusion or torch_native.fuse_model(model)
            self.assert_fused_and_like(model, self.stock)
            hooks.remove_hook_from_module(model, recurse=True)
            self.assertEqual(self.islands_in(lambda model=model: model(self.x)), 4)

    def test_undo_leaves_a_later_hook_of_accelerates(self):
        class Doubling(hooks.ModelHook):
            def post_forward(self, module, output):
                return 2 * output

        for model in self.both:
            hooks.add_hook_to_module(model.layers[0], Doubling())
        self.assertEqual(self.islands_in(lambda: self.model(self.x)), 4)
        self.fusion.undo()
        self.assertEqual(self.islands_in(lambda: self.model(self.x)), 0)
        self.assert_same_bits(self.model(self.x).detach(), self.stock(self.x).detach())

    def test_torchs_compilers_see_the_model_as_written(self):
        self.addCleanup(torch.compiler.reset)
        self.enterContext(warnings.catch_warnings(action="ignore"))
        self.model(self.x)
        makers = [
            lambda: torch.compile(self.model, backend="eager", fullgraph=True),
            lambda: torch.export.export(self.model, (self.x,)).module(),
            lambda: torch.export.export(self.model, (self.x,), strict=True).module(),
            lambda: torch.fx.symbolic_trace(self.model),
        ]
        if hasattr(torch.jit, "script"):  # before torch 2.16
            makers.append(lambda: torch.jit.script(self.model))
        for make in makers:
            self.launches = 0
            self.assert_same_bits(make()(self.x).detach(), self.stock(self.x).detach())
            self.assertEqual(self.launches, 0)

    def test_checkpoints(self):
        for is_reentrant in (True, False):
            x = self.x.clone().requires_grad_()
            checkpoint(self.model, x, use_reentrant=is_reentrant).square().mean().backward()
            torch.testing.assert_close(x.grad, step(self.stock, self.x)[1])
        self.assertEqual(self.launches, 16)

    def test_a_hook_may_go_between_the_two_runs_of_a_checkpoint(self):
        x = self.x.clone().requires_grad_()
        with self.model.layers[0].gate.register_forward_hook(lambda *arguments: None):
            y = checkpoint(self.model, x, use_reentrant=False)
        y.square().mean().backward()
        torch.testing.assert_close(x.grad, step(self.stock, self.x)[1])

    def test_threads(self):
        results = [None] * 3

        def work(number):
            results[number] = self.model(self.x * number)

        threads = [threading.Thread(target=work, args=(number,)) for number in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        torch.testing.assert_close(results, [self.stock(self.x * number) for number in range(3)], rtol=1e-4, atol=1e-4)

    def test_a_pickle_of_the_first_release_loads(self):
        stored = Path(__file__).with_name("fused_model_0.1.0.pt").read_bytes()
        model = torch.load(io.BytesIO(stored), self.device, weights_only=False)
        stock = nn.Sequential(nn.Linear(24, 4), nn.RMSNorm(4)).to(self.device)
        stock.load_state_dict(model.state_dict())
        torch.testing.assert_close(step(model, self.x), step(stock, self.x))
        self.assertEqual(list(torch_native.fuse_model(model).modules), ["1"])
        self.assertNotIn("forward", vars(model[1]))


@also_on_gpu
class WithOtherLibraries(ModelTest):
    def setUp(self):
        super().setUp()
        self.enterContext(warnings.catch_warnings(action="ignore"))
        self.stock = zoo.build("llama").to(self.device).train()
        self.model = copy.deepcopy(self.stock)
        self.tokens = torch.randint(3, 101, (2, 5), device=self.device)

    def loss_and_gradients(self, model):
        outputs = model(input_ids=self.tokens, labels=self.tokens)
        return outputs.loss, torch.autograd.grad(
            outputs.loss, [each for each in model.parameters() if each.requires_grad]
        )

    def test_peft_in_either_order(self):
        def adapted(model):
            torch.manual_seed(0)
            config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
            return peft.get_peft_model(model, config)

        expected = self.loss_and_gradients(adapted(copy.deepcopy(self.stock)))
        first = torch_native.fuse_model(self.model, logits=False)
        self.model(self.tokens)
        later = torch_native.fuse_model(other := adapted(self.stock), logits=False)
        for fusion, model in ((first, adapted(self.model)), (later, other)):
            torch.testing.assert_close(self.loss_and_gradients(model), expected, rtol=1e-3, atol=1e-5)
            self.assertRegex(str(fusion), r"2  LlamaDecoderLayer\s+fused")
        self.assertIsNone(other(input_ids=self.tokens, labels=self.tokens).logits)

    def test_gradient_checkpointing(self):
        torch_native.fuse_model(self.model, logits=False)
        self.model.gradient_checkpointing_enable()
        found = self.loss_and_gradients(self.model)
        self.assertGreater(self.launches, 16)
        torch.testing.assert_close(found, self.loss_and_gradients(self.stock), rtol=1e-3, atol=1e-5)

    def test_torch_compile_makes_one_graph(self):
        self.addCleanup(torch.compiler.reset)
        torch_native.fuse_model(self.model, logits=False)
        compiled = torch.compile(self.model, backend="aot_eager", fullgraph=True)
        torch.testing.assert_close(*map(self.loss_and_gradients, (compiled, self.stock)), rtol=1e-3, atol=1e-5)

    def test_trainer(self):
        torch_native.fuse_model(self.model, logits=False)
        data = [{"input_ids": row, "labels": row} for row in self.tokens.cpu()]
        folder = self.enterContext(tempfile.TemporaryDirectory())
        options = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "report_to": [], "save_strategy": "no"}
        for model in (self.model, self.stock):
            arguments = transformers.TrainingArguments(folder, use_cpu=self.device == "cpu", **options)
            transformers.Trainer(model, arguments, train_dataset=data).train()
        self.assertTrue(self.launches)
        torch.testing.assert_close(self.model.state_dict(), self.stock.state_dict(), rtol=1e-3, atol=1e-5)
