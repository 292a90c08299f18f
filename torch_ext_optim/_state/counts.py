"""The step count in `state["step"]`."""

from typing import Any

import torch
from torch import Tensor

from .._rules.base import TensorMismatch
from .._tensors.dtypes import widest_dtype
from .._tensors.memory_layout import is_addressable
from .._tensors.unwrap import local
from .slots import Storage


def is_shared(count: Any) -> bool:
    """Whether other processes may be counting in it, so that it must never be replaced."""
    return isinstance(count, Tensor) and count.is_cpu and is_addressable(count) and count.is_shared()


def count_dtype(storage: Storage, device: torch.device) -> torch.dtype:
    """fp32 is torch's choice. It stops at 2**24, and the noise would stop with it."""
    if not storage.stochastic:
        return torch.float32
    return torch.float64 if widest_dtype(device) is torch.float64 else torch.int64


def usable_count(count: Any, storage: Storage, device: torch.device) -> Tensor:
    """The count as a tensor on `device`. It is the same object wherever that can be."""
    dtype = count_dtype(storage, device)
    if not isinstance(count, Tensor):
        return torch.full((), float(count or 0), dtype=dtype, device=device)
    count = local(count)
    too_narrow = storage.stochastic and count.itemsize < 8
    if too_narrow and is_shared(count):
        raise TensorMismatch(f"its shared step count is {count.dtype}, and stochastic rounding needs 64 bits")
    return count.to(device, dtype) if too_narrow or count.device != device else count
