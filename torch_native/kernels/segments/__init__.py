"""`TileSegments`."""
