"""Direct calls of row programs under autograd, autocast, transforms and compilers."""

from unittest import mock

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import torch_native
from tests.row_support import ROW_OPS, RowTest, is_float, with_gradients
from tests.support import GpuTest, also_on_gpu
from torch_native.dispatch import native
from torch_native.dispatch.nodes import Differentiated


class Calling(torch.nn.Module):
    def __init__(self, function, rest):
        super().__init__()
        self.function, self.rest, self.__name__ = function, rest, function.__name__

    def forward(self, x):
        rest = [self.rest[0][: x.shape[0]]] if self.__name__ == "cross_entropy" else self.rest
        return self.function(x, *rest)


@also_on_gpu
class InsideTorch(RowTest):
    def calls(self, dtype=torch.float32, shape=(37, 49)):
        for name in ROW_OPS:
            x, *rest = self.arguments(name, self.random(*shape, dtype=dtype))
            yield name, x, *(Calling(getattr(library, name), rest) for library in (torch_native, functional))

    def test_first_and_second_derivatives_in_both_modes(self):
        for name in ROW_OPS:
            arguments = [
                each.requires_grad_() if is_float(each) else each
                for each in self.arguments(name, self.random(2, 4, dtype=torch.float64))
            ]
            function = getattr(torch_native, name)
            with self.subTest(name):
                self.assertTrue(torch.autograd.gradcheck(function, arguments, check_forward_ad=True, fast_mode=True))
                self.assertTrue(torch.autograd.gradgradcheck(function, arguments, fast_mode=True))

    def test_the_second_derivative_of_a_weighted_and_smoothed_loss_under_enable(self):
        x, weight = (
            self.random(3, 4, 2, dtype=torch.float64).requires_grad_(),
            self.random(4, dtype=torch.float64).abs(),
        )
        target = self.tensor([[0, 3], [-100, 1], [2, 2]])

        def derivatives():
            (first,) = torch.autograd.grad(
                functional.cross_entropy(x, target, weight, label_smoothing=0.3), x, create_graph=True
            )
            return first, torch.autograd.grad(first.square().sum(), x)

        expected = derivatives()
        with torch_native.enabled("cross_entropy"):
            torch.testing.assert_close(derivatives(), expected)

    def test_backward_writes_to_nothing_and_can_run_twice(self):
        for _, x, ours, _ in self.calls():
            y = ours(x.requires_grad_())
            gradient = torch.randn_like(y)
            before = [each.detach().clone() for each in (x, y, gradient)]
            self.assert_same_bits(*(torch.autograd.grad(y, x, gradient, retain_graph=True)[0] for _ in range(2)))
            torch.testing.assert_close([x, y, gradient], before, rtol=0, atol=0)

    def test_a_repeated_call_with_gradients_is_not_planned_again(self):
        for _, x, ours, _ in self.calls():
            with_gradients(ours, [x], {})  # autograd's thread may have no CUDA context before this
            expected = with_gradients(ours, [x], {})
            with self.only_replays():
                torch.testing.assert_close(with_gradients(ours, [x], {}), expected, rtol=0, atol=0)

    def test_both_passes_stay_in_cpp_also_at_a_new_size(self):
        loss = torch_native.enabled()(functional.cross_entropy)
        functions = {name: getattr(torch_native, name) for name in ROW_OPS}
        for name, function in (*functions.items(), ("cross_entropy", loss)):
            for rows in (10, 11):
                with_gradients(function, self.arguments(name, self.random(rows, 48)), {})
            arguments = self.arguments(name, self.random(9, 48))
            in_python = AssertionError("a pass ran in Python")
            with (
                self.subTest(name),
                self.only_replays(),
                mock.patch.object(Differentiated, "apply", side_effect=in_python),
            ):
                actual = with_gradients(function, arguments, {})
                torch.testing.assert_close(actual, with_gradients(getattr(functional, name), arguments, {}))

    def test_the_python_route_has_the_same_bits_and_saves_the_same(self):
        def outcome(function, x):
            saved = []
            with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
                return with_gradients(function, [x], {}), [each.detach() for each in saved]

        for _, x, ours, _ in self.calls():
            expected = outcome(ours, x)
            native.forget_records()
            with mock.patch("torch_native.dispatch.replay.record_of", return_value=None):
                torch.testing.assert_close(outcome(ours, x), expected, rtol=0, atol=0)

    def test_a_node_has_a_name_and_frees_what_it_saved(self):
        for name, x, ours, _ in self.calls():
            y = ours(x.requires_grad_())
            self.assertEqual(y.grad_fn.name(), f"torch_native::{name}_backward")
            y.sum().backward()
            self.assertRaisesRegex(RuntimeError, "a second time", y.sum().backward)

    def test_one_tensor_as_both_weight_and_bias(self):
        x = self.random(5, 48)
        weight = self.random(48).requires_grad_()
        for _ in range(2):
            results = [library.layer_norm(x, (48,), weight, weight) for library in (torch_native, functional)]
            torch.testing.assert_close(*[torch.autograd.grad(y.square().sum(), weight) for y in results])

    def test_compiled_autograd(self):
        for _, x, ours, _ in self.calls():
            for scale in (1, 2):
                leaf = (scale * x).requires_grad_()
                (expected,) = torch.autograd.grad(ours(leaf).square().sum(), leaf)
                loss = ours(leaf).square().sum()
                with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
                    loss.backward()
                torch.testing.assert_close(leaf.grad, expected)
            torch.compiler.reset()

    def test_checkpointing(self):
        for _, x, ours, _ in self.calls():
            actual = with_gradients(lambda x, ours=ours: checkpoint(ours, x, use_reentrant=False), [x], {})
            torch.testing.assert_close(actual, with_gradients(ours, [x], {}), rtol=0, atol=0)

    def test_transforms(self):
        for name, x, ours, theirs in self.calls():
            results = [
                torch.vmap(torch.func.grad(lambda x, f=f: f(x).square().sum()))(torch.stack([x, -x]))
                for f in (ours, theirs)
            ]
            with self.subTest(name):
                torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)

    def test_compiled_code_has_our_bits_both_ways(self):
        for name, x, ours, _ in self.calls():
            torch.compiler.reset()
            compiled = torch.compile(
                ours, fullgraph=True, dynamic=True, backend="inductor" if x.is_cuda else "aot_eager"
            )
            for rows in (x, x[:20]):
                with self.subTest(name):
                    torch.testing.assert_close(
                        with_gradients(compiled, [rows], {}), with_gradients(ours, [rows], {}), rtol=0, atol=0
                    )

    def test_torchs_functions_compile_under_enable(self):
        for _, x, _, theirs in self.calls():
            torch.compiler.reset()
            expected = with_gradients(theirs, [x], {})
            with torch_native.enabled():
                actual = with_gradients(torch.compile(theirs, fullgraph=True, backend="aot_eager"), [x], {})
            torch.testing.assert_close(actual, expected)

    def test_export(self):
        for _, x, ours, _ in self.calls():
            exported = torch.export.export(ours, (x,))
            self.assertIn("torch.ops.torch_native", exported.graph_module.code)
            self.assert_same_bits(exported.module()(x), ours(x))


class AutocastOnDevice(RowTest, GpuTest):
    def test_dtypes_and_values_are_torchs(self):
        for name in ROW_OPS:
            arguments = [self.random(37, 128, dtype=torch.bfloat16), *self.arguments(name, self.random(37, 128))[1:]]
            with self.subTest(name), torch.autocast("cuda", torch.bfloat16):
                expected = with_gradients(getattr(functional, name), arguments, {})
                actual = with_gradients(getattr(torch_native, name), arguments, {})
                torch.testing.assert_close(actual, expected, rtol=2e-2, atol=2e-2)
                with torch_native.enabled():
                    actual = with_gradients(getattr(functional, name), arguments, {})
                torch.testing.assert_close(actual, expected, rtol=2e-2, atol=2e-2)
