"""Ops that are a table of strided copies."""
