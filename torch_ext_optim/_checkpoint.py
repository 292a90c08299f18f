"""Check a checkpoint against the live optimizer, and convert its state, before anything is replaced."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._inputs import State
from ._layout import is_addressable, is_dense, same_order
from ._master import MASTER_KEYS, MasterFormat, master_format
from ._rules.base import Rule
from ._state import Misfit, check_saved

# How a step is run is the user's choice for this process, not part of the training state.
_LIVE_FLAGS = ("foreach", "fused", "capturable", "differentiable")
# Old checkpoints lack these, and torch fills them in the same way.
_OLD_DEFAULTS = dict.fromkeys(("amsgrad", "maximize", "nesterov", "decoupled_weight_decay"), False)

# The state keys of `torch.optim`'s classes. Any other key is the user's own, and is carried along.
_TORCH_KEYS = {
    "acc_delta", "ax", "col_var", "eta", "exp_avg", "exp_avg_sq", "exp_inf", "grad_avg", "max_exp_avg_sq",
    "momentum_buffer", "mu", "mu_product", "prev", "row_var", "square_avg", "step_size", "sum", "variance",
}  # fmt: skip


class Accepted(NamedTuple):
    # What torch's loader is given. It casts all state but the step count to the parameter's dtype,
    # so the tensors whose dtype matters go round it.
    for_torch: dict[str, Any]
    slots: list[tuple[Tensor, State]]


def accept(
    state_dict: Mapping[str, Any],
    groups: list[dict[str, Any]],
    own_keys: tuple[str, ...],
    read_rule: Callable[[Mapping[str, Any]], Rule],
    master_weights: bool,
    describe: Callable[[int], str],
) -> Accepted:
    """Raises ValueError if the checkpoint does not fit. Leaves `state_dict` as it is."""
    saved_groups = state_dict["param_groups"]
    _check_counts(saved_groups, groups)
    owners = [
        (number, saved_id, param)
        for number, (saved, live) in enumerate(zip(saved_groups, groups))
        for saved_id, param in zip(saved["params"], live["params"])
    ]
    states = dict(state_dict["state"])
    for index, (_, saved_id, _) in enumerate(owners):
        foreign = sorted(_TORCH_KEYS.intersection(states.get(saved_id, ())).difference(own_keys))
        if foreign:
            raise ValueError(
                f"Cannot load the state of {describe(index)}: {foreign} belong to another optimizer"
            )
    known_ids = {saved_id for _, saved_id, _ in owners}
    strays = [key for key, state in states.items() if isinstance(key, int) and key not in known_ids and state]
    if strays:
        raise ValueError(
            f"Cannot load state for parameter {strays[0]}: no param group of the checkpoint lists it"
        )

    rules = [_read_saved_group(number, saved, read_rule) for number, saved in enumerate(saved_groups)]
    slots = []
    for index, (number, saved_id, param) in enumerate(owners):
        state = state_dict["state"].get(saved_id)
        if not state:
            continue
        try:
            converted = _convert(state, param, rules[number], own_keys, master_format(param, master_weights))
        except Misfit as misfit:
            raise ValueError(f"Cannot load the state of {describe(index)}: {misfit}") from None
        slots.append((param, converted))
        states[saved_id] = {k: v for k, v in state.items() if k not in converted and k not in MASTER_KEYS}

    new_groups = [
        {**saved, **{flag: live[flag] for flag in _LIVE_FLAGS if flag in live}}
        for saved, live in zip(saved_groups, groups)
    ]
    return Accepted({**state_dict, "state": states, "param_groups": new_groups}, slots)


def _check_counts(saved_groups: list[dict[str, Any]], groups: list[dict[str, Any]]) -> None:
    # Each message starts as torch's does, for code that matches on it.
    if len(saved_groups) != len(groups):
        raise ValueError(
            "loaded state dict has a different number of parameter groups: "
            f"{len(saved_groups)}, where the optimizer has {len(groups)}"
        )
    for number, (saved, live) in enumerate(zip(saved_groups, groups)):
        if len(saved["params"]) != len(live["params"]):
            raise ValueError(
                "loaded state dict contains a parameter group that doesn't match the size of "
                f"optimizer's group: group {number} has {len(saved['params'])} parameters, "
                f"where the optimizer has {len(live['params'])}"
            )


def _read_saved_group(
    number: int, saved: Mapping[str, Any], read_rule: Callable[[Mapping[str, Any]], Rule]
) -> Rule:
    try:
        return read_rule({**_OLD_DEFAULTS, **saved})
    except KeyError as missing:
        raise ValueError(
            f"Cannot load param group {number}: it lacks {missing}, so it is another optimizer's"
        ) from None


def _convert(
    state: Mapping[str, Any],
    param: Tensor,
    rule: Rule,
    own_keys: tuple[str, ...],
    master: MasterFormat | None,
) -> State:
    check_saved(state, param, rule, master)
    dtypes = dict.fromkeys(own_keys, torch.float32 if master else param.dtype)
    if master:
        dtypes[master.key] = master.saved_dtype
    converted = {}
    for key, value in state.items():
        if key in dtypes and isinstance(value, Tensor):
            if value.is_complex() != param.is_complex():
                raise Misfit(f"{key} has dtype {value.dtype}, but the parameter has {param.dtype}")
            converted[key] = _laid_out_like(param, value, dtypes[key])
    return converted


def _laid_out_like(param: Tensor, value: Tensor, dtype: torch.dtype) -> Tensor:
    """As with torch, a tensor that already fits is shared with the checkpoint, not copied."""
    if value.layout is not torch.strided:
        value = value.to_dense()
    # State in another order than its parameter would keep that parameter off the fast path.
    if (
        is_addressable(param)
        and value.shape == param.shape
        and is_dense(param)
        and not same_order(param, value)
    ):
        return torch.empty_like(param, dtype=dtype).copy_(value)
    return value.to(param.device, dtype)
