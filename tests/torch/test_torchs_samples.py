"""Every op of torch's `op_db` and every module of its `module_db`, stock beside `enable("all")`.

Most reach our kernels only from inside, as a loss reaches `mean`. The interpreter takes a few samples of a few.
"""

import copy
import warnings
from collections import Counter
from functools import cache, partial
from itertools import islice
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_native
from tests.rounding import Jitter
from tests.support import GpuTest, OpTest

SHARDS = 48
HANDFUL = (
    "nn.functional.normalize", "nn.functional.instance_norm", "nn.functional.cosine_similarity", "cov", "dist",
    "linalg.matrix_norm", "nn.functional.kl_div", "hstack", "rot90", "nn.GroupNorm", "nn.BatchNorm2d_eval_mode",
    "nn.CrossEntropyLoss",
)  # fmt: skip
UNDEFINED = ("empty", "resize_", "as_strided", "_attention_forward")  # their results hold whatever memory did


@cache
def databases():
    with mock.patch("torch.backends.disable_global_flags"):  # importing these would freeze them for all tests
        from torch.testing._internal.common_methods_invocations import op_db
        from torch.testing._internal.common_modules import module_db
    return op_db, module_db


def op_calls(info, device, dtype):
    if dtype in info.supported_dtypes(device):
        for sample in info.sample_inputs(device, dtype, requires_grad=dtype in info.supported_backward_dtypes(device)):
            yield info.op, (sample.input, *sample.args), sample.kwargs


def module_calls(info, training, device, dtype):
    def call(module, *args, **kwargs):
        module = copy.deepcopy(module)
        return module(*args, **kwargs), list(module.buffers()), list(module.parameters())

    if dtype in info.supported_dtypes(device):
        for sample in info.module_inputs_func(info, device=device, dtype=dtype, requires_grad=True, training=training):
            if sample.forward_input:
                module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
                module.to(device, dtype).train(training)
                yield partial(call, module), sample.forward_input.args, sample.forward_input.kwargs


def sources():
    """The name of each op and module, and a function that lists its calls."""
    op_db, module_db = databases()
    found = [(info.name, partial(op_calls, info)) for info in op_db if not any(x in info.name for x in UNDEFINED)]
    for info in module_db:
        found.append((info.name, partial(module_calls, info, True)))
        if info.train_and_eval_differ:
            found.append((f"{info.name}_eval_mode", partial(module_calls, info, False)))
    return found


def as_it_is(x):
    return x.clone()


def with_second_dim_innermost(x):
    """For 4 and 5 dims that is channels_last."""
    return x.movedim(1, -1).contiguous().movedim(-1, 1).clone() if x.dim() > 2 else x.clone()


def outcome(function, args, kwargs, lay_out):
    """The results and the gradients, or the type of the error."""

    def fresh(x):
        return lay_out(x.detach()).requires_grad_(x.requires_grad) if x.layout == torch.strided else x

    args, kwargs = tree_map_only(torch.Tensor, fresh, (args, kwargs))
    torch.manual_seed(0)
    try:
        results = [x for x in tree_leaves(function(*args, **kwargs)) if torch.is_tensor(x)]
        leaves = [
            x for x in tree_leaves((args, kwargs, results)) if torch.is_tensor(x) and x.is_leaf and x.requires_grad
        ]
        outputs = [y for y in results if y.grad_fn and y.layout == torch.strided]
        tangents = [torch.randn(y.shape, dtype=y.dtype, device=y.device) for y in outputs]
        gradients = torch.autograd.grad(outputs, leaves, tangents, allow_unused=True) if outputs and leaves else ()
    except torch_native.StrictError:
        raise
    except Exception as error:
        return type(error)
    return [x.detach() for x in (*results, *gradients) if x is not None and x.layout == torch.strided]


def layout_of(x):
    """A stride along a dim of size 1 counts only where it changes the memory format that the next op sees."""
    strides = [stride for extent, stride in zip(x.shape, x.stride(), strict=True) if extent > 1]
    return x.shape, x.dtype, x.numel() and (strides, torch._prims_common.suggest_memory_format(x))


def distance(x, y):
    """The largest, over the largest finite element. It is infinite where the two differ in what is not finite."""
    x, y = (each.to(torch.complex128) for each in (x, y))
    is_same = (x == y) | (x.isnan() & y.isnan())
    gap = torch.where(is_same, 0, (x - y).abs().nan_to_num(torch.inf, torch.inf))
    return (gap.max() / y.abs().nan_to_num(0, 0, 0).max().clamp_min(1)).item() if x.numel() else 0


class SampleTest(OpTest):
    def setUp(self):
        super().setUp()
        self.enterContext(warnings.catch_warnings(action="ignore"))
        self.enterContext(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
        self.counts = Counter()

    def check(self, name, calls):
        for number, (function, args, kwargs) in enumerate(calls):
            has_layouts = any(torch.is_tensor(x) and x.dim() > 2 for x in tree_leaves(args))
            # In channels_last, torch 2.11 has a wrong gradient for a padded average (pytorch/pytorch issue 188344).
            has_layouts &= name not in (
                "nn.functional.avg_pool1d",
                "nn.functional.avg_pool2d",
                "nn.AvgPool1d",
                "nn.AvgPool2d",
            )
            for lay_out in (as_it_is, with_second_dim_innermost)[: 1 + has_layouts]:
                with self.subTest(name, sample=number, layout=lay_out.__name__):
                    self.compare(partial(outcome, function, args, kwargs, lay_out))

    def compare(self, run):
        torch_native.report(reset=True)
        with torch_native.enabled("all"):
            runs = [run()]
            if not torch_native.report().served:
                return
            runs.append(run())
        expected = run()
        self.counts["errors" if isinstance(expected, type) else "results"] += 1
        for actual in runs:
            if isinstance(expected, type) or isinstance(actual, type):
                self.assertIs(actual, expected)
                continue
            self.assertEqual(list(map(layout_of, actual)), list(map(layout_of, expected)))
            for position, (ours, wanted) in enumerate(zip(actual, expected, strict=True)):
                if (gap := distance(ours, wanted)) > 1e-4:
                    self.assertLessEqual(gap, 4 * self.spread(run, position, wanted), f"in tensor {position}")

    def spread(self, run, position, wanted):
        """How far torch's own result moves with its roundings, for an op that magnifies them."""
        moved = [Jitter(seed).apply(run) for seed in range(8)]
        return max((distance(each[position], wanted) for each in moved if isinstance(each, list)), default=0)


class Handful(SampleTest):
    def test_composite_ops_and_modules(self):
        for name, calls in sources():
            if name in HANDFUL:
                self.check(name, islice(calls("cpu", torch.float32), 1, 12, 4))
        self.assertGreater(self.counts["results"], 2 * len(HANDFUL))


class SamplesOnDevice(SampleTest, GpuTest):
    def check_shard(self, shard):
        for name, calls in sources()[shard::SHARDS]:
            self.check(name, calls("cuda", torch.float32))
            if "norm" in name or name == "dist":
                self.check(name, calls("cuda", torch.complex64))
        print("samples on our kernels:", dict(self.counts))
        self.assertTrue(self.counts)


for _shard in range(SHARDS):
    setattr(SamplesOnDevice, f"test_shard_{_shard}", lambda self, shard=_shard: self.check_shard(shard))
