"""The plans of `TileSegments`."""
