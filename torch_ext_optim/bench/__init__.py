"""Time this package beside `torch.optim` and its peers. From a shell: `python -m torch_ext_optim.bench`."""

from .suites import benchmark

__all__ = ["benchmark"]
