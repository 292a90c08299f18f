"""Export and import full-precision weights."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim import Optimizer

from .._rules.base import TensorMismatch
from .._state.completion import apply_changes, missing_slots
from .._state.counts import usable_count
from .._state.formats import halfway
from .._state.masters import full_weight, stray_masters
from .._state.parameter import check_like_param
from .._state.slots import COUNT, State, Storage
from .._tensors.unwrap import local
from .requests import describe


@torch.no_grad()
def export(stored: list[tuple[Tensor, Storage]], states: Mapping[Tensor, State]) -> list[Tensor]:
    return [full_weight(param, states.get(param, {}), storage) for param, storage in stored]


@torch.no_grad()
def load(optimizer: Optimizer, stored: list[tuple[Tensor, Storage]], weights: list[Tensor]) -> None:
    if len(weights) != len(stored):
        raise ValueError(f"Got {len(weights)} weights for {len(stored)} parameters")
    for position, ((param, _), weight) in enumerate(zip(stored, weights)):
        try:
            check_like_param("the weight", weight, param)
        except TensorMismatch as mismatch:
            raise ValueError(f"Cannot set {describe(optimizer, position)}: {mismatch}") from None

    for (param, storage), weight in zip(stored, weights):
        if old := optimizer.state.get(param):
            apply_changes(old, dict.fromkeys(stray_masters(param, old, storage)))
        master = storage.weight_format.slot
        if master is None:
            param.copy_(weight)
            continue
        exact = local(weight).to(param.device, torch.float32, copy=True)
        rounded, rest = storage.weight_format.encode([exact], halfway)
        state = optimizer.state.setdefault(param, {})
        # torch takes Adam's state to be whole or empty. An average starts only with the first step.
        if storage.rule.counting == "saved" and COUNT not in state:
            moments = missing_slots(state, param, replace(storage, output_slots=()))
            apply_changes(state, {COUNT: usable_count(0, storage, param.device), **moments})
        if state.get(master.key) is None:  # Otherwise written in place, where a CUDA graph will look.
            state[master.key] = torch.empty_like(param, dtype=master.dtype)
        master.bits(local(state[master.key])).copy_(rest)
        local(param).copy_(rounded)
        increment_version(param)
