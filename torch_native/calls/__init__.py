"""How a call gets to a plan and back: checks, routing, replay, `torch.library` and `enable()`."""
