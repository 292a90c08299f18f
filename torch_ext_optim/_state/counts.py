"""The step count in `state["step"]`."""

from typing import Any

import torch
from torch import Tensor

from .._rules.base import TensorMismatch
from .._tensors.dtypes import widest_dtype
from .._tensors.memory_layout import is_addressable
from .._tensors.unwrap import local
from .slots import Storage


def is_shared(value: Any) -> bool:
    """Whether this state is in shared memory. Other processes use it, so it must never be replaced."""
    return isinstance(value, Tensor) and value.is_cpu and is_addressable(value) and value.is_shared()


def count_dtype(storage: Storage, device: torch.device) -> torch.dtype:
    """torch counts in fp32, which stops at 2**24. From then on, only the gradients would vary the noise."""
    keeps_torchs_count = storage.rounds_by_default and storage.rule.counts_steps
    if not storage.stochastic or keeps_torchs_count:
        return torch.float32
    return torch.float64 if widest_dtype(device) is torch.float64 else torch.int64


def usable_count(count: Any, storage: Storage, device: torch.device) -> Tensor:
    """The count as a tensor on `device`. A count that is already fit is returned itself."""
    dtype = count_dtype(storage, device)
    if not isinstance(count, Tensor):
        return torch.full((), float(count or 0), dtype=dtype, device=device)
    count = local(count)
    # The default takes any count, which may be shared or belong to a functional call's caller.
    too_narrow = storage.stochastic and not storage.rounds_by_default and count.itemsize < 8
    if too_narrow and is_shared(count):
        raise TensorMismatch(f"its shared step count is {count.dtype}, and stochastic rounding needs 64 bits")
    if count.is_cpu and device.type != "cpu" and is_addressable(count):
        # A copy would wait for the device, which would also break a graph capture before we could refuse it.
        return torch.full(count.shape, count.item(), dtype=dtype, device=device)
    return count.to(device, dtype) if too_narrow or count.device != device else count
