"""An island takes over the additions, sums and copies that autograd would run beside it."""

import warnings
from collections import Counter
from unittest import mock

import torch
from torch.nn import functional
from torch.profiler import ProfilerActivity, profile

import torch_native
from tests.support import also_on_gpu, meta
from tests.torch.test_fuse import FuseTest
from torch_native import fuse
from torch_native.dispatch import native
from torch_native.fusion import passes

half = torch.bfloat16


def residual(x, weight):
    return x + functional.layer_norm(x, x.shape[-1:]) @ weight


def three_users(x, weight):
    hidden = functional.rms_norm(x, x.shape[-1:], eps=1e-6)
    return hidden @ weight, hidden @ weight.tril(), hidden @ weight.triu()


def biased(x, weight, bias):
    return functional.gelu(functional.linear(x, weight, bias))


def heads(x, weight):
    q, k, v = (x @ weight).view(2, 5, 3, 2, 4).permute(2, 0, 3, 1, 4).unbind(0)
    return (q @ k.mT @ v).tanh()


class HandoverTest(FuseTest):
    def setUp(self):
        super().setUp()
        native.wait()
        self.x = self.random(2, 5, 8)
        self.weight = self.random(8, 8)
        self.bias = self.random(8)

    def ops_of_backward(self, function, *args):
        """The ops of ATen's that take a tensor of the size of the first argument, or a larger one."""
        results = function(*args)
        results = results if isinstance(results, tuple) else (results,)
        tangents = list(map(torch.ones_like, results))
        with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as run:
            torch.autograd.grad(results, [each for each in args if each.requires_grad], tangents)
        sizes = [(event.name, torch.Size(event.input_shapes[0]).numel()) for event in run.events() if takes_one(event)]
        return Counter(name.removeprefix("aten::").rstrip("_") for name, size in sizes if size >= args[0].numel())

    def assert_saves(self, op, count, function, *args):
        """On the first call and on a replayed one."""
        fused = fuse(function)
        for _ in range(2):
            self.assert_like_eager(fused, *args)
        leaves = [each.detach().requires_grad_() for each in args]
        self.assertEqual([self.ops_of_backward(each, *leaves)[op] for each in (function, fused)], [count, 0])


def takes_one(event):
    return event.input_shapes and all(isinstance(extent, int) for extent in event.input_shapes[0])


@also_on_gpu
class Aliases(HandoverTest):
    def test_a_norm_adds_the_gradient_of_the_skip_around_it(self):
        self.assert_saves("add", 1, residual, self.x, self.weight)

    def test_an_island_adds_the_gradients_of_its_results_users(self):
        def function(x, weight):
            hidden = x.tanh()
            return hidden @ weight, hidden @ weight.tril(), hidden @ weight.triu()

        self.assert_saves("add", 2, function, self.x, self.weight)

    def test_only_some_users_get_a_gradient(self):
        for used in ([0], [2], [1, 2]):
            gradients = []
            for function in (three_users, fuse(three_users)):
                x = self.x.detach().requires_grad_()
                results = function(x, self.weight)
                gradients += torch.autograd.grad(sum(results[at].square().sum() for at in used), x)
            torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)

    def test_a_result_that_is_returned_gets_its_whole_gradient(self):
        def function(x, weight):
            hidden = x.tanh()
            return hidden, hidden @ weight + hidden @ weight.tril()

        outcomes = [each(self.x.requires_grad_(), self.weight) for each in (function, fuse(function))]
        torch.testing.assert_close(*[torch.autograd.grad(y.sum(), hidden) for hidden, y in outcomes])

    def test_results_that_share_only_an_input_have_separate_backward_passes(self):
        function = fuse(lambda x, weight: (x.exp() @ weight, x @ weight))
        x = self.x.requires_grad_()
        for result in function(x, self.weight):
            result.sum().backward()
        torch.testing.assert_close(x.grad, self.weight.sum(1) * (x.exp() + 1))

    def test_a_write_to_the_input_is_noticed_through_its_alias(self):
        function = fuse(lambda x, weight: torch.bmm(((x * 2) @ weight).mT, x))
        for _ in range(2):
            x = self.x.requires_grad_().clone()
            y = function(x, self.weight)
            x.detach().zero_()
            self.assertRaisesRegex(RuntimeError, "modified by an inplace", y.sum().backward)

    def test_before_the_extension_is_built(self):
        entry = passes._FORWARD

        def in_python(args, kwargs):
            return entry._run(entry.decide(args, kwargs), args)

        with mock.patch.object(entry, "call", in_python):
            for function in (residual, three_users):
                self.assert_like_eager(function, self.x, self.weight)

    def test_explain_lists_no_alias(self):
        arguments = meta(64, 8).requires_grad_(), meta(8, 8)
        self.assertEqual(str(torch_native.explain(fuse(residual), *arguments)).count("[64, 8]"), 2)


@also_on_gpu
class Biases(HandoverTest):
    def test_the_island_after_a_linear_layer_sums_the_gradient_of_its_bias(self):
        self.assert_saves("sum", 1, biased, self.x, self.weight, self.bias)

    def test_after_addmm_and_a_view(self):
        def function(x, weight, bias):
            y = torch.addmm(bias, x.view(-1, 8), weight).view(x.shape)
            return functional.layer_norm(x + y, [8])

        self.assert_saves("sum", 1, function, self.x, self.weight, self.bias)

    def test_under_autocast_it_is_rounded_as_torchs_is(self):
        def gradient(function):
            with torch.autocast(self.device, half):
                y = function(self.x, self.weight.requires_grad_(), self.bias.requires_grad_())
            return torch.autograd.grad(y.sum(), self.bias)[0]

        ours = gradient(fuse(biased))
        torch.testing.assert_close(ours, gradient(biased), rtol=0.02, atol=0.02)
        self.assert_same_bits(ours, ours.to(half).float())

    def test_a_product_with_another_user_keeps_its_bias(self):
        def function(x, weight, bias):
            y = functional.linear(x, weight, bias)
            return y.tanh() @ weight + y @ weight, functional.linear(x, weight, bias).exp()

        def returning(x, weight, bias):
            y = functional.linear(x, weight, bias)
            return y, y.tanh()

        for each in (function, returning):
            self.assert_like_eager(each, self.x, self.weight, self.bias)

    def test_second_derivatives(self):
        def block(x, weight, bias):
            return (x * biased(x.tanh(), weight, bias),)

        def normed(x, weight, bias):
            y = x + functional.linear(x.tanh(), weight, bias)
            return y, functional.layer_norm(y, [8]) @ weight

        def second(function):
            leaves = [each.detach().requires_grad_() for each in (self.x, self.weight, self.bias)]
            first = torch.autograd.grad(function(*leaves)[-1].square().sum(), leaves, create_graph=True)
            return torch.autograd.grad(sum(each.square().sum() for each in first), leaves)

        for function in (block, normed):
            torch.testing.assert_close(second(fuse(function)), second(function), rtol=1e-3, atol=0.1)


@also_on_gpu
class Layouts(HandoverTest):
    def test_the_gradients_of_heads_are_stacked_in_the_order_of_their_product(self):
        self.assert_saves("clone", 1, heads, self.x, self.random(8, 24))

    def test_a_tensor_that_only_lends_its_dtype_does_not_end_its_island(self):
        def function(x, weight, bias):
            y = functional.linear(x, weight, bias).tanh()
            return y * y.new_empty((2, 1, 1)).bernoulli_(1.0)

        runs = self.watch_runs()
        with warnings.catch_warnings(action="ignore"):
            self.assert_like_eager(function, self.x, self.weight, self.bias)
        self.assertEqual(runs.call_count, 2)

    def test_a_convolution_gets_its_input_and_its_gradient_in_its_own_format(self):
        def function(x, weight):
            y = functional.conv2d(functional.group_norm(x, 2).relu(), weight)
            return y.contiguous() * 2

        x = self.random(2, 8, 4, 6).requires_grad_()
        weight = self.random(8, 8, 3, 3).to(memory_format=torch.channels_last)
        with torch.autocast(self.device, half):
            self.assert_like_eager(function, x.to(half), weight)
            y = fuse(function)(x, weight)
        ((convolution, _),) = y.grad_fn.next_functions
        gradients = []
        convolution.register_prehook(gradients.extend)
        seen = [convolution._saved_input]
        y.sum().backward()
        self.assertEqual([each.stride(1) for each in seen + gradients], [1, 1])
