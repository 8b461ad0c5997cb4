"""The plans of `TileReduce`."""
