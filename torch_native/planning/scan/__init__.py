"""The plans of `TileScan`."""
