"""The docs' examples run, and their figures are those of the results file."""

import json
import re
import unittest

from bench.report import models, tables
from bench.report.page import page
from bench.report.summary import Standing, mean_of, over_limit
from tests.support import HAS_GPU, ROOT, run_python

README = (ROOT / "README.md").read_text()
PAGES = {path: path.read_text() for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
SECTIONS = json.loads((ROOT / "docs/results.json").read_text())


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
        self.assertIn(tables.headline(SECTIONS), README)
        rows = re.findall(r"(?m)^\| .* \| (\w+) (\| [\d.]+x \| [\d.]+ \|)$", README)
        self.assertGreater(len(rows), 5)
        for suite, figures in rows:
            results = SECTIONS[suite]["results"]
            speed = Standing.against("aten", results).mean
            self.assertEqual(figures, f"| {speed:.2f}x | {mean_of(map(over_limit, results)):.2f} |", suite)

    def test_the_readmes_prose_repeats_the_results(self):
        trained = models.models_of(SECTIONS)
        ours = list(filter(None, (models.first_fused_seconds(SECTIONS, model) for model in trained)))
        compiled = [result["first s"]["compile"] for result in trained.values()]
        for figure in (
            f"first step takes {min(ours):.0f} to {max(ours):.0f} s",
            f"one's takes {min(compiled):.0f} to {max(compiled):.0f} s",
            f"models are {mean_of(models.over_compiled(trained).values()):.2f} times",
            f"`fuse` is {SECTIONS['everyday functions']['rows'][-1][-2]:.2f} times",
        ):
            self.assertIn(figure, " ".join(README.split()))

    def test_the_first_pages_stay_short(self):
        self.assertLess(len(README.encode()), 7000)
        self.assertLess(len(PAGES[ROOT / "docs/benchmarks.md"].encode()), 20000)
