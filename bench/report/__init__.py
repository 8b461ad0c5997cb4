"""Tables, plots and the benchmarks page."""
