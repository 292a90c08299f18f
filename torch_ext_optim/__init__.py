"""Drop-in SGD, Adam and AdamW: fused Triton kernels on CUDA, foreach tensor ops elsewhere."""

from . import functional
from ._convert import convert_state_dict
from ._patch import patch
from .adam import Adam, AdamW
from .sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "convert_state_dict", "functional", "patch"]
__version__ = "0.2.0"
