"""Drop-in SGD, Adam and AdamW: fused Triton kernels on CUDA, foreach tensor ops elsewhere."""

from . import functional
from ._patch import patch
from .adam import Adam, AdamW
from .sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "functional", "patch"]
__version__ = "0.1.0"
