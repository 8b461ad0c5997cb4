"""Ops that keep the running values of a `Reduction`."""
