"""`TileSort`."""
