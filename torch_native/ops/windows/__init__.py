"""Ops that reduce windows: pooling and upsampling."""
