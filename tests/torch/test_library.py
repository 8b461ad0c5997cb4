"""Direct calls under autograd, transforms and compilers."""

import torch
from torch.autograd import forward_ad
from torch.nn import functional

import torch_native
from examples.expert_sum import ScaledSum
from tests.support import OpTest, also_on_gpu
from torch_native.dispatch.declaration import OPS

OVERLOADS = [(op, overload) for op in OPS.values() for overload in op.overloads]


def places(x):
    return torch.arange(x.size(1), device=x.device) // 2


DIFFERENTIABLE = {
    "sum": lambda lib, x: lib.sum(x, 1),
    "sum of all": lambda lib, x: lib.sum(input=x),
    "mean": lambda lib, x: lib.mean(x, axis=0, keepdims=True),
    "amax": lambda lib, x: lib.amax(x, 1),
    "amin": lambda lib, x: lib.amin(x),
    "var": lambda lib, x: lib.var(x, 1, False),
    "var_mean": lambda lib, x: lib.var_mean(x, 1)[0] * lib.var_mean(x, dim=1, correction=0)[1],
    "vector_norm": lambda lib, x: getattr(lib, "linalg", lib).vector_norm(x, dim=1),
    "max": lambda lib, x: lib.max(x, 1).values + lib.min(x),
    "std": lambda lib, x: lib.std(x, 1) * lib.std_mean(x, dim=1)[1],
    "logsumexp": lambda lib, x: lib.logsumexp(x, 1),
    "nansum": lambda lib, x: lib.nansum(x, 1) + lib.nanmean(x),
    "prod": lambda lib, x: lib.prod(x, 1) + lib.count_nonzero(x) * lib.any(x, 1),
    "cumsum": lambda lib, x: lib.cumsum(x, dim=1),
    "logcumsumexp": lambda lib, x: lib.logcumsumexp(x, 1),
    "cummax": lambda lib, x: lib.cummax(x, 1).values * lib.cummin(x, 0).values,
    "topk": lambda lib, x: lib.topk(x, 2).values,
    "index_add": lambda lib, x: lib.index_add(x, 1, places(x), x * x, alpha=2),
    "scatter_add": lambda lib, x: lib.scatter_add(x, 1, places(x).expand_as(x), x * x),
    "max_pool2d": lambda lib, x: (functional if lib is torch else lib).max_pool2d(x[None], 2, 1, 1),
    "avg_pool2d": lambda lib, x: (functional if lib is torch else lib).avg_pool2d(x[None], 2, 1, padding=1),
    "cat": lambda lib, x: lib.cat([x, x * x], 1),
    "stack": lambda lib, x: lib.stack((x, x * x)),
    "fill": lambda lib, x: lib.fill(x, x[0, 0]) + lib.fill(x, 2),
    "fill_": lambda lib, x: (torch.Tensor if lib is torch else lib).fill_(x * 1, x[0, 0] ** 2),
    "zero_": lambda lib, x: (torch.Tensor if lib is torch else lib).zero_(x * 1) + x,
}
THROUGH_TORCH = {  # compilers and some transforms get torch's own
    "copy_": lambda lib, x: (torch.Tensor if lib is torch else lib).copy_(x * 1, x[0] ** 2),
    "clone": lambda lib, x: lib.clone(x),
    "contiguous": lambda lib, x: (torch.Tensor if lib is torch else lib).contiguous(x.T),
    "to": lambda lib, x: (torch.Tensor if lib is torch else lib).to(x, torch.complex128),
    "max_pool1d": lambda lib, x: (functional if lib is torch else lib).max_pool1d(x, 2, return_indices=True)[0],
    "avg_pool1d": lambda lib, x: (functional if lib is torch else lib).avg_pool1d(x, 2, None, 1),
    "adaptive": lambda lib, x: (functional if lib is torch else lib).adaptive_avg_pool1d(x, 2),
    "interpolate": lambda lib, x: (functional if lib is torch else lib).interpolate(x[None], scale_factor=2),
    "roll": lambda lib, x: lib.roll(x, 1, 1),
    "flip": lambda lib, x: lib.flip(x, [0]),
    **{
        f"pad, {mode}": lambda lib, x, mode=mode: (functional if lib is torch else lib).pad(x, (1, 2), mode)
        for mode in ("constant", "reflect", "replicate", "circular")
    },
}


@also_on_gpu
class Library(OpTest):
    def setUp(self):
        super().setUp()
        self.runs = self.watch_runs()
        self.addCleanup(torch.compiler.reset)

    def assert_served(self, compute, **tolerances):
        """`compute(library)` gives what it does with torch, and runs a kernel of ours."""
        self.forget_runs(self.runs)
        torch.testing.assert_close(compute(torch_native), compute(torch), **tolerances)
        self.assertTrue(self.runs.called)

    def test_gradients_of_both_orders_and_both_modes(self):
        x = self.random(2, 3, dtype=torch.float64).requires_grad_()
        for name, function in (DIFFERENTIABLE | THROUGH_TORCH).items():
            with self.subTest(name):
                self.assert_served(lambda lib, function=function: function(lib, x))
                ours = lambda x, function=function: function(torch_native, x)  # noqa: E731
                self.assertTrue(torch.autograd.gradcheck(ours, x, check_forward_ad=True, fast_mode=True))
                self.assertTrue(torch.autograd.gradgradcheck(ours, x, fast_mode=True))

    def test_transforms(self):
        x = self.random(2, 2, 3, dtype=torch.float64)
        transforms = {
            "vmap": torch.vmap,
            "vmap of grad": lambda f: torch.vmap(torch.func.grad(lambda x: f(x).square().sum())),
            "jvp": lambda f: lambda x: torch.func.jvp(f, (x[0],), (x[1],)),
            "functionalize": lambda f: lambda x: torch.func.functionalize(f)(x[0]),
        }
        for title, transform in transforms.items():
            for name, function in DIFFERENTIABLE.items():
                # ATen batches fills as copies, and has a functional zero of its own.
                if not (name.startswith("fill") and "vmap" in title) and (title, name) != ("functionalize", "zero_"):
                    with self.subTest(title, op=name):
                        self.assert_served(
                            lambda lib, f=function, transform=transform: transform(lambda x: f(lib, x))(x)
                        )

    def test_forward_ad_and_inference_mode(self):
        x = self.random(2, 3)
        with forward_ad.dual_level():
            self.assert_served(lambda lib: tuple(forward_ad.unpack_dual(lib.sum(forward_ad.make_dual(x, x * 2), 1))))
        with torch.inference_mode():
            self.assert_served(lambda lib: lib.sum(x * 1, 1))
            self.assert_served(lambda lib: torch.vmap(lib.sum)(x))

    def test_errors_with_gradients_are_torchs(self):
        x = self.random(2, 3).requires_grad_()
        for args, kwargs in (((x, 2), {}), ((x, "a"), {}), ((x, 1), {"out": self.random(2)})):
            self.assert_refused_like_torch("sum", *args, **kwargs)
        self.assert_like_torch("aminmax", x, dim=1)

    def test_opcheck_of_every_overload(self):
        for op, overload in OVERLOADS:
            schema, name = overload.aten._schema, op.name
            x = self.random(2, 3).requires_grad_(not schema.is_mutable and name != "aminmax")
            given = {
                "self": [x] if op.returns_list else x,
                "tensors": [x, x.detach().clone().requires_grad_(x.requires_grad)],
                "dim": 1,
                "value": self.tensor(2.0) if "Tensor" in overload.name else 2,
            }
            given["dim"] = (
                [1] if any("List" in str(each.type) and each.name == "dim" for each in schema.arguments) else 1
            )
            given |= {"ord": 2, "src": self.random(3), "shifts": [1], "dims": [1]}
            index = places(x).expand_as(x) if "scatter" in name else places(x)
            given |= {"index": index, "source": x.detach() * 2, "reduce": "amax", "data": x, "kernel_size": [2, 2]}
            given |= {"grad_output": x, "indices": index[:2], "num_weights": 4, "padding_idx": -1}
            given |= {"scale_grad_by_freq": False} | ({"src": given["source"]} if "scatter" in name else {})
            given |= {"self": x[None]} if "pool" in name else {}
            args = [given[each.name] for each in schema.arguments if each.name in given and not each.kwarg_only]
            outs = [each.name for each in schema.arguments if each.is_out]
            results = getattr(torch.ops.aten, overload.packet)(*args) if outs else ()
            kwargs = dict(zip(outs, map(torch.empty_like, [results] if len(outs) == 1 else results), strict=True))
            kwargs |= {"offsets": self.tensor([0, 2])} if name == "segment_reduce" else {}
            with self.subTest(overload.name):
                ours = getattr(getattr(torch.ops.torch_native, overload.packet), schema.overload_name or "default")
                self.assertEqual(str(ours._schema), str(schema).replace("aten::", "torch_native::"))
                torch.library.opcheck(ours, tuple(args), kwargs)

    def test_compile_with_dynamic_shapes_traces_once(self):
        def model(lib, x):
            out = lib.sum(x.detach(), 1, out=x.new_empty(x.shape[0]))
            others = lib.aminmax(x.detach(), dim=1).max, lib.argmax(x, 1), out
            return *(function(lib, x) for function in DIFFERENTIABLE.values()), *others

        compiled = torch.compile(lambda x: model(torch_native, x), fullgraph=True, dynamic=True, backend="aot_eager")
        for shape, stance in (((2, 3), "default"), ((5, 4), "fail_on_recompile")):
            x = self.random(*shape, dtype=torch.float64).requires_grad_()

            def compute(lib, x=x):
                results = model(lib, x) if lib is torch else compiled(x)
                return results, torch.autograd.grad(sum(each.sum() for each in results), x)

            with torch.compiler.set_stance(stance):
                self.assert_served(compute)

    def test_copies_under_vmap_and_compile(self):
        x = self.random(2, 2, 3, dtype=torch.float64)
        for name, function in THROUGH_TORCH.items():
            with self.subTest(name):
                ours, theirs = (lambda x, f=function, lib=lib: f(lib, x) for lib in (torch_native, torch))
                torch.testing.assert_close(torch.vmap(ours)(x), torch.vmap(theirs)(x))
                torch.compiler.reset()
                torch.testing.assert_close(torch.compile(ours, fullgraph=True, backend="aot_eager")(x[0]), theirs(x[0]))

    def test_inductor_keeps_the_bits_of_a_row(self):
        x = self.random(4, 1000)
        compiled = torch.compile(lambda x: torch_native.sum(torch_native.cat([x, x]), 1), fullgraph=True, dynamic=True)
        self.assert_same_bits(compiled(x)[:4], torch_native.sum(x, 1))

    def test_reduce_runs_eagerly_inside_a_compiled_function(self):
        x = self.random(4, 8)
        compiled = torch.compile(lambda x: torch_native.reduce(x + 1, ScaledSum(2.0), 1), backend="eager")
        torch.testing.assert_close(compiled(x), (x + 1).sum(1) * 2)

    def test_export(self):
        class Model(torch.nn.Module):
            def forward(self, x):
                return torch_native.mean(torch_native.cat([x, x * 2], 1), 1)

        for strict in (False, True):
            program = torch.export.export(
                Model(), (self.random(4, 3),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},), strict=strict
            )
            self.assertIn("torch_native.mean", str(program.graph))
            x = self.random(6, 3)
            self.assert_served(
                lambda lib, x=x, program=program: x.mean(1) * 1.5 if lib is torch else program.module()(x)
            )
