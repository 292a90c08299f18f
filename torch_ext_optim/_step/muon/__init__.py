"""Muon's part of a step. Start at `Chunk.update` in `round.py`, which is the algorithm."""
