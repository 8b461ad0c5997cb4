"""`TileScan`."""
