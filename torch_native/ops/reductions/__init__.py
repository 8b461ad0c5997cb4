"""Ops that are a `Reduction`."""
