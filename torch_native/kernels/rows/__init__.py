"""`TileRows`."""
