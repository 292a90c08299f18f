"""One step, for any backend."""
