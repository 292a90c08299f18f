"""For maintainers, and not in the wheel. Run each in a checkout: see README.md in this folder."""
