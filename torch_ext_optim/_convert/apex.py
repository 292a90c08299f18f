"""Apex's FusedAdam, and DeepSpeed's Adams, which descend from it. Each keeps the step count elsewhere."""

import math

from .base import Reader, adam_options, adam_state, note_unsaved_decay
from .parsing import Group, State, read_count

_LAMB_AND_NOVOGRAD_OPTIONS = ("grad_averaging", "max_coeff", "max_grad_norm")
_NEGLIGIBLE_BIAS = 1e-6


def _recognises(group: Group) -> bool:
    return "bias_correction" in group.options and "betas" in group.options and not group.has_torch_options


def _recognises_deepspeed(group: Group) -> bool:
    return _recognises(group) and ("step" in group.state_keys or "amsgrad" in group.options)


def _read(group: Group, notes: list[str]) -> Group:
    if others := [key for key in _LAMB_AND_NOVOGRAD_OPTIONS if key in group.options]:
        raise ValueError(f"it has {others}, so it is not FusedAdam's")
    note_unsaved_decay(group, notes, "adam_w_mode=True, the default")
    options = adam_options(group.options, ("bias_correction", "step"))

    def read_state(state: State) -> State:
        # DeepSpeedCPUAdam has no count in the group, and counts for each parameter as torch does.
        step = state.get("step", group.options["step"]) if "step" in group.options else state["step"]
        return adam_state(step, state["exp_avg"].clone(), state["exp_avg_sq"].clone())

    states = group.read_states(("exp_avg", "exp_avg_sq"), read_state)
    least_step = 0.0
    if "step" in group.options:
        least_step = _count_of_group(read_count(group.options["step"]), list(states.values()), notes)
    if not group.options["bias_correction"]:
        beta = max(options["betas"])
        unbiased_from = math.ceil(math.log(_NEGLIGIBLE_BIAS, beta)) if 0 < beta < 1 else 0
        least_step = max(least_step, unbiased_from)
        notes.append(
            f"bias_correction=False has no counterpart. Step counts are raised to at least {unbiased_from}, "
            "where the correction has no effect. A parameter that has no state yet will be corrected."
        )
    for state in states.values():
        state["step"].clamp_(min=least_step)
    return Group(options, states)


def _count_of_group(in_group: float, states: list[State], notes: list[str]) -> float:
    """The number of steps that FusedAdam has taken, which is the same for a whole param group.

    Apex counts in the group itself. DeepSpeed leaves that count at zero, and counts for the whole group in
    the state of the last parameter that has a gradient, once for each dtype.
    """
    counts = {float(state["step"]) for state in states} - {in_group}
    dtypes = {state["exp_avg"].dtype for state in states}
    if len(counts) > 1 or (counts and len(dtypes) > 1):
        notes.append(
            "FusedAdam miscounts steps in a group that mixes dtypes or whose last parameter is not always "
            "stepped. Its largest count is used, so the bias correction may differ early in a run."
        )
    return max({in_group, *counts})


def _counts_as_torch(group: Group) -> bool:
    return "step" not in group.options and group.options.get("bias_correction") is True


DEEPSPEED = Reader("DeepSpeed", _recognises_deepspeed, _read, _counts_as_torch)
APEX = Reader("Apex", _recognises, _read)
