"""`TileReduce`."""
