"""`python -m bench.report`."""

from bench.report.page import main

main()
