"""Get and set masters and averages. `_state/masters.py` reads one parameter's master."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from .._state.completion import apply_changes, missing_slots
from .._state.counts import usable_count
from .._state.formats import halfway
from .._state.masters import full_weight, idle_masters
from .._state.slots import AVERAGE, COUNT, State, Storage
from .._tensors.unwrap import local
from .context import Context
from .formats import follow_changes
from .weight_matching import Weights, by_name, match


@torch.no_grad()
def export(context: Context, model: nn.Module | None, averaged: bool) -> Any:
    """Copies of the weights, or of their averages. A parameter that has no average gives its weight."""
    stored = context.params_with_storage()
    storages = {id(param): storage for param, storage in stored}

    def weight_of(param: Tensor) -> Tensor:
        state, storage = context.optimizer.state.get(param, {}), storages[id(param)]
        use_average = averaged and storage.keeps_average and AVERAGE in state
        return state[AVERAGE].clone() if use_average else full_weight(param, state, storage)

    if model is None:
        return [weight_of(param) for param, _ in stored]
    return by_name(context, model, weight_of, averaged)


@torch.no_grad()
def set_masters(context: Context, weights: Weights, model: nn.Module | None) -> None:
    """Make the state whole first, and write weights afterwards, so that an interrupt leaves valid state."""
    by_id, rest = match(context, weights, model)
    stored = context.params_with_storage()
    _make_state(context, {id(param) for param, storage in stored if storage.weight_slots} & by_id.keys())
    if model is not None:
        model.load_state_dict(rest, strict=False)
    for param, storage in stored:
        if id(param) in by_id:
            _set_weight(param, by_id[id(param)], context.optimizer.state.get(param, {}), storage)


@torch.no_grad()
def set_averages(context: Context, weights: Weights, model: nn.Module | None) -> None:
    """Weights for which no average is kept are left out, as are buffers: the model does not change."""
    by_id, _ = match(context, weights, model)
    states = context.optimizer.state
    averaged = [
        (param, storage)
        for param, storage in context.params_with_storage()
        if storage.keeps_average and id(param) in by_id
        if param.requires_grad or AVERAGE in states.get(param, ())
    ]
    _make_state(context, {id(param) for param, _ in averaged})
    for param, storage in averaged:
        if AVERAGE not in states[param]:
            with torch.inference_mode(False), torch.no_grad():
                states[param][AVERAGE] = full_weight(param, states[param], storage)
        local(states[param][AVERAGE]).copy_(local(by_id[id(param)]))


def _make_state(context: Context, param_ids: set[int]) -> None:
    """Give these parameters state, so that a master or an average can go into it."""
    follow_changes(context)
    # `torch.distributed.checkpoint` takes an optimizer that has any state to have all of it, and loads only
    # the keys that it finds. So the first entry brings the whole state of every trained parameter with it.
    states = context.optimizer.state
    is_first = not states and bool(param_ids)
    with torch.inference_mode(False), torch.no_grad():  # An inference tensor could never be stepped.
        additions = [
            (param, _state_to_add(param, states.get(param, {}), storage, is_first))
            for param, storage in context.params_with_storage()
            if id(param) in param_ids or (is_first and param.requires_grad)
        ]
    context.core.blank_momentum |= is_first
    for param, changes in additions:
        states[param] = apply_changes(states.get(param, {}), changes)


def drop_blank_momentum(context: Context) -> None:
    """Call before the first step after `_make_state` made the state.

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
