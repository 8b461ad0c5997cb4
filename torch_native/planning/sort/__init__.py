"""The plans of `TileSort`."""
