"""The form that state takes under a group's formats, whether it is loaded or the formats have changed."""

import torch
from torch import Tensor

from .._options import Formats
from .._tensors.dtypes import at_least_fp32
from .._tensors.unwrap import local
from .completion import recoded_moments
from .counts import count_dtype, is_shared, usable_count
from .masters import idle_masters, master_to_take_over
from .parameter import check_saved
from .slots import AVERAGE, COUNT, State, Storage


def state_dtypes(param: Tensor, storage: Storage, formats: Formats) -> dict[str, torch.dtype]:
    """The dtype of each slot, and of each state key that this variant of the rule leaves idle.

    Idle state, such as AMSGrad's, is kept in case its option is switched on.
    """
    idle_dtype = at_least_fp32(param.dtype) if storage.weight_slots or formats.state_bits else param.dtype
    in_use = {slot.key: slot.dtype or param.dtype for slot in storage.slots}
    return dict.fromkeys(storage.rule.state_keys, idle_dtype) | in_use


def format_changes(state: State, param: Tensor, storage: Storage, old: Formats, new: Formats) -> State:
    """The changes that turn state which was kept under `old` into what loading it under `new` would give.

    None removes a key.
    """
    check_saved(state, param, storage)
    changes: State = {AVERAGE: None} if old.keeps_average and not new.keeps_average else {}
    if old._replace(keeps_average=new.keeps_average) == new:
        return changes
    if old.master_weights and not new.master_weights and not master_to_take_over(param, state, storage):
        changes |= dict.fromkeys(idle_masters(state, storage))
    with torch.inference_mode(False), torch.no_grad():  # An inference tensor could never be stepped.
        changes |= recoded_moments(state, param, storage)
        for key, dtype in state_dtypes(param, storage, new).items():
            value = state.get(key)
            if value is not None and key not in changes and value.dtype is not dtype:
                changes[key] = value.to(dtype)
        count, dtype = state.get(COUNT), count_dtype(storage, param.device)
        if not storage.saves_count and getattr(count, "dtype", None) is torch.float64:
            changes[COUNT] = None  # It served only the noise.
        elif count is None and storage.saves_count and not storage.rule.counts_steps:
            changes[COUNT] = usable_count(0, storage, param.device)
        elif isinstance(count, Tensor) and count.dtype is not dtype and not is_shared(count):
            changes[COUNT] = local(count).to(dtype)
    return changes
