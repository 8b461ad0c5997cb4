"""Compiling, caching and launching."""
