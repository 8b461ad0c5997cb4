"""The docs' examples run, and their figures are those of the results file."""

import json
import re
import unittest

from bench.report.page import page
from bench.report.summary import Standing, contested, mean_of, over_limit
from tests.support import HAS_GPU, ROOT, run_python

README = (ROOT / "README.md").read_text()
PAGES = {path: path.read_text() for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
SECTIONS = json.loads((ROOT / "docs/results.json").read_text())


def speed(result, contestant):
    return f"{result['ms']['stock'] / result['ms'][contestant]:.2f}x"


class Docs(unittest.TestCase):
    def test_examples_run(self):
        examples = [example for text in PAGES.values() for example in re.findall(r"(?s)```python\n(.*?)```", text)]
        self.assertGreater(len(examples), 3)
        self.assertTrue(all("assert" in example for example in examples), "an example checks nothing")
        script = "\n".join(examples)
        if not HAS_GPU:
            script = "import torch_native; (block := torch_native.interpret()).__enter__()\n" + script
            script = script.replace('device="cuda"', 'device="cpu"')
        run_python("-c", script, TORCH_NATIVE_STRICT="1")

    def test_links_lead_somewhere(self):
        for path, text in PAGES.items():
            for name, anchor in re.findall(r"\]\(([^)#:]+)#?([^):]*)\)", text):
                target = path.parent / name
                self.assertTrue(target.exists(), f"{path.name}: {name}")
                if anchor:
                    self.assertRegex(target.read_text(), rf"(?im)^#+ {anchor.replace('-', '.')}$")

    def test_the_rows_of_a_table_have_as_many_cells_as_its_header(self):
        for path, text in PAGES.items():
            for table in re.findall(r"(?m)(?:^\|.*\n)+", text):
                widths = {len(re.findall(r"(?<!\\)\|", row)) for row in table.splitlines()}
                self.assertEqual(len(widths), 1, f"{path.name}:\n{table}")

    def test_the_benchmarks_page_is_generated_from_the_results(self):
        self.assertEqual(PAGES[ROOT / "docs/benchmarks.md"], page(SECTIONS), "run python -m bench.report")

    def test_the_readme_repeats_the_results(self):
        firsts = {model: f"{stock + more:.0f} s" for model, stock, more, *_ in SECTIONS["first steps, fused"]["rows"]}
        models = SECTIONS["training steps, without peers"]["models"]
        for model, result in models.items():
            peer = SECTIONS["training steps"]["models"].get(model)
            ours = speed(result, "ours"), speed(result, "ours, fused"), firsts.get(model, "")
            compiled = (speed(peer, "compile"), f"{peer['first s']['compile']:.0f} s") if peer else ("", "")
            self.assertIn(f"| {' | '.join([model, *ours, *compiled])} |", README)
        self.assertIn(f"GPT-2 reaches {speed(models['GPT-2'], 'ours, no logits')}", README)
        suites = ("models", "cliffs", "fused_rows", "channel_norms", "copies", "transposes", "more_reductions")
        for suite in (*suites, "scans", "topk"):
            results = SECTIONS[suite]["results"]
            best = Standing.against("best", contested(results))
            best = f"{best} of {len(contested(results))}" if best else "not run"
            figures = len(results), Standing.against("aten", results), best, mean_of(map(over_limit, results))
            self.assertIn("| {} | {} | {} | {:.2f}x |".format(*figures), README)
