"""`TileWindow`."""
