"""Calls that go to torch."""

import os
import unittest
from dataclasses import replace
from importlib import import_module
from unittest import mock

import torch

import torch_native
from tests.support import OpTest, also_on_gpu, configs
from torch_native.dispatch.cards import planning_with
from torch_native.hw_caps import H100
from torch_native.planning.tuning import HOPPER
from torch_native.runtime.artifact import ARCHITECTURES


@also_on_gpu
class Routing(OpTest):
    def test_what_the_kernels_do_not_serve_gets_torchs_result(self):
        class Subclass(torch.Tensor):
            pass

        x = self.random(3, 4)
        for tensor in (
            x.as_subclass(Subclass),
            x.to_sparse(),
            torch._efficientzerotensor(3, device=self.device),
            x.to("meta"),
        ):
            self.assertRaises(torch_native.StrictError, torch_native.sum, tensor)
            with mock.patch.dict(os.environ, TORCH_NATIVE_STRICT=""):
                torch.testing.assert_close(torch_native.sum(tensor), torch.sum(tensor))

    def test_a_card_that_the_kernels_cannot_run_on_goes_to_torch(self):
        x = self.random(11, 13)
        expected = x.sum(1)
        self.enterContext(mock.patch.dict(os.environ, TORCH_NATIVE_STRICT="0"))
        for card, reason in (
            (planning_with(replace(H100, cc=(8, 0))), "SM90"),
            (planning_with(replace(H100, cc=(13, 0))), "cannot compile for sm_130a"),
            (mock.patch("torch.version.hip", "7.0"), "ROCm"),
        ):
            with planning_with(), card, torch_native.enabled():
                self.assertIn(reason, torch_native.explain("sum", x).reason)
                self.assert_same_bits(x.sum(1), expected)

    def test_the_architectures_are_the_dsls(self):
        known = {name for name in import_module("cutlass").Arch.__members__ if name.endswith("a")}
        self.assertEqual(set(ARCHITECTURES), known - {"sm_101a"})  # CUDA 12's name for sm_110a

    def test_only_a_deliberate_refusal_goes_to_torch(self):
        x = self.random(11, 13)
        self.enterContext(mock.patch.dict(os.environ, TORCH_NATIVE_STRICT="0"))
        self.enterContext(planning_with())
        for kind in (TypeError, RuntimeError):
            with mock.patch("torch_native.ops.reductions.problem.plan_reduction", side_effect=kind("a bug")):
                self.assertRaisesRegex(kind, "a bug", torch_native.sum, x)
                self.assertRaisesRegex(kind, "a bug", torch_native.explain, "sum", x)
                with torch_native.enabled():
                    self.assertRaisesRegex(kind, "a bug", x.sum)

    def test_the_spellings_of_strict_mode(self):
        x = self.random(4)
        self.decline_norms_of_order_3()
        for value in ("0", "", "false", "False", "OFF", "no"):
            with mock.patch.dict(os.environ, TORCH_NATIVE_STRICT=value):
                self.assert_same_bits(torch_native.vector_norm(x, 3), x.norm(3))
        for value in ("1", "true", "on"):
            with mock.patch.dict(os.environ, TORCH_NATIVE_STRICT=value):
                self.assertRaises(torch_native.StrictError, torch_native.vector_norm, x, 3)

    @unittest.skipUnless(hasattr(torch.Tensor, "has_names"), "this torch has no named tensors")
    def test_a_named_tensor_goes_to_torch(self):
        self.enterContext(mock.patch.dict(os.environ, TORCH_NATIVE_STRICT="0"))
        x = self.random(3, 4).rename("row", "column")
        results = [torch_native.sum(x, 1), torch_native.sum(x, "column"), torch_native.cat([x, x])[:, 0]]
        with torch_native.enabled():
            results += [x.sum(1), x.mean("column"), torch.cat([x, x])[:, 0]]
        self.assertEqual({result.names for result in results}, {("row",)})

    def test_64_bit_kernels(self):
        """Small tensors reach them here, so that they are tested without gigabytes."""
        x = self.random(9, 301, 21)
        with planning_with(tuning=replace(HOPPER, index32_limit=0)):
            self.assertTrue(configs("sum", x, 1)[0].index64)
            for dim in (1, 2, (0, 2), None):
                self.assert_like_torch("sum", x, dim)
            self.assert_like_torch("argmax", x.mT)
            for tensors, dim in (([x, x[:, 1:]], 1), ([x, x], 2), ([x.mT], 0)):
                self.assert_like_torch("cat", tensors, dim)
            self.assert_like_torch("fill", x, 2)
