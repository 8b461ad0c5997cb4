"""Where the ops meet the PyTorch dispatcher."""
