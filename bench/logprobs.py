"""Records the table of `examples/same_logprobs.py`."""

from __future__ import annotations

from tabulate import tabulate

from bench.harness import record
from examples.same_logprobs import HEADERS, compare


def main() -> None:
    options = record.parser_for("python -m bench.logprobs", __doc__).parse_args()
    record.require_steady_state()
    rows = compare("cuda", 2048, (2, 7, 32, 200))
    print(tabulate(rows, HEADERS, floatfmt=".1f"))
    record.save(options, "log-probabilities", headers=HEADERS, rows=rows)


if __name__ == "__main__":
    main()
