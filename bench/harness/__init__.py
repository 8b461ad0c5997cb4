"""The clocks, the contestants, and the record of a run."""
