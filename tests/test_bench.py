"""The benchmark times only a contestant that has done the work."""

import unittest

import torch

from bench.case import Case, Input
from bench.contestants import aten, check

CAT = Case("test", "empty_cache", "cat", (Input.dense(0), Input.dense(4, 8)), {"dim": 0})
FILL = Case("test", "fill", "fill_", (Input.dense(4, 8),), {"value": 1.5})


class ResultCheck(unittest.TestCase):
    def assert_refused(self, case, function, reason):
        argument = case.make("cpu")
        expected = aten(case)(argument).clone()
        check(case, aten(case), argument, expected)
        with self.assertRaisesRegex(ValueError, reason):
            check(case, function, argument, expected)

    def test_wrong_values_are_refused(self):
        self.assert_refused(CAT, lambda inputs: torch.cat(inputs) + 1, "wrong result")

    def test_an_input_does_not_pass_for_its_copy(self):
        self.assert_refused(CAT, lambda inputs: inputs[1], "is an input")

    def test_a_fill_must_write_its_input(self):
        self.assert_refused(FILL, lambda x: x, "wrong result")
