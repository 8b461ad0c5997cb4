"""What a backward pass keeps: a program may overwrite what torch does not save, and a checkpoint runs twice alike."""

import gc
import weakref
from contextlib import nullcontext
from itertools import product

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch_native
from tests.support import GpuTest, OpTest, also_on_gpu
from torch_native import fuse
from torch_native.fusion.models import causal_lm_loss

WRITES = (
    lambda z: z.div_(0.7),
    lambda z: z.data.div_(0.1),
    lambda z: torch_native.fill_(z.detach()[1], 3),
    lambda z: z.untyped_storage().resize_(0),
    lambda z: z.untyped_storage().resize_(0).resize_(z.nbytes).fill_(1),
    lambda z: z.untyped_storage().resize_(4 * z.nbytes).fill_(1),
    lambda z: (torch._lazy_clone(z.detach()).fill_(2), z.data.fill_(1)),
)


def centred(h):
    return (h - h.mean(-1, keepdim=True)).tanh()


def saved_by(function, *args):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        function(*args)
    return saved


class SavingTest(OpTest):
    def setUp(self):
        super().setUp()
        self.x, self.target = self.random(6, 40).requires_grad_(), torch.arange(6, device=self.device)

    def gradient(self, loss_of, write=lambda z: None):
        z = self.x * 2
        loss = loss_of(z, self.target)
        write(z)
        return torch.autograd.grad(loss, self.x)[0]


@also_on_gpu
class Overwriting(SavingTest):
    def test_the_logits(self):
        expected = self.gradient(functional.cross_entropy)
        losses = (
            torch_native.cross_entropy,
            torch_native.enabled()(functional.cross_entropy),
            lambda z, target: causal_lm_loss(z, None, 40, shift_labels=target),
            fuse(lambda z, target: -z.log_softmax(-1).gather(-1, target.unsqueeze(-1)).mean()),
        )
        for (number, loss_of), write in product(enumerate(losses), WRITES):
            with self.subTest(loss=number, write=WRITES.index(write)):
                torch.testing.assert_close(self.gradient(loss_of, write), expected)

    def test_a_residual_that_is_added_in_place(self):
        def derivatives(function):
            h = self.x * 2
            for _ in range(2):
                h += function(h) * function(h)
            (first,) = torch.autograd.grad(h.square().sum(), self.x, retain_graph=True)
            (again,) = torch.autograd.grad(h.square().sum(), self.x, create_graph=True)
            return first, torch.autograd.grad(again.square().mean(), self.x)

        torch.testing.assert_close(derivatives(fuse(centred)), derivatives(centred), rtol=1e-4, atol=1e-4)

    def test_what_torch_saves_is_still_guarded(self):
        for function in (fuse(lambda z: z.square()), lambda z: torch_native.layer_norm(z, (40,))):
            with self.assertRaisesRegex(RuntimeError, "modified by an inplace operation"):
                self.gradient(lambda z, target, function=function: function(z).sum(), WRITES[0])

    def test_an_input_of_which_torch_saves_a_copy(self):
        for norm in (
            lambda library, z: library.group_norm(z.view(2, 4, 5, 6).transpose(2, 3), 2),
            lambda library, z: library.rms_norm(z, (40,), self.x[0].detach()),
        ):

            def gradient(library, write, norm=norm):
                z = self.x.bfloat16()
                y = norm(library, z)
                write(z)
                return torch.autograd.grad(y.flatten()[::3].sum(), self.x)

            expected = gradient(functional, lambda z: None)
            torch.testing.assert_close(gradient(torch_native, WRITES[0]), expected, rtol=2e-2, atol=2e-2)

    def test_nothing_is_copied_until_a_write_and_the_logits_never_move(self):
        z = self.x * 2
        address = z.data_ptr()
        saved = saved_by(torch_native.cross_entropy, z, self.target)[0]
        self.assertEqual(saved.data_ptr(), address)
        z.data.zero_()
        self.assertEqual((z.data_ptr(), saved.data_ptr() == address), (address, False))
        self.assert_same_bits(saved.detach(), self.x.detach() * 2)

    def test_a_leaf_gets_its_gradient_and_its_memory_back(self):
        seen = []
        self.x.register_hook(seen.append)
        torch_native.cross_entropy(self.x, self.target).backward()
        torch.testing.assert_close(seen, [self.x.grad])
        self.assertTrue(torch._C._is_cow_tensor(torch._lazy_clone(self.x.detach())))
        storage = weakref.ref(self.x.untyped_storage())
        del self.x
        gc.collect()
        self.assertIsNone(storage())

    def test_a_weight_does_not_keep_its_flat_buffer_alive(self):
        buffer = self.random(4000)
        saved = saved_by(fuse(lambda x, bias: (x + bias).tanh()), self.x, buffer[:40])
        self.assertEqual(saved[1].untyped_storage().nbytes(), 160)


class OverwritingOnDevice(SavingTest, GpuTest):
    def test_the_loss_needs_the_memory_of_its_gradient_alone(self):
        z = torch.randn(1024, 8192, device="cuda", requires_grad=True)
        target = torch.arange(1024, device="cuda")
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        with torch_native.enabled():
            functional.cross_entropy(z, target).backward()
        self.assertLess(torch.cuda.max_memory_allocated() - before, 1.02 * z.nbytes)

    def test_a_write_on_a_side_stream(self):
        expected, side = self.gradient(functional.cross_entropy), torch.cuda.Stream()

        def late_write(z):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                torch.cuda._sleep(20_000_000)
                z.data.fill_(1)

        def late_loss(z, target):
            values = z.clone()
            z.zero_()
            torch.cuda._sleep(20_000_000)  # a copy on any other stream would read the zeros
            return torch_native.cross_entropy(z.copy_(values), target)

        torch.testing.assert_close(self.gradient(torch_native.cross_entropy, late_write), expected)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.testing.assert_close(self.gradient(late_loss, WRITES[1]), expected)

    def test_a_write_inside_a_cuda_graph(self):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = self.gradient(torch_native.cross_entropy, WRITES[1])
        self.x.detach().normal_()
        graph.replay()
        self.x = self.x.detach().requires_grad_()
        torch.testing.assert_close(captured, self.gradient(functional.cross_entropy))

    def test_a_graphs_input_changes_while_a_backward_pass_is_pending(self):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            loss = torch_native.cross_entropy(self.x, self.target)
        self.x.detach().normal_()
        graph.replay()
        torch.testing.assert_close(loss, functional.cross_entropy(self.x, self.target))

    def test_an_input_that_autocast_would_copy(self):
        def gradient(library):
            z = self.x.bfloat16()
            with torch.autocast("cuda", torch.bfloat16):
                y = library.layer_norm(z, (40,)) + library.group_norm(z, 4)
            z.div_(0.7)
            return torch.autograd.grad(y[:, ::3].sum(), self.x)

        torch.testing.assert_close(gradient(torch_native), gradient(functional), rtol=2e-2, atol=2e-2)


@also_on_gpu
class Checkpoints(SavingTest):
    def check(self, function, *contexts):
        """The two runs of the checkpoint are under each pair of contexts."""
        expected = torch.autograd.grad(function(self.x), self.x)
        for first, second in product((nullcontext, *contexts), repeat=2):
            with first():
                loss = checkpoint(function, self.x, use_reentrant=False)
            with second():
                torch.testing.assert_close(torch.autograd.grad(loss, self.x), expected, rtol=2e-2, atol=1e-3)

    def counting(self):
        return FlopCounterMode(display=False)

    def norm_and_loss(self, x):
        images = x.view(6, 2, 5, 4).permute(0, 3, 1, 2)
        with torch.autocast("cuda", torch.bfloat16, enabled=x.is_cuda):
            normed = functional.group_norm(images.bfloat16() if x.is_cuda else images, 2)
        return functional.cross_entropy(normed.flatten(1), self.target)

    def test_one_run_is_enabled(self):
        self.check(self.norm_and_loss, torch_native.enabled)

    def test_one_run_is_watched_by_a_mode(self):
        with torch_native.enabled():
            self.check(self.norm_and_loss, self.counting)
        fused = fuse(centred)
        self.check(lambda x: fused(x)[:, 0].sum(), self.counting)
        self.check(lambda x: torch_native.batch_norm(x, None, None, training=True)[0].sum(), self.counting)
        self.check(lambda x: torch_native.cross_entropy(x, self.target), self.counting)

    def test_the_loss_is_fused_again_outside(self):
        with torch_native.enabled():
            for is_inside in (False, True, False):
                torch_native.report(reset=True)
                if is_inside:
                    checkpoint(functional.cross_entropy, self.x, self.target, use_reentrant=False)
                else:
                    functional.cross_entropy(self.x, self.target)
                self.assertEqual(set(torch_native.report().served), {"log_softmax" if is_inside else "cross_entropy"})
