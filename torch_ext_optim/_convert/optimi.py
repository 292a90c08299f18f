"""optimi uses torch's state keys for other things: its moments are bias-corrected, and SGD's is `exp_avg`."""

import torch
from torch import Tensor

from .base import Reader, adam_options, adam_state, sgd_options
from .parsing import Group, State, read_count

_OWN_OPTIONS = (
    "beta1", "beta2", "step", "decouple_wd", "decouple_lr", "kahan_sum", "torch_init", "triton",
    "gradient_release", "setup",
)  # fmt: skip
_TENSOR_KEYS = ("exp_avg", "exp_avg_sq", "kahan_comp")


def _recognises(group: Group) -> bool:
    return "kahan_sum" in group.options and "decouple_lr" in group.options and not group.has_torch_options


def _read(group: Group, notes: list[str]) -> Group:
    if "decouple_wd" not in group.options or "k" in group.options:
        raise ValueError("it is that of Adan, Lion, Ranger or StableAdamW")
    decoupled = bool(group.options["decouple_wd"] or group.options["decouple_lr"])
    # Without Kahan summation the key holds None or a uint8 placeholder.
    compensations = (state.get("kahan_comp") for state in group.states.values())
    if any(isinstance(value, Tensor) and value.is_floating_point() for value in compensations):
        notes.append(
            "kahan_comp, the weights' low bits, is dropped. To keep it, use master_weights=True and "
            "pass each weight.float() + kahan_comp to set_master_weights()."
        )
        if decoupled and group.options["weight_decay"]:
            notes.append(
                "optimi's decay of 16-bit weights bypasses the Kahan sum, so small decay was rounded away. "
                "It now takes effect. To go on as before, set the converted groups' weight_decay to 0."
            )

    options = dict(group.options)
    if options["decouple_lr"] and options["weight_decay"]:
        options["weight_decay"] = options["weight_decay"] / options["max_lr"]
    if "min_lr" not in options:  # Otherwise max_lr is also OneCycleLR's.
        options.pop("max_lr", None)
    # Gradient release puts the key `group` into a parameter's state, even before its first step.
    states = group.map_states(lambda state: {key: value for key, value in state.items() if key != "group"})
    started = Group(options, {saved_id: state for saved_id, state in states.items() if state})
    return _read_sgd(started, decoupled, notes) if "momentum" in options else _read_adam(started, decoupled)


def _read_adam(group: Group, decoupled: bool) -> Group:
    saved = {**group.options, "betas": (group.options["beta1"], group.options["beta2"])}
    options = adam_options(saved, _OWN_OPTIONS, decoupled)

    def read_state(state: State) -> State:
        step = read_count(state["step"] if "step" in state else saved["step"])
        moments = zip((state["exp_avg"], state["exp_avg_sq"]), options["betas"])
        return adam_state(step, *(_uncorrected(moment, beta, step) for moment, beta in moments))

    return Group(options, group.read_states(_TENSOR_KEYS, read_state))


def _uncorrected(moment: Tensor, beta: float, step: float) -> Tensor:
    """Undo the bias correction, which torch applies anew on each step."""
    return moment.to(torch.promote_types(moment.dtype, torch.float32)) * (1 - beta**step)


def _read_sgd(group: Group, decoupled: bool, notes: list[str]) -> Group:
    momentum = group.options["momentum"]
    dampening = momentum if group.options["dampening"] else 0  # optimi's dampening is only a flag.
    options = sgd_options({**group.options, "dampening": dampening}, _OWN_OPTIONS)
    if not momentum:  # Decoupled weight decay and the usual kind are then the same.
        return Group(options, {})
    if decoupled and options["weight_decay"]:
        options["weight_decay"] *= (1 - momentum) / (1 - dampening)
        notes.append(
            "SGD has no decoupled weight decay. It is now added to the gradient, with weight_decay set so "
            "that the weights shrink at the same rate once the momentum has taken it up."
        )
    states = group.read_states(_TENSOR_KEYS, lambda state: {"momentum_buffer": state["exp_avg"].clone()})
    return Group(options, states)


READER = Reader("optimi", _recognises, _read)
