"""Torch functions and modules, traced into row programs."""
