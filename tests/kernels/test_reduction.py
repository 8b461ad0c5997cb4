"""Reductions that a user writes."""

import math
import unittest
from dataclasses import dataclass

import torch

import torch_native
from examples.expert_sum import ScaledSum
from examples.logsumexp import logsumexp
from tests.support import OpTest, also_on_gpu, meta, run_python
from torch_native import Reduction, ReductionError, reduce
from torch_native import math as functions
from torch_native.ir.monoids import Max, Min, Sum
from torch_native.ir.values import as_value
from torch_native.ops.reductions.extremes import ArgExtreme, MinMax
from torch_native.ops.reductions.variance import Variance
from torch_native.ops.reductions.vector_norm import Norm
from torch_native.runtime import kernel_cache


@dataclass
class SumAndCountAbove(Reduction):
    threshold: float
    fields = outputs = (torch.float32, torch.int64)

    def identity(self):
        return 0, 0

    def load(self, x):
        return x, x > self.threshold

    def combine(self, a, b):
        return a[0] + b[0], a[1] + b[1]


class Adding(Reduction):
    def identity(self):
        return 0

    def combine(self, a, b):
        return a + b


@also_on_gpu
class Custom(OpTest):
    def test_two_fields_and_two_outputs_on_every_path(self):
        for shape, dim in (
            ((5, 9), 1),
            ((3, 5000), 1),
            ((40000,), 0),
            ((1 << 19,), 0),
            ((4, 64), 0),
            ((30000, 8), 0),
            ((2, 0), 1),
        ):
            with self.subTest(shape):
                x = self.random(*shape, dtype=torch.int8).float()
                torch.testing.assert_close(
                    reduce(x, SumAndCountAbove(3.5), dim), (x.sum(dim), (x > 3.5).sum(dim)), rtol=0, atol=0
                )

    def test_index_and_count(self):
        class Weighted(Adding):
            def load(self, x, index):
                return x * index

            def project(self, total, count):
                return total + count

        x = self.random(5, 6, 7, dtype=torch.int64).permute(2, 1, 0)
        weights = torch.arange(35, device=self.device).view(7, 1, 5)
        self.assert_same_bits(reduce(x, Weighted(), (0, 2), keepdim=True), (x * weights).sum((0, 2), keepdim=True) + 35)

    def test_a_default_keeps_its_value_unless_it_is_index_or_count(self):
        x = torch.arange(6.0, device=self.device)
        for members, expected in (
            ({"load": lambda self, x, shift=1.0: x + shift}, 21),
            ({"load": lambda self, x, position: x + position}, 30),
            ({"load": lambda self, x, index=0: x + index}, 30),
            ({"load": lambda self, x, shift=1.0, *, index: x + shift + index}, 36),
            ({"load": lambda self, x, **options: x + len(options)}, 15),
            ({"project": lambda self, a, eps=0.5: a + eps}, 15.5),
            ({"project": lambda self, a, eps=0.5, count=None: a + eps + count}, 21.5),
        ):
            self.assertEqual(reduce(x, type("Mine", (Adding,), members)()).item(), expected)

    def test_both_zeros_are_constants_of_their_own(self):
        class Signs(Adding):
            def project(self, total):
                return functions.where(total > 0, 0.0, -0.0)

        self.assert_same_bits(reduce(self.tensor([[1.0], [-1.0]]), Signs(), 1), self.tensor([0.0, -0.0]))

    def test_parameters_compile_nothing(self):
        x = self.random(4, 8, 64)
        reduce(x, ScaledSum(1.0), 1)
        compiled = kernel_cache.compiled_count
        for scale in (2.5, -1e-3):
            torch.testing.assert_close(reduce(x, ScaledSum(scale), 1), x.sum(1) * scale)
        self.assertEqual(kernel_cache.compiled_count, compiled)
        torch.testing.assert_close(
            reduce(x.double(), ScaledSum(0.1), 1), x.double().sum(1) * 0.1, rtol=1e-12, atol=1e-14
        )
        torch.testing.assert_close(reduce(x, ScaledSum(-3), 1), x.sum(1) * -3)

    def test_logsumexp_example(self):
        for dtype in (torch.float32, torch.float64):
            x = self.random(6, 1000, dtype=dtype) * 50
            x[0], x[1, 5], x[2, 7], x[3, :500] = -math.inf, math.inf, math.nan, -math.inf
            torch.testing.assert_close(logsumexp(x, 1), x.logsumexp(1), equal_nan=True)

    def test_functions_over_their_range(self):
        special = [0, 1, -1, 5e-324, 1e-310, 709.7, 710, -745, -800, math.inf, -math.inf, math.nan]
        x = torch.cat(
            [
                self.tensor(special, torch.float64),
                (self.random(500, dtype=torch.float64) * 8).exp(),
                self.random(500) * 200,
            ]
        )
        for name in ("exp", "log", "sqrt"):
            kind = type(name, (Adding,), {"load": staticmethod(getattr(functions, name))})
            torch.testing.assert_close(
                reduce(x[:, None], kind(), 1), getattr(x, name)(), rtol=1e-15, atol=1e-320, equal_nan=True
            )

    def test_a_fraction_has_the_bits_of_a_division(self):
        class Share(Adding):
            fields = outputs = (torch.float32,)

            def load(self, counts):
                return functions.fraction(counts.real, counts.imag)

        whole = torch.cat([(2 ** (torch.rand(50000) * 40)).floor(), 2 ** torch.arange(1.0, 25) - 1])
        parts = (torch.rand_like(whole) * whole).floor(), whole * 0, whole * 0 + 1, whole
        counts = torch.cat([torch.complex(part, whole) for part in parts])
        self.assert_same_bits(reduce(counts[:, None].to(self.device), Share(), 1).cpu(), counts.real / counts.imag)

    def test_the_identity_of_each_built_in_changes_nothing(self):
        """This is what batch invariance asks of `combine`."""
        x = self.random(4, 64) * 1e15
        for reduction in (
            Sum(),
            Max(),
            Min(),
            MinMax(),
            ArgExtreme(True),
            Variance(0.0, True),
            *map(Norm, ("2", "inf", "-inf")),
        ):

            class Padded(type(reduction)):
                def combine(self, a, b):
                    combine, nothing = super().combine, self.identity()
                    nothing = tuple(map(as_value, nothing, self.fields)) if isinstance(nothing, tuple) else nothing
                    return combine(combine(a, nothing), combine(nothing, b))

            with self.subTest(reduction):
                padded = Padded(**vars(reduction))
                torch.testing.assert_close(reduce(x, padded, 1), reduce(x, reduction, 1), rtol=0, atol=0)

    def test_bad_arguments(self):
        x = self.random(3, 4)
        self.assertRaises(IndexError, reduce, x, Adding(), 2)
        self.assertRaisesRegex(RuntimeError, "repeated", reduce, x, Adding(), (1, 1))
        self.assertRaisesRegex(TypeError, "instance", reduce, x, Adding)
        self.assertRaisesRegex(TypeError, "tensor", reduce, [1], Adding())
        self.assertRaisesRegex(RuntimeError, "batching", torch.vmap(lambda row: reduce(row, Adding())), x)
        self.assertRaisesRegex(RuntimeError, "derivative", reduce, x.requires_grad_(), Adding())


class Definition(unittest.TestCase):
    def test_a_malformed_class_is_named_with_its_member(self):
        faults = [
            ({"combine": Reduction.combine}, "combine: it must be defined"),
            ({"identity": lambda self: (0, 0)}, "identity: .* makes 1, but returned 2"),
            ({"load": lambda self, x: None}, "load: expected a number"),
            ({"load": lambda self: 0}, "load: .*argument"),
            ({"load": lambda self, x: math.exp(x)}, "load: .*torch_native.math"),
            ({"load": lambda self, x: torch.exp(x)}, "load: "),
            ({"combine": lambda self, a, b: max(a, b)}, "combine: .*use where"),
            ({"fields": (torch.float16,)}, "fields: expected a tuple of dtypes"),
            ({"fields": (torch.float64,) * 17}, "fields: .*128 bytes"),
            ({"outputs": (torch.float32,) * 3}, "outputs: .*one or two"),
            ({"project": lambda self, total: (total, total)}, "project: .*each output"),
        ]
        for members, message in faults:
            with self.subTest(message), self.assertRaisesRegex(ReductionError, f"Mine.{message}"):
                torch_native.explain(reduce, meta(8), type("Mine", (Adding,), members)())

    def test_an_attribute_that_cannot_be_compiled_in_is_named(self):
        reduction = Adding()
        for reduction.weights in ([1, 2], torch.ones(2)):
            self.assertRaisesRegex(ReductionError, "Adding.weights", torch_native.explain, reduce, meta(8), reduction)

    def test_the_disk_entry_follows_what_the_class_computes(self):
        def entry(factor):
            kind = type("Mine", (Adding,), {"load": lambda self, x: x * factor})
            return kernel_cache.entry_path(
                torch_native.explain(reduce, meta(8), kind()).plan.launches[0].config, "sm_90a"
            )

        self.assertEqual(entry(2), entry(2))
        self.assertNotEqual(entry(2), entry(3))

    def test_a_cpu_tensor_needs_the_interpreter(self):
        self.assertRaisesRegex(RuntimeError, "interpret", reduce, torch.ones(3), Adding())

    def test_examples_run(self):
        self.assertIn("tensor", run_python("examples/logsumexp.py").stdout)
        self.assertIn("TileReduce columns", run_python("examples/expert_sum.py").stdout)
