"""`TileSelect`."""
