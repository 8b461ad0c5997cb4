"""The plans of `TileSelect`."""
