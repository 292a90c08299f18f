"""Each optimizer's state slots, hyperparameters and formula in tensor ops."""
