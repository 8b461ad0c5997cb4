"""The plans of `TileCopy`."""
