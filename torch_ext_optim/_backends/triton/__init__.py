"""The update as Triton launches over a table of addresses. Only `settings` imports without Triton."""
