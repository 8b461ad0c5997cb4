"""The plans of `TileRows`."""
