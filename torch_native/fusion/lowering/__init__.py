"""From an island to row programs."""
