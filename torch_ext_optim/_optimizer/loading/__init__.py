"""Check a checkpoint against the live optimizer, and convert its state, before anything is replaced."""
