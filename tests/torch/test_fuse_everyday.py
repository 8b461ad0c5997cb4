"""The everyday functions of the benchmark: each is one island, with the fewest passes and eager's precision."""

import warnings
from dataclasses import replace
from unittest import mock

import torch

import torch_native
from bench.harness.exact import both_ways, errors
from bench.suites import everyday
from bench.suites.case import tensors_of
from bench.suites.everyday_cases import Sizes, batch_norm_case, everyday_cases
from tests.support import TINY_CARD, OpTest, also_as_if_large, also_on_gpu
from torch_native import fuse
from torch_native.dispatch.cards import planning_with
from torch_native.fusion.lowering.calls import Schedule
from torch_native.hw_caps import H100
from torch_native.ir.row_programs import Kind
from torch_native.planning.tuning import HOPPER

SMALL = Sizes(
    hidden=(2, 9, 256),
    head=32,
    gated=(2, 3, 40),
    expanded=(2, 19, 48),
    narrow=(2, 25, 24),
    patches=(3, 21, 40),
    latents=(2, 16, 8, 8),
    features=(5, 16, 4, 6),
    stem=(3, 24, 4, 6),
    logits=(2, 14, 200),
    scores=(2, 3, 5, 24),
)
# The backward pass of the first also stores a slice's zeros. That of the second finishes a gate's gradient.
TWO_KERNELS = ("next_token_log_probabilities", "excitation_gate, channels_last")


def with_a_test_for_each_case(suite):
    for case in everyday_cases(SMALL):
        setattr(suite, f"test_{case.name.replace(', ', '_')}", lambda self, case=case: self.check_kernels(case))
    return suite


@also_as_if_large
@also_on_gpu
@with_a_test_for_each_case
class Everyday(OpTest):
    def check_kernels(self, case):
        if self.device == "cpu" and case.function is everyday.dropout_add_layer_norm:
            self.skipTest("Hopper+ required")
        plans = self.enterContext(mock.patch.object(Schedule, "_plan", autospec=True, side_effect=Schedule._plan))
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*fused because")
            self.check(case, fuse(case.function))
        schedules = dict.fromkeys(call.args[0] for call in plans.call_args_list)
        wanted = [1] if "float8" in case.name else [1, 2 if case.name in TWO_KERNELS else 1]
        self.assertEqual([len(each.kernels) for each in schedules], wanted)

    def check(self, case, fused):
        arguments = [each.make(self.device) for each in case.arguments]
        tangents = [torch.randn_like(each) for each in tensors_of(case.function(*arguments)) if each.requires_grad]
        outcomes = [both_ways(each, tangents, arguments) for each in (fused, case.function)]
        for actual, expected in zip(*outcomes, strict=True):
            self.assert_same_kind(actual, expected)
        for of_eager, of_ours in zip(*errors([case.function, fused], tangents, arguments), strict=True):
            self.assertLessEqual(of_ours, 2 * of_eager + 2**-22)


@also_on_gpu
class Traffic(OpTest):
    def saved_by(self, function, *arguments):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
            results = fuse(function)(*[each.requires_grad_() for each in arguments])
        return results, [each.data_ptr() for each in saved if each.numel() == arguments[0].numel()]

    def test_a_sum_is_saved_in_the_place_of_its_terms_and_they_share_a_gradient(self):
        x, residual, weight = self.random(5, 24), self.random(5, 24), self.random(24)
        (y, h), saved = self.saved_by(everyday.add_rms_norm, x, residual, weight)
        self.assertEqual(saved, [h.data_ptr()])
        first, second = torch.autograd.grad(y, [x, residual], self.random(5, 24))
        self.assertEqual(first.data_ptr(), second.data_ptr())

    def test_a_saved_result_may_be_written_to_and_has_a_second_derivative(self):
        def penalty(function, x, residual, weight):
            y, h = function(x, residual, weight)
            h += 1
            gradients = torch.autograd.grad((y * h).sum(), [x, weight], create_graph=True)
            return torch.autograd.grad(sum(each.square().sum() for each in gradients), [x, residual, weight])

        arguments = [self.random(*shape, dtype=torch.float16).requires_grad_() for shape in ((3, 8), (3, 8), (8,))]
        expected = penalty(everyday.add_rms_norm, *arguments)
        fused = fuse(everyday.add_rms_norm)
        with mock.patch("torch_native.fusion.passes._FORWARD.call", side_effect=self.in_python):
            torch.testing.assert_close(penalty(fused, *arguments), expected, rtol=0.02, atol=0.2)
        torch.testing.assert_close(penalty(fused, *arguments), expected, rtol=0.02, atol=0.2)

    def in_python(self, args, kwargs):
        """As before the extension is built."""
        entry = torch_native.fusion.passes._FORWARD
        return entry._run(entry.decide(args, kwargs), args)

    def test_a_reduction_over_a_few_parts_reads_the_terms_of_a_saved_sum(self):
        def maxout(x, y):
            total = x + y
            return total, torch.stack(total.chunk(2, -1)).amax(0)

        arguments = [self.random(3, 16).requires_grad_() for _ in range(2)]
        tangents = self.random(3, 16), self.random(3, 8)
        torch.testing.assert_close(*[both_ways(each, tangents, arguments) for each in (fuse(maxout), maxout)])

    def test_what_the_gradients_do_not_need_is_not_saved(self):
        x, branch, gate = self.random(2, 5, 24), self.random(2, 5, 24), self.random(2, 24)
        y, saved = self.saved_by(everyday.gated_residual, x, branch, gate)
        self.assertEqual(saved, [branch.data_ptr()])
        tangent = self.random(2, 5, 24)
        self.assertEqual(torch.autograd.grad(y, x, tangent, retain_graph=True)[0].data_ptr(), tangent.data_ptr())
        (of_gate,) = torch.autograd.grad(y, gate, tangent, create_graph=True)
        torch.testing.assert_close(torch.autograd.grad(of_gate.sum(), branch)[0], tangent)

    def test_a_broadcast_gradient_takes_no_full_size_memory(self):
        runs = self.watch_runs()
        arguments = self.random(3, 700, 64), self.random(3, 64), self.random(3, 64)
        y = fuse(everyday.adaptive_layer_norm)(*[each.requires_grad_() for each in arguments])
        y.backward(torch.ones_like(y))
        backward = runs.call_args.args[0]
        self.assertEqual(sorted(each.shape for each in backward.allocations), [(3, 64), (3, 64), (3, 700, 64)])
        self.assertLess(sum(backward.plan.scratch), y.nbytes // 2)

    def test_a_thread_of_an_elementwise_pass_sums_one_vector_of_several_rows(self):
        def gated(x, gate, bias):
            return (x + bias).tanh() * gate

        runs = self.watch_runs()
        for rows, width in ((2, 12), (3, 264), (49, 4), (49, 144), (70, 1100)):
            with self.subTest(rows=rows, width=width), planning_with(TINY_CARD):
                arguments = [
                    self.random(*shape).requires_grad_() for shape in ((3, rows, width), (3, 1, width), [width])
                ]
                tangents = [self.random(3, rows, width)]
                actual = both_ways(fuse(gated), tangents, arguments)
                torch.testing.assert_close(actual, both_ways(gated, tangents, arguments), rtol=1e-4, atol=1e-4)
                config = runs.call_args.args[0].plan.launches[0].config
                self.assertEqual((config.depth, config.strip, config.repeat), (1, 1, 2))

    def test_each_sample_has_its_own_scale_in_a_streamed_launch(self):
        def function(x, scale):
            return (x * scale.unsqueeze(1)).softmax(-1)

        arguments = [self.random(*shape).requires_grad_() for shape in ((2, 3, 5000), (2, 5000))]
        tangents = [self.random(2, 3, 5000)]
        shallow = replace(HOPPER.strips, fused_depth=1, fused_excess=0.1, most_words=0, summing_words=0)
        with planning_with(replace(H100, cluster_limit=1), replace(HOPPER, strips=shallow)):
            actual = both_ways(fuse(function), tangents, arguments)
        torch.testing.assert_close(actual, both_ways(function, tangents, arguments))

    def test_a_streamed_batch_norm_reads_the_gradient_that_it_has_stored(self):
        runs = self.watch_runs()
        case = batch_norm_case((9, 8, 32, 32), torch.channels_last, "")
        arguments = [each.make(self.device) for each in case.arguments]
        tangents = [torch.randn_like(arguments[0])]
        with planning_with(replace(H100, cluster_limit=1)):
            for of_eager, of_ours in zip(
                *errors([case.function, fuse(case.function)], tangents, arguments), strict=True
            ):
                self.assertLessEqual(of_ours, 2 * of_eager + 2**-22)
        first, _, last = (launch.config.program for launch in runs.call_args.args[0].plan.launches)
        self.assertEqual([sum(own.inputs[at].kind is Kind.FULL for at in own.loaded) for own in (first, last)], [3, 2])


@also_on_gpu
class Bits(OpTest):
    def test_a_row_has_the_same_in_any_batch(self):
        half = torch.bfloat16
        x = self.random(3, 6, 1152, dtype=half)
        by_sample = [self.random(3, 1152, dtype=half) for _ in range(2)]
        angles = [self.random(3, 6, 128, dtype=half) for _ in range(2)]
        weight = self.random(128, dtype=half)
        for function, others_for in (
            (everyday.adaptive_layer_norm, lambda batch, length: [each[:batch] for each in by_sample]),
            (everyday.head_norm_rotary_halves, lambda *sizes: [weight, *[a[: sizes[0], : sizes[1]] for a in angles]]),
            (everyday.normalize, lambda *sizes: []),
        ):
            fused = fuse(function)
            found = []
            for batch, length in ((3, 6), (1, 6), (2, 1), (1, 1)):
                arguments = [
                    each.detach().requires_grad_() for each in (x[:batch, :length], *others_for(batch, length))
                ]
                y = fused(*arguments)
                (gradient,) = torch.autograd.grad(y, arguments[0], y.detach())
                found.append((y.detach()[0, ..., 0, :], gradient[0, 0]))
            for other in found[1:]:
                torch.testing.assert_close(other, found[0], rtol=0, atol=0, msg=function.__name__)
