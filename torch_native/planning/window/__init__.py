"""The plans of `TileWindow`."""
