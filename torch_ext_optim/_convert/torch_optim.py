"""A checkpoint that already has torch's layout, as ours do, is only copied."""

from copy import deepcopy

from .base import Group, Reader, Unconvertible

_ADAM_OPTIONS = {"lr", "betas", "eps", "weight_decay", "amsgrad"}
_SGD_OPTIONS = {"lr", "momentum", "dampening", "weight_decay", "nesterov"}
_ADAM_STATE = {"step", "exp_avg", "exp_avg_sq"}


def _recognises(group: Group) -> bool:
    return group.options.keys() >= _ADAM_OPTIONS or group.options.keys() >= _SGD_OPTIONS


def _read(group: Group, notes: list[str]) -> Group:
    if group.options.keys() >= _ADAM_OPTIONS:
        # Variants of Adam often have its options, and only part of its state.
        for state in group.states.values():
            if 0 < len(_ADAM_STATE & state.keys()) < len(_ADAM_STATE):
                raise Unconvertible(
                    f"its layout is unknown: it has Adam's options, and the state {list(state)}"
                )
    return Group(group.options, deepcopy(group.states))


READER = Reader("torch.optim", _recognises, _read)
