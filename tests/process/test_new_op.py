"""One short module makes a whole op. It runs in a process of its own, since declaring an op adds it to the package."""

import unittest

from tests.support import HAS_GPU, run_python

SCRIPT = f"""
import torch, torch_native
from examples.unit_norm import unit_norm

def derivatives(function, x):
    x = x.detach().requires_grad_()
    y = function(x)
    (first,) = torch.autograd.grad(y, x, x.detach().cos(), retain_graph=True)
    (again,) = torch.autograd.grad(y, x, x.detach().cos(), create_graph=True)
    return y, first, *torch.autograd.grad(again.square().sum(), x)

x = torch.randn(5, 300, device={"cuda" if HAS_GPU else "cpu"!r})
expected = derivatives(lambda x: torch.nn.functional.normalize(x, dim=-1), x)
with torch_native.interpret():
    torch.testing.assert_close(derivatives(lambda x: unit_norm(x, 0.0), x), expected)
    compiled = torch.compile(lambda x: unit_norm(x, 0.0), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), expected[0])
    torch.library.opcheck(torch.ops.torch_native.unit_norm, (x.requires_grad_(), 0.0))
    print(torch_native.explain(unit_norm, x, 0.0))
"""


class NewOp(unittest.TestCase):
    def test_it_has_kernels_derivatives_a_registered_op_and_a_plan(self):
        self.assertIn("TileRows resident in lanes", run_python("-c", SCRIPT, TORCH_NATIVE_STRICT="1").stdout)
