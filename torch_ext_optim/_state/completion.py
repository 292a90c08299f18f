"""Work out what a parameter's state lacks, or holds in another format. Existing tensors are not changed."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._rules.base import TensorMismatch
from .._tensors.unwrap import local
from .counts import is_shared, usable_count
from .formats import Slot
from .masters import full_weight, idle_masters
from .packed_moments import PACKED_MOMENTS
from .slots import AVERAGE, COUNT, State, Storage


def needed_changes(state: State, param: Tensor, storage: Storage, count_device: torch.device) -> State:
    """The changes after which the whole state is fit to be stepped. None removes a key."""
    if torch.is_inference_mode_enabled():  # State that is made there could never be updated outside it.
        with torch.inference_mode(False), torch.no_grad():
            return needed_changes(state, param, storage, count_device)
    changes = {}
    if storage.saves_count:
        count = usable_count(state.get(COUNT), storage, count_device)
        changes = {} if count is state.get(COUNT) else {COUNT: count}
    changes |= missing_slots(state, param, storage)
    return changes | dict.fromkeys(idle_masters(state, storage)) if state else changes


def missing_slots(state: Mapping[str, Any], param: Tensor, storage: Storage) -> State:
    """The changes after which every slot is fit to be stepped. None removes a key."""
    changes = recoded_moments(state, param, storage) if state else {}
    for slot in storage.slots:
        value = changes.get(slot.key, state.get(slot.key))
        if value is None and slot.key == AVERAGE:
            changes[slot.key] = full_weight(param, state, storage)
        elif value is None:
            changes[slot.key] = torch.zeros_like(param, dtype=slot.dtype)
        elif value.layout is not torch.strided:  # torch's SGD keeps sparse buffers.
            dense = torch.empty_like(param, dtype=slot.dtype or value.dtype)
            changes[slot.key] = dense.copy_(value.to_dense())
        elif slot.dtype not in (None, value.dtype):
            if is_shared(value):  # The other processes would go on with the old tensor.
                raise TensorMismatch(f"its shared {slot.key} is {value.dtype}, and must be {slot.dtype}")
            changes[slot.key] = value.to(slot.dtype)
    return changes


def recoded_moments(state: Mapping[str, Any], param: Tensor, storage: Storage) -> State:
    """The changes that pack or unpack moments which were written under another `state_bits`."""
    packed, keys = PACKED_MOMENTS.slot, PACKED_MOMENTS.holds

    def stored(slot: Slot, values: Tensor) -> Tensor:
        tensor = torch.zeros_like(param, dtype=slot.dtype)
        slot.bits(local(tensor)).copy_(values)
        return tensor

    if storage.state_format is PACKED_MOMENTS and state.get(keys[0]) is not None:
        words = PACKED_MOMENTS.nearest(*(local(state[key]) for key in keys))
        return {packed.key: stored(packed, words), **dict.fromkeys(keys)}
    if storage.state_format is not PACKED_MOMENTS and state.get(packed.key) is not None:
        moments = PACKED_MOMENTS.decode([packed.bits(local(state[packed.key]))])
        slots = storage.state_slots
        return {packed.key: None, **{slot.key: stored(slot, moment) for slot, moment in zip(slots, moments)}}
    return {}


def apply_changes(state: State, changes: State) -> State:
    """Changes `state` in place, and returns it."""
    for key, value in changes.items():
        if value is None:
            state.pop(key, None)
        else:
            state[key] = value
    return state
