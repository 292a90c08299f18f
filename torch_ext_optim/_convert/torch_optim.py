"""A checkpoint that already has torch's layout, as ours do, is only copied. 8-bit state is unpacked."""

from copy import deepcopy

from torch import Tensor

from .._state.packed_moments import PACKED_MOMENTS
from .base import Group, Reader, State, Unconvertible, adam_state
from .quantised import decode_locally

_ADAM_OPTIONS = {"lr", "betas", "eps", "weight_decay", "amsgrad"}
_SGD_OPTIONS = {"lr", "momentum", "dampening", "weight_decay", "nesterov"}
_ADAM_STATE = {"step", "exp_avg", "exp_avg_sq"}


def _recognises(group: Group) -> bool:
    return group.options.keys() >= _ADAM_OPTIONS or group.options.keys() >= _SGD_OPTIONS


def _unpacked(state: State) -> State:
    slot = PACKED_MOMENTS.slot
    words = state.pop(slot.key, None)
    if words is None:
        return state
    if words.dtype is not slot.dtype:
        raise Unconvertible(f"{slot.key} holds raw bits, which the cast to {words.dtype} has destroyed")

    def moment(index: int) -> Tensor:
        return decode_locally(lambda shard: PACKED_MOMENTS.decode([slot.bits(shard)])[index], words)

    return state | adam_state(state["step"], moment(0), moment(1))


def _read(group: Group, notes: list[str]) -> Group:
    states = {key: _unpacked(deepcopy(state)) for key, state in group.states.items()}
    if group.options.keys() >= _ADAM_OPTIONS:
        # Variants of Adam often have its options, and only part of its state.
        for state in states.values():
            if 0 < len(_ADAM_STATE & state.keys()) < len(_ADAM_STATE):
                raise Unconvertible(
                    f"its layout is unknown: it has Adam's options, and the state {list(state)}"
                )
    return Group(group.options, states)


READER = Reader("torch.optim", _recognises, _read)
