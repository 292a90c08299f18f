"""For maintainers, and not in the wheel. Run each in a checkout: see docs/performance-work.md."""
