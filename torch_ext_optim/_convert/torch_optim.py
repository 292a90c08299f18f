"""A checkpoint that already has torch's layout, as ours do, is only copied. 8-bit state is unpacked."""

from copy import deepcopy
from typing import Literal

from torch import Tensor

from .._state.packed_moments import PACKED_MOMENTS
from .._state.slots import ADDED_KEYS
from .base import Reader, adam_options, adam_state, sgd_options
from .parsing import Group, State, checked_state
from .quantised import map_shard

_ADAM_OPTIONS = {"lr", "betas", "eps", "weight_decay", "amsgrad"}
_SGD_OPTIONS = {"lr", "momentum", "dampening", "weight_decay"}
_MUON_OPTIONS = {
    "lr",
    "weight_decay",
    "momentum",
    "nesterov",
    "ns_coefficients",
    "eps",
    "ns_steps",
    "adjust_lr_fn",
}
_ADAM_STATE = ["step", "exp_avg", "exp_avg_sq"]
_TENSOR_KEYS = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "velocity", *ADDED_KEYS}


def rule_of(options: State) -> Literal["SGD", "Adam", "Muon"] | None:
    """Which rule stepped a param group, if the group has torch's layout."""
    # An old torch's group lacks `maximize`, and one that was converted from FlashOptim may lack `nesterov`.
    if options.keys() >= _SGD_OPTIONS and ("nesterov" in options or "maximize" in options):
        return "SGD"
    if options.keys() >= _MUON_OPTIONS:  # An AdamW group of our Muon has these too.
        return "Muon" if options.get("use_muon", True) else "Adam"
    return "Adam" if options.keys() >= _ADAM_OPTIONS else None


def _recognises(group: Group) -> bool:
    return rule_of(group.options) is not None


def _read(group: Group, notes: list[str]) -> Group:
    rule = rule_of(group.options)
    is_adam = rule not in ("SGD", "Muon")
    if rule != "Muon":
        check_options = adam_options if is_adam else sgd_options
        check_options(group.options)  # The options stay as they are.
    return Group(group.options, group.map_states(lambda state: _copied(state, is_adam)))


def _copied(state: State, is_adam: bool) -> State:
    """A checked copy of one parameter's state. Keys that we do not know are the user's, and are kept."""
    state, slot = deepcopy(state), PACKED_MOMENTS.slot
    checked_state({key: state[key] for key in state.keys() & _TENSOR_KEYS}, _TENSOR_KEYS)
    if (words := state.pop(slot.key, None)) is not None:
        if words.dtype is not slot.dtype:
            raise ValueError(f"{slot.key} holds raw bits, which the cast to {words.dtype} has destroyed")
        return state | adam_state(state["step"], _unpacked(words, 0), _unpacked(words, 1))
    held = [key for key in _ADAM_STATE if state.get(key) is not None]
    if is_adam and held:
        if held != _ADAM_STATE:  # Variants of Adam often have its options, and only part of its state.
            raise ValueError(f"its layout is unknown: it has Adam's options, and the state {list(state)}")
        adam_state(*(state[key] for key in held))  # Only to check them.
    return state


def _unpacked(words: Tensor, index: int) -> Tensor:
    """The first or the second moment of 8-bit state."""
    slot = PACKED_MOMENTS.slot
    return map_shard(lambda shard: PACKED_MOMENTS.decode([slot.bits(shard)])[index], words)


READER = Reader("torch.optim", _recognises, _read)
