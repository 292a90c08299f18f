"""Export and import full-precision weights."""

from collections.abc import Callable, Mapping, MutableMapping

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ._inputs import COUNT_KEY, State
from ._master import master_format
from ._rules.base import Rule
from ._state import Misfit, check_like_param, count_on, missing_slots
from ._unwrap import local


@torch.no_grad()
def export_weights(
    params: list[Tensor], states: Mapping[Tensor, State], master_weights: bool
) -> list[Tensor]:
    weights = []
    for param in params:
        weight = param.detach().to(torch.promote_types(param.dtype, torch.float32), copy=True)
        master = master_format(param, master_weights)
        stored = states.get(param, {}).get(master.key) if master else None
        if master and stored is not None:
            local(weight).copy_(
                master.decode(local(param), local(stored).to(param.device).view(master.dtype))
            )
        weights.append(weight)
    return weights


@torch.no_grad()
def import_weights(
    params: list[Tensor],
    weights: list[Tensor],
    rules: list[Rule],
    states: MutableMapping[Tensor, State],
    master_weights: bool,
    describe: Callable[[int], str],
) -> None:
    if not master_weights:
        raise RuntimeError(
            "set_master_weights needs master_weights=True, or the extra precision would be lost"
        )
    if len(weights) != len(params):
        raise ValueError(f"Got {len(weights)} weights for {len(params)} parameters")
    for index, (param, weight) in enumerate(zip(params, weights)):
        try:
            check_like_param("the weight", weight, param)
            if getattr(weight, "placements", None) != getattr(param, "placements", None):
                raise Misfit("the weight is sharded unlike the parameter")
            if weight.is_complex() != param.is_complex():
                raise Misfit(f"the weight has dtype {weight.dtype}, but the parameter has {param.dtype}")
        except Misfit as misfit:
            raise ValueError(f"Cannot set {describe(index)}: {misfit}") from None

    for param, weight, rule in zip(params, weights, rules):
        master = master_format(param, master_weights)
        if master is None:
            param.copy_(weight)
            continue
        rounded, rest = master.encode(local(weight).to(param.device, torch.float32))
        state = states.setdefault(param, {})
        # torch takes Adam's state to be whole or empty.
        if rule.counting == "saved" and COUNT_KEY not in state:
            state.update({COUNT_KEY: count_on(param.device, 0), **missing_slots(state, param, rule, master)})
        if state.get(master.key) is None:  # Otherwise written in place, where a CUDA graph will look.
            state[master.key] = torch.empty_like(param, dtype=master.saved_dtype)
        local(state[master.key]).view(master.dtype).copy_(rest)
        local(param).copy_(rounded)
        increment_version(param)
