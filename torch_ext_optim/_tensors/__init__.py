"""Questions about tensors that know nothing of optimizers."""
