"""The whole models that are timed."""
