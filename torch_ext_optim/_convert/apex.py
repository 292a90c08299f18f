"""Apex's FusedAdam, and DeepSpeed's Adams, which descend from it. They differ in where the count is."""

import math
from typing import Any

from .base import Group, Reader, Unconvertible, adam_options, adam_state, note_unsaved_decay

_LAMB_AND_NOVOGRAD_OPTIONS = ("grad_averaging", "max_coeff", "max_grad_norm")
_NEGLIGIBLE_BIAS = 1e-6


def _recognises(group: Group) -> bool:
    return "bias_correction" in group.options and "betas" in group.options and not group.has_torch_options


def _recognises_deepspeed(group: Group) -> bool:
    return _recognises(group) and ("step" in group.state_keys or "amsgrad" in group.options)


def _read(group: Group, notes: list[str]) -> Group:
    others = [key for key in _LAMB_AND_NOVOGRAD_OPTIONS if key in group.options]
    if others:
        raise Unconvertible(f"it has {others}, so it is not FusedAdam's")
    group.check_state_keys(("step", "exp_avg", "exp_avg_sq"))
    note_unsaved_decay(group, notes, "adam_w_mode=True, the default")
    options = adam_options(group.options, ("bias_correction", "step"), decoupled=False)
    steps = _steps(group, notes)
    if not group.options["bias_correction"]:
        beta = max(options["betas"])
        unbiased_from = math.ceil(math.log(_NEGLIGIBLE_BIAS, beta)) if 0 < beta < 1 else 0
        steps = {key: max(step, unbiased_from) for key, step in steps.items()}
        notes.append(
            f"bias_correction=False has no counterpart. Step counts are raised to at least {unbiased_from}, "
            "where the correction has no effect. A parameter that has no state yet will be corrected."
        )
    states = {
        key: adam_state(steps[key], state["exp_avg"].clone(), state["exp_avg_sq"].clone())
        for key, state in group.states.items()
    }
    return Group(options, states)


def _steps(group: Group, notes: list[str]) -> dict[Any, int]:
    if "step" not in group.options:  # DeepSpeedCPUAdam counts as torch does.
        return {key: int(state["step"]) for key, state in group.states.items()}
    # Apex counts in the group. DeepSpeed's FusedAdam leaves that at zero, and counts for the whole group
    # in the last parameter that has a gradient, once for each dtype.
    in_group = int(group.options["step"])
    counts = {int(state["step"]) for state in group.states.values() if "step" in state} - {in_group}
    dtypes = {state["exp_avg"].dtype for state in group.states.values()}
    if len(counts) > 1 or (counts and len(dtypes) > 1):
        notes.append(
            "FusedAdam miscounts steps in a group that mixes dtypes or whose last parameter is not always "
            "stepped. Its largest count is used, so the bias correction may differ early in a run."
        )
    return dict.fromkeys(group.states, max({in_group, *counts}))


DEEPSPEED = Reader("DeepSpeed", _recognises_deepspeed, _read)
APEX = Reader("Apex", _recognises, _read)
