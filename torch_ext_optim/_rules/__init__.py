"""Each optimizer's hyperparameters, state checks and formula. A rule knows no backend and no format."""
