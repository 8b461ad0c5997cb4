"""The scalar language that reductions and casts are written in. It records arithmetic and runs none."""
