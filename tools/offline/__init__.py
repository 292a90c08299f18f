"""Run the Triton backend's host code with no GPU, and compile the launches that it makes."""

from torch_ext_optim.bench.timing.recording import Launch, recorded_launches

from .compiler import compile_for, inspect_cubin
from .variants import variant_launches

__all__ = ["Launch", "compile_for", "inspect_cubin", "recorded_launches", "variant_launches"]
