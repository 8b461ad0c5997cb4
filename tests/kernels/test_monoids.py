"""One `Reduction` serves `TileReduce` and row programs alike."""

import torch

from tests.support import OpTest, also_on_gpu
from torch_native import Reduction, reduce
from torch_native.ir.formulas import row_reduction
from torch_native.ir.monoids import Moments, SymmetricMoments
from torch_native.ops.norms.checks import along_dim
from torch_native.ops.norms.problem import Operand, Result, row_call


class Parity(Reduction):
    def identity(self):
        return 0

    def combine(self, a, b):
        return a ^ b


@also_on_gpu
class Monoids(OpTest):
    def test_a_row_program_folds_a_users_reduction(self):
        for length in (24, 5000, 100_000):  # in lanes, in a block and in a cluster
            x = self.random(3, length, dtype=torch.int32)
            domain = along_dim(x, 1)
            result = Result(domain.full, x.dtype, x.shape)
            call = row_call(lambda x: x ^ row_reduction(Parity, x), domain, [result], x=Operand(x, domain.full))
            (actual,) = call.executable.run(call.executable.load("test"), call.inputs, None, ())
            self.assert_same_bits(actual, x ^ reduce(x, Parity(), 1, keepdim=True))

    def test_only_the_symmetric_moments_are_commutative_to_the_bit(self):
        pairs = self.random(500, 2) * 3 + 1
        for kind, commutes in ((SymmetricMoments, True), (Moments, False)):
            mean = type("Mean", (kind,), {"project": lambda self, moments: moments[1]})()
            torch.testing.assert_close(reduce(pairs, mean, 1), pairs.mean(1))
            self.assertEqual(torch.equal(reduce(pairs, mean, 1), reduce(pairs.flip(1), mean, 1)), commutes)
