"""The `torch.optim` protocol, and what we add to it."""
