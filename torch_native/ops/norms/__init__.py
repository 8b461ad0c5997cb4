"""Ops that are row programs: the norms, softmax and the loss."""
