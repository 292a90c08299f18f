"""Step counts: the one in `state["step"]`, and the private one of a rule that saves none."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._rules.base import TensorMismatch
from .._tensors.dtypes import widest_dtype
from .._tensors.memory_layout import is_addressable
from .._tensors.unwrap import local
from .slots import Storage

# Dampened SGD treats a buffer's first gradient differently, and only the device knows whether that step
# was skipped. torch's state has no key for it, so the count goes with the buffer's memory, by offset.
# A weak reference to the buffer itself would block `swap_tensors`.
_private_counts: weakref.WeakKeyDictionary[Any, dict[int, Tensor]] = weakref.WeakKeyDictionary()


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


def start_private_count(buffer: Tensor) -> None:
    """Mark a buffer as one that has had no gradient."""
    _cells(buffer)[local(buffer).storage_offset()] = torch.zeros((), dtype=torch.float32, device="cpu")


def private_count(buffer: Tensor, device: torch.device, keep: bool) -> Tensor:
    """A buffer that we did not make is past its first step. `keep` says if a new tensor may be remembered."""
    cells, offset = _cells(buffer), local(buffer).storage_offset()
    count = cells.get(offset)
    if count is None or count.device != device:
        with torch.inference_mode(False):  # Filled and not copied, which would wait for the device.
            count = torch.full((), 1.0 if count is None else count.item(), dtype=torch.float32, device=device)
        if keep:
            cells[offset] = count
    return count


def _cells(buffer: Tensor) -> dict[int, Tensor]:
    return _private_counts.setdefault(local(buffer).untyped_storage(), {})


def without_unstarted(states: Mapping[Any, Any]) -> dict[Any, Any]:
    """The states, less buffers that have only seen skipped steps: `torch.optim` would not have them."""

    def is_unstarted(value: Any) -> bool:
        if not isinstance(value, Tensor) or not is_addressable(shard := local(value)):
            return False
        count = _private_counts.get(shard.untyped_storage(), {}).get(shard.storage_offset())
        return count is not None and not count and not shard.any()

    def started(state: Any) -> Any:
        if not isinstance(state, dict) or not any(map(is_unstarted, state.values())):
            return state
        return {key: value for key, value in state.items() if not is_unstarted(value)}

    return {owner: started(state) for owner, state in states.items()} if _private_counts else dict(states)
