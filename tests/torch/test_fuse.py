"""`fuse`: values, gradients, what is traced again, and what runs as written."""

import inspect
import os
import warnings
from unittest import mock

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import torch_native
from examples import fused as examples
from tests.support import GpuTest, OpTest, also_on_gpu, meta
from torch_native import StrictError, fuse
from torch_native.runtime import kernel_cache

half = torch.bfloat16
SCALE = 2.0


def scaled_norm(x):
    return SCALE * x / x.square().sum(-1, keepdim=True).sqrt()


def both_ways(function, *args, **kwargs):
    """The results, and then the gradients of the float arguments."""
    args = [x.detach().requires_grad_() if isinstance(x, torch.Tensor) and x.is_floating_point() else x for x in args]
    results = function(*args, **kwargs)
    results = results if isinstance(results, tuple) else (results,)
    outputs, generator = [y for y in results if y.requires_grad], torch.Generator().manual_seed(0)
    tangents = [torch.randn(y.shape, generator=generator).to(y) for y in outputs]
    leaves = [x for x in args if getattr(x, "requires_grad", False)]
    gradients = torch.autograd.grad(outputs, leaves, tangents, allow_unused=True) if outputs else ()
    return [y.detach() for y in results] + [each for each in gradients if each is not None]


class FuseTest(OpTest):
    def assert_like_eager(self, function, *args, **kwargs):
        ours = function if hasattr(function, "prepare_direct") else fuse(function)
        actual, expected = (both_ways(each, *args, **kwargs) for each in (ours, inspect.unwrap(ours)))
        for result, wanted in zip(actual, expected, strict=True):
            self.assert_same_kind(result, wanted, strides=False)
            tolerance = max(torch.finfo(x.dtype).eps for x in (wanted, args[0]) if x.is_floating_point()) * 2 + 1e-5
            scale = wanted.double().nan_to_num(0, 0, 0).abs().max().item() if wanted.numel() else 0
            torch.testing.assert_close(
                result.double(), wanted.double(), rtol=tolerance, atol=tolerance * scale, equal_nan=True
            )
        return actual

    def labels(self, x):
        return torch.randint(x.shape[-1], x.shape[:-1], device=self.device)


@also_on_gpu
class Fusing(FuseTest):
    def test_the_examples(self):
        x, other = (self.random(3, 5, 1027, dtype=half) * 3 for _ in range(2))
        self.assert_like_eager(examples.add_rms_norm, x, other, self.random(1027, dtype=half))
        self.assert_like_eager(examples.quantize_rows, x)
        self.assert_like_eager(examples.token_log_probability, x, self.labels(x))
        self.assert_like_eager(examples.kl_divergence, x, other)
        self.assert_like_eager(examples.softcapped_loss, x, self.labels(x), cap=5.0)

    def test_keywords_that_torchs_ops_take_for_numpys(self):
        x = self.random(3, 64)
        function = fuse(lambda x, a, axis, keepdims: (x * a).sum(axis, keepdims))
        torch.testing.assert_close(function(x=x, a=2.0, axis=-1, keepdims=True), 2 * x.sum(-1, True))

    def test_elementwise_ops(self):
        def many(x, y):
            positive = x.abs() + 0.1
            return (
                x.exp()
                - positive.log() * positive.rsqrt()
                + positive**1.7
                + positive**-1.5 / y.square().add(1, alpha=2),
                x.tanh() + y.sigmoid() + x.erf() + x.expm1() + positive.log1p() + positive.log2(),
                functional.gelu(x)
                + functional.gelu(y, approximate="tanh")
                + functional.silu(x)
                + functional.softplus(y)
                + functional.selu(x)
                + functional.elu(y, 0.5),
                torch.where((x > y) & ~(x < 0), x.clamp(-1, 1), torch.maximum(x, y).relu()).masked_fill(y > 1, 2.0),
                (3 * x).round() + (3 * y).floor() + x.ceil() + y.sign() + (4 * x).int() + y.isnan(),
            )

        self.assert_like_eager(many, self.random(7, 24), self.random(7, 24))

    def test_tanh_and_sigmoid_are_right_in_all_but_their_last_bits(self):
        x = torch.cat([torch.linspace(-12, 12, 2042), torch.tensor([1e-20, -0.0, 80, -80, torch.inf, -torch.inf])])
        for function, tolerance in ((torch.tanh, 5e-7), (torch.sigmoid, 5e-6)):
            actual = fuse(lambda x, function=function: function(x))(x.to(self.device)).cpu()
            torch.testing.assert_close(actual.double(), function(x.double()), rtol=tolerance, atol=0)
            self.assertTrue(torch.equal(actual.signbit(), function(x).signbit()))

    def test_an_empty_batch_has_torchs_results_and_no_warning(self):
        x = self.random(0, 24)
        with warnings.catch_warnings(action="error"):
            self.assertTrue(self.assert_like_eager(examples.softcapped_loss, x, self.labels(x))[0].isnan())

    def test_reductions_and_norms(self):
        def many(x, weight):
            return (
                x.amax(-1) - x.amin(-1) + x.var(-1) + x.std(-1, correction=0) + x.norm(dim=-1),
                x.softmax(-1) + functional.layer_norm(x, (24,), weight, weight) + functional.rms_norm(x, (24,), weight),
            )

        self.assert_like_eager(many, self.random(7, 24), self.random(24))
        self.assert_like_eager(many, self.random(24, dtype=torch.float64), self.random(24, dtype=torch.float64))

    def test_it_rounds_where_the_eager_function_rounds(self):
        def chain(x, y):
            return ((x * y + x) * 0.3 - y).half() * x.amax(-1, keepdim=True).half(), x > 0.1

        x, y = self.random(7, 256, dtype=half), self.random(7, 256, dtype=half)
        x[0, 0] = 0.1
        for actual, expected in zip(fuse(chain)(x, y), chain(x, y), strict=True):
            self.assert_same_bits(actual, expected)

    def test_float8_has_torchs_bits(self):
        x = (
            torch.arange(1 << 16, device=self.device)
            .short()
            .view(half)
            .view(256, 256)
            .nan_to_num(0, torch.inf, -torch.inf)
        )
        for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
            self.assert_same_bits(fuse(lambda x, dtype: x.to(dtype))(x, dtype), x.to(dtype))

    def test_broadcast_operands_get_their_gradients(self):
        def modulated(x, per_sample, per_position, per_row, weight, scalar):
            y = (x * (1 + per_sample) + per_position) * per_row.unsqueeze(-1) * weight.exp() / scalar
            return y - y.mean(-1, keepdim=True)

        shapes = (3, 5, 24), (3, 1, 24), (5, 1), (3, 5), (24,), ()
        self.assert_like_eager(modulated, *(self.random(*shape) for shape in shapes))

    def test_a_square_input_tells_per_row_from_per_column(self):
        x, vector = self.random(24, 24), self.random(24)
        self.assert_like_eager(lambda x, vector: (x * vector).sum(-1), x, vector)
        self.assert_like_eager(lambda x, vector: x.sum(-1) * vector, x, vector)

    def test_views_of_the_rows_and_steps_in_place(self):
        def flattened(x):
            rows = x.view(-1, x.shape[-1]) * 2
            rows += 1
            return rows.softmax(-1).view(x.shape) / x.shape[0]

        for shape in ((3, 5, 24), (4, 2, 24), (1, 1, 24)):
            self.assert_like_eager(flattened, self.random(*shape))

    def test_a_new_batch_needs_no_kernel_and_a_row_keeps_its_bits(self):
        x, weight = self.random(9, 4, 256, dtype=half), self.random(256, dtype=half)

        def first_row(x):
            x = x.detach().requires_grad_()
            y, _ = examples.add_rms_norm(x, x.flip(-1), weight)
            return y.detach()[0, 0], torch.autograd.grad(y, x, y.detach())[0][0, 0]

        expected, compiled = first_row(x), kernel_cache.compiled_count
        for rows in (x[:1, :1], x[:2], x[:1]):
            torch.testing.assert_close(first_row(rows), expected, rtol=0, atol=0)
        self.assertEqual(kernel_cache.compiled_count, compiled)

    def test_it_saves_nothing_of_full_size_but_its_inputs(self):
        x, saved = self.random(7, 256).requires_grad_(), []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
            examples.kl_divergence(x, x)
        self.assertEqual({each.data_ptr() for each in saved if each.numel() > 7}, {x.data_ptr()})

    def test_a_changed_value_gives_no_stale_result_and_compiles_nothing(self):
        x, function = self.random(7, 24), fuse(scaled_norm)
        before, compiled = function(x), kernel_cache.compiled_count
        with mock.patch(f"{__name__}.SCALE", 4.0):
            self.assert_same_bits(function(x), 2 * before)
        self.assertEqual(kernel_cache.compiled_count, compiled)
        for power in (2, 3, 2.0):
            self.assert_like_eager(lambda x, power: (x**power).sum(-1), x, power)

    def test_a_branch_on_the_batch_size_gives_no_stale_result(self):
        function = fuse(lambda x: x.sum(-1) * (2 if x.shape[0] > 4 else 3 if len(x) == 1 else 5))
        for rows in (7, 3, 1, 9):
            self.assert_like_eager(function, self.random(rows, 24))

    def test_what_it_cannot_capture_runs_as_written_with_one_warning(self):
        x = self.random(7, 24)
        for function, reason in (
            (lambda x: x * x.sum().item(), "reads a number"),
            (lambda x: print(end="") or x.exp(), "Dynamo could not"),
        ):
            with self.subTest(reason):
                ours = fuse(function)
                with (
                    mock.patch.dict(os.environ, TORCH_NATIVE_STRICT="0"),
                    warnings.catch_warnings(record=True, action="always") as caught,
                ):
                    for _ in range(2):
                        self.assert_same_bits(ours(x), function(x))
                (message,) = [str(each.message) for each in caught if "unfused" in str(each.message)]
                self.assertRegex(message, reason)
                self.assertRaisesRegex(StrictError, reason, ours, x)

    def test_an_error_of_the_function_is_torchs(self):
        with warnings.catch_warnings(action="ignore"), self.assertRaisesRegex(RuntimeError, "must match"):
            examples.kl_divergence(self.random(7, 24), self.random(7, 23))

    def test_inside_torch(self):
        x, function = self.random(7, 24), fuse(scaled_norm)
        expected = both_ways(function, x)
        torch.testing.assert_close(
            both_ways(lambda x: checkpoint(function, x, use_reentrant=False), x), expected, rtol=0, atol=0
        )
        torch.testing.assert_close(
            both_ways(torch.compile(lambda x: function(x), fullgraph=True, backend="aot_eager"), x), expected
        )
        torch.testing.assert_close(torch.vmap(function)(x), expected[0])
        self.assertTrue(
            torch.autograd.gradgradcheck(
                function, self.random(2, 4, dtype=torch.float64).requires_grad_(), fast_mode=True
            )
        )
        with torch.inference_mode():
            self.assert_same_bits(function(x), expected[0])

    def test_explain_shows_the_users_names_and_lines(self):
        text = str(
            torch_native.explain(examples.add_rms_norm, meta(64, 4096), meta(64, 4096), meta(4096).requires_grad_())
        )
        for part in ("takes x, residual, weight", "fused.py:14  h = x + residual"):
            self.assertIn(part, text)
        self.assertIn("TileRows resident in a block", text)


class OnTheCpu(OpTest):
    device = "meta"  # which leaves the interpreter off

    def test_it_is_the_plain_function(self):
        x = torch.randn(7, 24)
        with warnings.catch_warnings(action="error"):
            self.assertTrue(torch.equal(fuse(scaled_norm)(x), scaled_norm(x)))


class FuseOnDevice(FuseTest, GpuTest):
    def test_autocast(self):
        x = self.random(7, 256, dtype=half)
        function = fuse(lambda x: x.softmax(-1) * x.pow(2).sum(-1, keepdim=True))
        for enabled in (True, False, True):
            with torch.autocast("cuda", half, enabled):
                self.assert_like_eager(function, x)

    def test_more_elements_than_an_int32_counts(self):
        x = torch.ones(2**16 + 1, 2**15, dtype=half, device="cuda")
        x[-1, -1] = 3
        y, index = fuse(lambda x: (x[1:, 8:] * 2, x.argmax()))(x)
        self.assertEqual([y[-1, -1].item(), y[:-1].amax().item(), y.amin().item()], [6, 2, 2])
        self.assertEqual(index.item(), x.numel() - 1)

    def test_long_rows_in_a_cuda_graph(self):
        x = self.random(64, 151936, dtype=half).requires_grad_()
        labels, graph = self.labels(x), torch.cuda.CUDAGraph()
        self.assert_like_eager(examples.softcapped_loss, x, labels)
        with torch.cuda.graph(graph):
            (captured,) = torch.autograd.grad(examples.softcapped_loss(x, labels), x)
        x.detach().normal_()
        graph.replay()
        self.assert_same_bits(captured, torch.autograd.grad(examples.softcapped_loss(x, labels), x)[0])
