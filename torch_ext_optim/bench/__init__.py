"""Time this package beside `torch.optim` and its peers. From a shell: `python -m torch_ext_optim.bench`."""

from .api import benchmark, benchmark_training

__all__ = ["benchmark", "benchmark_training"]
