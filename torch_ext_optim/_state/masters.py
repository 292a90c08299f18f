"""A parameter's weight at full precision."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._tensors.dtypes import at_least_fp32
from .._tensors.unwrap import local
from .formats import MASTERS
from .slots import MASTER_SLOTS, Storage


def _usable_master(param: Tensor, state: Mapping[str, Any], storage: Storage) -> torch.dtype | None:
    """The 16-bit dtype that the state's master was made for, or None if there is no master to use.

    A master can be used if the options still keep it, or if the parameter has been cast up to fp32 or fp64.
    """
    for dtype, slot in MASTER_SLOTS.items():
        stored = state.get(slot.key)
        if not isinstance(stored, Tensor) or stored.shape != param.shape:
            continue
        is_wide = param.dtype in (torch.float32, torch.float64)
        if (slot in storage.weight_slots or is_wide) and (stored.dtype is slot.dtype or not slot.raw):
            return dtype
    return None


def full_weight(param: Tensor, state: Mapping[str, Any], storage: Storage) -> Tensor:
    """The parameter together with its master's extra bits, as a new tensor of fp32 at least."""
    weight = torch.zeros_like(param, dtype=at_least_fp32(param.dtype)).copy_(param.detach())
    dtype = _usable_master(param, state, storage)
    if dtype is not None:
        slot, shard = MASTER_SLOTS[dtype], local(weight)
        narrow = shard.to(dtype)
        stored = slot.bits(local(state[slot.key]).to(shard.device, slot.dtype))
        # If an fp32 weight no longer fits in 16 bits, the user has set it since the cast, so it stays.
        shard.copy_(torch.where(narrow == shard, MASTERS[dtype].decode([narrow, stored])[0], shard))
    return weight


def idle_masters(state: Mapping[str, Any], storage: Storage) -> list[str]:
    """The keys of masters in the state that no step will update, since the dtype or the options changed."""
    idle_slots = (slot for slot in MASTER_SLOTS.values() if slot not in storage.weight_slots)
    return [slot.key for slot in idle_slots if state.get(slot.key) is not None]


def master_to_take_over(param: Tensor, state: Mapping[str, Any], storage: Storage) -> str | None:
    """The key of an idle master whose bits the parameter can hold itself, because it has been cast up."""
    dtype = _usable_master(param, state, storage)
    return None if dtype is None or storage.weight_slots else MASTER_SLOTS[dtype].key
