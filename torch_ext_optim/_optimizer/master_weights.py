"""Export and import full-precision weights. `_state/masters.py` reads one parameter's master."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from .._rules.base import TensorMismatch
from .._state.completion import apply_changes, missing_slots
from .._state.counts import usable_count
from .._state.formats import halfway
from .._state.masters import full_weight, idle_masters
from .._state.parameter import check_like_param
from .._state.slots import AVERAGE, COUNT, State, Storage
from .._tensors.unwrap import local
from .context import Context
from .formats import follow_changes
from .requests import param_names


@torch.no_grad()
def export(context: Context, averaged: bool) -> list[Tensor]:
    """Copies of the weights, or of their averages. A parameter that has no average gives its weight."""
    weights = []
    for param, storage in context.params_with_storage():
        state = context.optimizer.state.get(param, {})
        use_average = averaged and storage.keeps_average and AVERAGE in state
        weights.append(state[AVERAGE].clone() if use_average else full_weight(param, state, storage))
    return weights


@torch.no_grad()
def load(context: Context, weights: list[Tensor]) -> None:
    """Make the state whole first, and write weights afterwards, so that an interrupt leaves valid state."""
    optimizer, stored = context.optimizer, context.params_with_storage()
    if len(weights) != len(stored):
        raise ValueError(f"Got {len(weights)} weights for {len(stored)} parameters")
    for name, (param, _), weight in zip(param_names(optimizer), stored, weights):
        try:
            check_like_param("the weight", weight, param)
        except TensorMismatch as mismatch:
            raise ValueError(f"Cannot set {name}: {mismatch}") from None
    follow_changes(context)

    # `torch.distributed.checkpoint` takes an optimizer that has any state to have all of it, and loads only
    # the keys that it finds. So the first master brings the whole state of every trained parameter with it.
    is_first = not optimizer.state and any(storage.weight_slots for _, storage in stored)
    with torch.inference_mode(False), torch.no_grad():  # An inference tensor could never be stepped.
        additions = [
            (param, _state_to_add(param, optimizer.state.get(param, {}), storage, is_first))
            for param, storage in stored
            if storage.weight_slots or (is_first and param.requires_grad)
        ]
    context.core.blank_momentum |= is_first
    for param, changes in additions:
        optimizer.state[param] = apply_changes(optimizer.state.get(param, {}), changes)
    for (param, storage), weight in zip(stored, weights):
        _set_weight(param, weight, optimizer.state.get(param, {}), storage)


def drop_blank_momentum(context: Context) -> None:
    """Call before the first step after `load` made the state.

    SGD leaves its first gradient undampened only if it finds no momentum buffer.
    """
    context.core.blank_momentum = False
    for param, storage in context.params_with_storage():
        state = context.optimizer.state.get(param, {})
        for slot in storage.state_slots if storage.rule.first_step_differs else ():
            if state.get(slot.key) is not None and not local(state[slot.key]).any():
                del state[slot.key]


def _state_to_add(param: Tensor, state: State, storage: Storage, is_first: bool) -> State:
    """A blank master, and the rest of the state where the optimizer would otherwise take it for complete."""
    # torch's Adam takes any state of a parameter to be complete, whereas its SGD makes what is missing.
    needs_all = storage.rule.counts_steps or (is_first and param.requires_grad)
    if not needs_all or (storage.saves_count and COUNT in state):
        lacking = [slot for slot in storage.weight_slots if state.get(slot.key) is None]
        return {slot.key: torch.zeros_like(param, dtype=slot.dtype) for slot in lacking}
    if storage.rule.first_step_differs and not is_first:  # A buffer of zeros would dampen the first gradient.
        storage = replace(storage, state_slots=())
    if not param.requires_grad:  # A frozen parameter needs no average.
        storage = replace(storage, output_slots=())
    count = {COUNT: usable_count(0, storage, param.device)} if storage.saves_count else {}
    return count | missing_slots(state, param, storage)


def _set_weight(param: Tensor, weight: Tensor, state: State, storage: Storage) -> None:
    """Write in place, because a captured CUDA graph keeps using the same addresses."""
    if storage.keeps_average and AVERAGE in state:
        average = local(state[AVERAGE])
        old_weight = local(full_weight(param, state, storage)).to(average)
        # An average that still equals the old weight has not begun to move, so it starts from the new one.
        if torch.allclose(average, old_weight, rtol=0, atol=0, equal_nan=True):
            average.copy_(local(weight).to(torch.float32 if storage.weight_slots else param.dtype))
    apply_changes(state, dict.fromkeys(idle_masters(state, storage)))
    if not storage.weight_slots:
        param.copy_(weight)
        return
    (master,) = storage.weight_slots
    exact = local(weight).to(param.device, torch.float32, copy=True)
    rounded, rest = storage.weight_format.encode([exact], halfway)
    master.bits(local(state[master.key])).copy_(rest)
    local(param).copy_(rounded)
    increment_version(param)
