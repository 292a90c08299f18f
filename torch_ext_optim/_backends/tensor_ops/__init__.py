"""The update as torch ops: foreach ops, or ATen's single-pass ones."""
