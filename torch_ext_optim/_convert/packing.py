"""Pack Adam's moments ahead of a distributed load, which reads only the new optimizer's keys."""

import torch
from torch import Tensor

from .._state.packed_moments import PACKED_MOMENTS
from .parsing import Group, State, reading
from .quantised import map_shard
from .torch_optim import rule_of


def pack_moments(groups: list[Group]) -> None:
    """Changes the groups in place, so that each parameter's wide moments are freed once they are packed."""
    rules = [rule_of(group.options) for group in groups]
    if "Adam" not in rules:
        raise ValueError("state_bits=8 is for the moments of Adam and AdamW, and this checkpoint has none")
    for number, (group, rule) in enumerate(zip(groups, rules)):
        # Muon's AdamW groups get their format from this key, and a strict load wants every key of a group.
        if rule == "Adam" and group.options.setdefault("state_bits", 8) == 8:
            with reading(f"Cannot pack param group {number}"):
                if group.options.get("amsgrad"):
                    raise ValueError("state_bits=8 cannot go with AMSGrad")
                group.map_states(_pack)


def _pack(state: State) -> State:
    if state.get("exp_avg") is not None:
        state[PACKED_MOMENTS.slot.key] = map_shard(_words, *map(state.pop, PACKED_MOMENTS.holds))
    return state


def _words(exp_avg: Tensor, exp_avg_sq: Tensor) -> Tensor:
    if exp_avg.is_complex():
        raise ValueError("state_bits=8 has no complex format")
    words = torch.empty_like(exp_avg, dtype=PACKED_MOMENTS.slot.dtype)
    PACKED_MOMENTS.slot.bits(words).copy_(PACKED_MOMENTS.nearest(exp_avg, exp_avg_sq))
    return words
