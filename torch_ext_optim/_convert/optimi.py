"""optimi uses torch's state keys for other things: its moments are bias-corrected, and SGD's is `exp_avg`."""

import torch
from torch import Tensor

from .base import Group, Reader, Unconvertible, adam_options, adam_state, sgd_options

_OWN_OPTIONS = (
    "beta1", "beta2", "step", "decouple_wd", "decouple_lr", "kahan_sum", "torch_init", "triton",
    "gradient_release", "setup",
)  # fmt: skip
_STATE_KEYS = ("exp_avg", "exp_avg_sq", "kahan_comp", "step", "group")


def _recognises(group: Group) -> bool:
    return "kahan_sum" in group.options and "decouple_lr" in group.options and not group.has_torch_options


def _read(group: Group, notes: list[str]) -> Group:
    if "decouple_wd" not in group.options or "k" in group.options:
        raise Unconvertible("it is that of Adan, Lion, Ranger or StableAdamW")
    group.check_state_keys(_STATE_KEYS)
    decoupled = bool(group.options["decouple_wd"] or group.options["decouple_lr"])
    # Without Kahan summation the key holds None or a uint8 placeholder.
    compensations = (state.get("kahan_comp") for state in group.states.values())
    if any(value is not None and value.is_floating_point() for value in compensations):
        notes.append(
            "kahan_comp, the weights' low bits, is dropped. To keep it, use master_weights=True and "
            "pass each weight.float() + kahan_comp to set_master_weights()."
        )
        if decoupled and group.options["weight_decay"]:
            notes.append(
                "optimi's decay of 16-bit weights bypasses the Kahan sum, so small decay was rounded away. "
                "With master_weights=True it will take effect."
            )

    options = dict(group.options)
    if options["decouple_lr"] and options["weight_decay"]:
        options["weight_decay"] = options["weight_decay"] / options["max_lr"]
    if "min_lr" not in options:  # Otherwise max_lr is also OneCycleLR's.
        options.pop("max_lr", None)
    # Gradient release gives a parameter the key `group` before its first step.
    started = {key: state for key, state in group.states.items() if state.keys() != {"group"}}
    if "momentum" in options:
        return _read_sgd(Group(options, started), decoupled, notes)
    return _read_adam(Group(options, started), decoupled)


def _read_adam(group: Group, decoupled: bool) -> Group:
    beta1, beta2 = betas = group.options["beta1"], group.options["beta2"]
    states = {}
    for key, state in group.states.items():
        step = int(state["step"] if "step" in state else group.options["step"])
        states[key] = adam_state(
            step, _uncorrected(state["exp_avg"], beta1, step), _uncorrected(state["exp_avg_sq"], beta2, step)
        )
    return Group(adam_options({**group.options, "betas": betas}, _OWN_OPTIONS, decoupled=decoupled), states)


def _uncorrected(moment: Tensor, beta: float, step: int) -> Tensor:
    return moment.to(torch.promote_types(moment.dtype, torch.float32)) * (1 - beta**step)


def _read_sgd(group: Group, decoupled: bool, notes: list[str]) -> Group:
    momentum = group.options["momentum"]
    dampening = momentum if group.options["dampening"] else 0  # Saved as a flag.
    options = sgd_options(group.options, _OWN_OPTIONS, momentum=momentum, dampening=dampening)
    if not momentum:  # Both kinds of decay are then the same.
        return Group(options, {})
    if decoupled and options["weight_decay"]:
        options["weight_decay"] *= (1 - momentum) / (1 - dampening)
        notes.append(
            "SGD has no decoupled weight decay. It is now added to the gradient, with weight_decay set so "
            "that the weights shrink at the same rate once the momentum has taken it up."
        )
    states = {key: {"momentum_buffer": state["exp_avg"].clone()} for key, state in group.states.items()}
    return Group(options, states)


READER = Reader("optimi", _recognises, _read)
