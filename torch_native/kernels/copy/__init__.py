"""`TileCopy`."""
