"""Sort a model's parameters into param groups for `Muon`, and build the optimizer from a model."""
