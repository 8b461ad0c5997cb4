"""`fuse` splits a function into islands, runs the rest on torch between them, and says which calls those are."""

import os
import warnings
from contextlib import contextmanager
from unittest import mock

import torch
from torch import nn
from torch.nn import functional

import torch_native
from tests.support import also_on_gpu, meta
from tests.torch.test_fuse import FuseTest, both_ways
from torch_native import StrictError, fuse
from torch_native.fusion.passes import Passes
from torch_native.torch_private import unregister


def gated_mlp(x, gate, up, down):
    hidden = functional.silu(x @ gate) * (x @ up)
    return (hidden @ down + x).softmax(-1)


def routed(x):
    weights = x.softmax(-1)
    values, _ = weights.topk(2)
    return values / values.sum(-1, keepdim=True)


class IslandTest(FuseTest):
    def setUp(self):
        super().setUp()
        self.x = self.random(6, 8)
        self.launches = mock.Mock(side_effect=Passes.launch)
        self.enterContext(mock.patch.object(Passes, "launch", lambda *args: self.launches(*args)))

    @contextmanager
    def complaints(self):
        with warnings.catch_warnings(record=True, action="always") as caught:
            found = []
            yield found
        found += [str(each.message) for each in caught if "fused because" in str(each.message)]

    def assert_islands(self, count, function, *args, complaints=0):
        self.launches.reset_mock()
        with self.complaints() as found:
            self.assert_like_eager(function, *args)
        self.assertEqual((self.launches.call_count, len(found)), (count, complaints), found)
        return found


@also_on_gpu
class Splitting(IslandTest):
    def test_an_island_is_put_off_past_a_matrix_product(self):
        self.assert_islands(2, gated_mlp, self.x, self.random(8, 12), self.random(8, 12), self.random(12, 8))

    def test_an_op_with_no_kernel_is_named_with_its_line_and_is_no_error(self):
        (message,) = self.assert_islands(2, routed, self.x, complaints=1)
        line = routed.__code__.co_firstlineno + 2
        self.assertIn(f"`topk` at test_fuse_islands.py:{line} is not fused", message)
        self.assertIn("values, _ = weights.topk(2)", message)

    def test_strict_mode_objects_if_an_op_with_a_kernel_goes_to_torch(self):
        function = fuse(lambda x: (x * 2).to(torch.uint8).eq(-5).float() + 1)
        with warnings.catch_warnings(action="ignore"):
            self.assertRaisesRegex(StrictError, "`eq` at test_fuse_islands.py.*-5", function, self.x.abs())
            with mock.patch.dict(os.environ, TORCH_NATIVE_STRICT="0"):
                self.assert_same_bits(function(self.x.abs()), function.__wrapped__(self.x.abs()))

    def test_explain_lists_the_islands_and_what_is_between(self):
        text = str(torch_native.explain(fuse(routed), meta(64, 8)))
        self.assertRegex(
            text, r"(?s)takes x\n.*torch runs topk at .*has no kernel.*takes the result of.*TileRows.*TileRows"
        )

    def test_an_op_that_gives_another_dtype_than_on_fakes(self):
        def function(x, weight, bias):
            return functional.linear(x, weight, bias) * 2

        x = self.random(4, 3, 8, dtype=torch.bfloat16).transpose(0, 1)  # so torch adds the bias in place
        arguments = x, self.random(8, 8, dtype=torch.bfloat16), self.random(8)
        with mock.patch.dict(os.environ, TORCH_NATIVE_STRICT="0"), self.complaints():
            self.assert_same_bits(fuse(function)(*arguments), function(*arguments))

    def test_a_dim_that_meets_another_of_its_own_tensor(self):
        square = self.random(8, 8)
        self.assert_islands(1, lambda x: x + x.T, square)
        self.assert_islands(1, lambda x: (x[:, None] - x[None]).square().sum(-1), self.x)
        self.assert_islands(2, lambda x: x * x.sum(1), square)

    def test_a_product_is_made_contiguous_whatever_strides_its_fake_had(self):
        library = torch.library.Library("aten", "IMPL")
        self.addCleanup(unregister, library)
        with warnings.catch_warnings(action="ignore"):
            library.impl("mm", lambda x, y: torch.bmm(y.mT[None], x.mT[None])[0].mT, self.device.upper())

        def function(x):
            return (x @ x).contiguous().view(-1)

        x = self.random(4, 4)
        self.assertFalse((x @ x).is_contiguous())
        self.assert_same_bits(fuse(function)(x), function(x))

    def test_a_reshape_that_no_strides_describe(self):
        self.assert_islands(2, lambda x: (x.softmax(-1).view(8, 6) + 1).softmax(-1), self.x)

    def test_a_view_that_torch_needs_too_is_made_once_outside(self):
        def attention(qkv):
            q, k, v = qkv.chunk(3, -1)
            return (functional.normalize(q, dim=-1) @ functional.normalize(k, dim=-1).T).softmax(-1) @ v

        self.assert_islands(2, attention, self.random(6, 24))

    def test_modes_hold_for_torchs_steps_too(self):
        def function(x, weight):
            with torch.no_grad():
                scores = (x @ weight).exp()
            with torch.autocast(self.device, torch.bfloat16):
                return (x * scores) @ weight

        self.assert_islands(1, function, self.x, self.random(8, 8))


@also_on_gpu
class InPlace(IslandTest):
    def test_on_a_result_of_torchs(self):
        def function(x, weight):
            y = x @ weight
            before = y.exp()
            y += x
            return functional.relu(y, inplace=True), before

        self.assert_islands(1, function, self.x, self.random(8, 8))

    def test_through_views(self):
        def rotated(x):
            y = torch.empty_like(x)
            y[:, ::2] = -x[:, 1::2]
            y[:, 1::2] = x[:, ::2]
            y[0].mul_(3)
            y[1:3] = 0.5
            return y.softmax(-1)

        self.assert_islands(1, rotated, self.x)

    def test_through_a_view_of_a_result_of_torchs(self):
        def function(x, weight):
            y = x @ weight
            before = y * 2
            y[:, :3] = 0
            return y + before

        self.assert_islands(2, function, self.x, self.random(8, 8), complaints=1)

    def test_before_a_view_that_is_the_result(self):
        self.assert_islands(1, lambda x: (x * 2).add_(1).T.mul_(x.sum()).unsqueeze(0), self.x)
        self.assert_islands(1, lambda x: functional.normalize(x, dim=1).unsqueeze(0), self.x)

    def test_whose_only_effect_is_the_write(self):
        def function(x, weight):
            y = x @ weight
            y[0].neg_()
            return y

        self.assert_islands(0, function, self.x, self.random(8, 8), complaints=1)

    def test_on_an_argument_that_another_may_share_its_memory_with(self):
        def function(x, other):
            before = other * 2
            x += 1
            return before + other

        for call in (fuse(function), function):
            x = torch.ones(4, device=self.device)
            with warnings.catch_warnings(action="ignore"):
                self.assertEqual([call(x, torch.ones_like(x))[0].item(), call(x, x.view(4))[0].item()], [3, 7])

    def test_a_batch_norm_updates_its_statistics_once(self):
        ours, stock = (nn.BatchNorm2d(4).to(self.device) for _ in range(2))
        fused = fuse(lambda x: ours(x).relu())
        x = self.random(3, 4, 5, 2).requires_grad_()
        for training in (True, True, False):
            for module in (ours, stock):
                module.train(training)
            with self.complaints() as found:
                slopes = [
                    torch.autograd.grad(y.square().sum(), x, create_graph=True) for y in (fused(x), stock(x).relu())
                ]
            torch.testing.assert_close(
                (slopes[0], ours.state_dict()), (slopes[1], stock.state_dict()), atol=1e-4, rtol=1e-4
            )
            self.assertEqual(found, [])


@also_on_gpu
class AnyShape(IslandTest):
    def test_a_program_with_no_reduction_has_full_vectors(self):
        def function(x, other):
            return (x * other).relu()

        for shapes in (((401, 3), (3,)), ((4, 9, 7, 7), (9, 1, 1)), ((11, 77), (11, 77)), ((37, 5), (37, 1))):
            tensors = [self.random(*shape, dtype=torch.bfloat16) for shape in shapes]
            (launch,) = torch_native.explain(fuse(function), *tensors).plan.launches
            self.assertEqual(launch.vector_bytes, 16)
            self.assert_islands(1, function, *tensors)

    def test_steps_after_a_total(self):
        def function(x, mask):
            loss = (x.square() * mask).sum() / mask.sum()
            return x / x.abs().sum() + loss.sqrt(), loss, x - x.mean(0) - x.amax(1, keepdim=True)

        self.assert_islands(1, function, self.x, self.x > 0)

    def test_a_loss_with_all_its_options(self):
        logits, weight = self.random(4, 5, 6), self.random(5).abs()
        labels = torch.randint(5, (4, 6), device=self.device)
        for reduction in ("none", "mean", "sum"):
            options = {"ignore_index": 2, "reduction": reduction, "label_smoothing": 0.125}
            self.assert_islands(
                1, lambda x, own=options: functional.cross_entropy(x.tanh(), labels, weight, **own), logits
            )
        self.assert_islands(1, lambda x, p: functional.cross_entropy(x, p.softmax(1), weight), logits, -logits)

    def test_the_first_of_tied_maxima_gets_the_gradient(self):
        x = self.tensor([[1.0, 3.0, 3.0, 0.0], [2.0, float("nan"), float("nan"), 9.0]])
        self.assert_islands(1, lambda x: tuple(x.max(1)), x)

    def test_sizes_that_slices_and_groups_depend_on_are_guarded(self):
        function = fuse(lambda x: torch.cat([x[:, x.shape[1] // 2 :], -x[:, : x.shape[1] // 2]], 1)[1:].roll(2, 0))
        for shape in ((6, 8), (5, 12), (6, 7), (3, 9), (2, 2), (4, 16)):
            self.assert_like_eager(function, self.random(*shape))

    def test_a_batch_norm_of_a_tensor_with_no_memory_format_has_torchs_strides(self):
        def function(x):
            return functional.batch_norm(x, None, None, training=True).relu()

        x = self.random(4, 16, 3).permute(2, 0, 1)
        self.assertEqual(fuse(function)(x).stride(), function(x).stride())

    def test_operands_that_disagree_on_the_order_of_dims_give_torchs_strides(self):
        def function(x, y):
            return torch.add(y, x, alpha=2), torch.rsub(x, y, alpha=2), y.clamp(x, x + 1), y.xlogy(x)

        for order in ((3, 1, 0, 2), (2, 3, 0, 1), (1, 3, 2, 0)):
            x = torch.empty_permuted((4, 4, 1, 2), order, device=self.device).uniform_()
            y = self.random(4, 4, 1)
            for ours, theirs in zip(fuse(function)(x, y), function(x, y), strict=True):
                self.assert_same_kind(ours, theirs)

    def test_a_long_chain(self):
        def chain(x):
            for _ in range(60):
                x = (x * 1.125).tanh() + x
            return x

        x = self.x.bfloat16()
        torch.testing.assert_close(both_ways(fuse(chain), x)[0], chain(x), rtol=0.05, atol=0.05)
