"""What `python -m torch_native` runs."""
