"""Run the Triton backend's host code with no GPU, and compile the launches that it makes."""

from .compiler import compile_for, inspect_cubin
from .recording import Launch, recorded_launches
from .variants import variant_launches

__all__ = ["Launch", "compile_for", "inspect_cubin", "recorded_launches", "variant_launches"]
