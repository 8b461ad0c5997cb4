"""`reduce` uses the values that a reduction's methods would read now."""

import enum
import math
import types
import unittest
from unittest import mock

import numpy as np
import torch

from tests.kernels.test_reduction import Adding
from tests.support import OpTest, also_on_gpu
from torch_native import reduce
from torch_native.ir.definitions import definition_of
from torch_native.ir.guards import Guard

CUT = 1.5
SETTINGS = {"cuts": [1.5]}
TABLE = np.array([1.5])
MODULE = types.ModuleType("settings")
MODULE.cut = 1.5


def current_cut():
    return CUT


def default_cut(cut=1.5):
    return cut


def above(read, **members):
    """A reduction that counts the elements above `read(self)`."""
    return type("Above", (Adding,), {"cut_of": read, "load": lambda self, x: x > self.cut_of(), **members})()


@also_on_gpu
class ChangedValues(OpTest):
    def check(self, reduction, change, watched=True):
        """The cut is 1.5, and 3.5 inside `change`. A value that is watched costs no new trace while it stays."""
        x = torch.arange(6.0, device=self.device)
        self.assertEqual([reduce(x, reduction).item() for _ in range(2)], [4, 4])
        self.assertEqual(definition_of(reduction) is definition_of(reduction), watched)
        with change:
            self.assertEqual(reduce(x, reduction).item(), 2)
        self.assertEqual(reduce(x, reduction).item(), 4)

    def test_a_global_however_it_is_reached(self):
        class Inherits(type(above(lambda self: CUT))):
            def cut_of(self):
                return super().cut_of()

        for reduction in (
            above(lambda self: CUT),
            above(lambda self: current_cut()),
            above(lambda self: max(CUT for _ in range(2))),
            above(lambda self: self.cut, cut=property(lambda self: CUT)),
            above(staticmethod(current_cut)),
            Inherits(),
        ):
            self.check(reduction, mock.patch.dict(globals(), CUT=3.5))

    def test_a_closure(self):
        cut = 1.5

        def read(self):
            return cut

        x, reduction = torch.arange(6.0, device=self.device), above(read)
        self.assertEqual(reduce(x, reduction).item(), 4)
        cut = 3.5
        self.assertEqual(reduce(x, reduction).item(), 2)

    def test_the_class(self):
        reduction = above(lambda self: self.cut, cut=1.5)
        self.check(reduction, mock.patch.object(type(reduction), "cut", 3.5))
        self.check(reduction, mock.patch.object(type(reduction), "load", lambda self, x: x > 3.5))

    def test_an_object_that_the_instance_holds(self):
        reduction = above(lambda self: self.model.dropout.p * 5)
        reduction.model = torch.nn.ModuleDict({"dropout": torch.nn.Dropout(0.3)})
        self.check(reduction, mock.patch.object(reduction.model.dropout, "p", 0.7))
        self.check(reduction, mock.patch.dict(reduction.model._modules, dropout=torch.nn.Dropout(0.7)))

    def test_containers_modules_and_defaults(self):
        self.check(above(lambda self: SETTINGS["cuts"][0]), mock.patch.dict(SETTINGS, cuts=[3.5]))
        self.check(above(lambda self: SETTINGS.get("cuts")[0]), mock.patch.dict(SETTINGS, cuts=[3.5]))
        self.check(above(lambda self: MODULE.cut), mock.patch.object(MODULE, "cut", 3.5))
        changed = mock.MagicMock()
        changed.__enter__ = lambda _: setattr(default_cut, "__defaults__", (3.5,))
        changed.__exit__ = lambda *_: setattr(default_cut, "__defaults__", (1.5,))
        self.check(above(lambda self: default_cut()), changed)

    def test_what_cannot_be_watched_is_read_at_every_call(self):
        changed = mock.MagicMock()
        changed.__enter__, changed.__exit__ = lambda _: TABLE.fill(3.5), lambda *_: TABLE.fill(1.5)
        self.check(above(lambda self: float(TABLE[0])), changed, watched=False)
        self.check(above(lambda self: vars(MODULE)["cut"]), mock.patch.object(MODULE, "cut", 3.5), watched=False)


class Watching(unittest.TestCase):
    def test_values_that_compare_equal_are_told_apart(self):
        for before, after in ((1, 1.0), (1, True), (0.0, -0.0), ((1, 2), (1.0, 2))):
            owner = types.SimpleNamespace(value=before)
            guard = Guard(owner, "value")
            self.assertTrue(guard.holds())
            owner.value = after
            self.assertFalse(guard.holds(), after)

    def test_a_list_that_changes_in_place(self):
        owner = types.SimpleNamespace(value={"cuts": [1.5, math.nan]})
        guard = Guard(owner, "value")
        self.assertTrue(guard.holds())
        owner.value["cuts"][0] = 3.5
        self.assertFalse(guard.holds())

    def test_what_cannot_be_watched_is_named(self):
        guard = Guard(above(lambda self: TABLE[0] + self.mode.value, mode=enum.Enum("Mode", "A").A), "load")
        self.assertEqual((guard.unwatched, guard.holds()), (["TABLE"], False))
