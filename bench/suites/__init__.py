"""The calls that are timed."""
