"""The benchmark times only a contestant that has done the work, and records what it measured."""

import json
import pickle
import sys
import tempfile
import unittest
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from bench.harness import clocks, record
from bench.harness.checks import check
from bench.harness.contestants import aten
from bench.report.models import over_compiled
from bench.report.page import page
from bench.report.summary import Standing, contested
from bench.suites.aten_calls import AtenCall
from bench.suites.case import Case, Input
from tests.support import ROOT
from torch_native.hw_caps import B200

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


class Peers(unittest.TestCase):
    def test_what_a_peer_prepares_once_for_an_argument_is_not_timed(self):
        was_captured = {}
        with (
            mock.patch.multiple(clocks, _capture_site=lambda: (None, mock.Mock()), _medians=lambda *args: [1.0]),
            mock.patch.object(torch.cuda, "stream"),
            mock.patch.object(torch.cuda, "CUDAGraph") as graph,
        ):
            clocks.graph_clock([lambda x: was_captured.setdefault(x, graph().capture_begin.called)], "abc")
        self.assertEqual(was_captured, dict.fromkeys("abc", False))

    def test_a_case_reaches_a_process_that_has_other_modules(self):
        case = AtenCall.of("test", "clone", "clone", [Input.dense(4, 8)], {"memory_format": torch.contiguous_format})
        with mock.patch.dict(sys.modules, {"sender": SimpleNamespace(torch=torch), **sys.modules}, clear=True):
            sent = pickle.dumps(case)
        self.assertEqual(pickle.loads(sent), case)

    def test_a_fused_and_a_compiled_model_each_have_their_best_layout(self):
        results = {
            "net": {"ms": {"ours, fused": 100, "compile": 60}},
            "net, channels_last": {"ms": {"ours, fused": 50, "compile": 70}},
            "left out": {"ms": {"ours, fused": 1}},
        }
        self.assertEqual(over_compiled(results), {"net": 1.2})

    def test_only_cases_that_every_peer_ran_are_compared(self):
        times = [{"aten": 4, "compile": 2}, {"aten": 4, "compile": 0.98}, {"aten": 0.5, "compile": 1}, {"aten": 90}]
        results = [{"graph": {"ours": 1, **each}} for each in times]
        self.assertEqual(str(Standing.against("best", contested(results))), "0.99x, 0.98x, 1")
        self.assertEqual(contested(results[3:]), [])


class ResultsFile(unittest.TestCase):
    def test_another_card_is_reported_beside_the_first(self):
        before = json.loads((ROOT / "docs/results.json").read_text())
        path = Path(self.enterContext(tempfile.TemporaryDirectory()), "results.json")
        path.write_text(json.dumps(before))
        options = record.parser_for("bench", None).parse_args(["--json", str(path), "--commit", "abc"])
        with mock.patch("torch_native.caps", return_value=B200):
            record.save(options, "cliffs", rates=[7e6, 6e6, 5e6], results=before["cliffs"]["results"])

        after = json.loads(path.read_text())
        self.assertIn(f"{B200.name}, whose limit is 7.00 TB/s to read", page(after))
        del after[f"cliffs on {B200.name}"]
        self.assertEqual(after, before)
