"""bitsandbytes gives every algorithm the same keys: `state1`, `state2`, and the group's `betas`."""

import torch
from torch import Tensor

from .base import Group, Reader, State, Unconvertible, adam_options, adam_state, sgd_options
from .quantised import in_memory_order, scale_blocks

_NESTED = "__bnb_optimizer_quant_state__"
_ADEMAMIX_OPTIONS = ("alpha", "t_alpha", "t_beta3")  # Adam's groups have them too.
_STATE_KEYS = ("step", "state1", "state2", "qmap1", "qmap2", "absmax1", "absmax2", "gnorm_vec")
_BLOCK_SIZES = (256, 2048)  # Early releases used the larger.


def _recognises(group: Group) -> bool:
    return not group.state_keys.isdisjoint((_NESTED, "state1")) or (
        "t_beta3" in group.options and not group.has_torch_options
    )


def _read(group: Group, notes: list[str]) -> Group:
    options = group.options
    states = {key: _flattened(state) for key, state in group.states.items()}
    group = Group(options, states)
    _check_algorithm(group)
    if "gnorm_vec" in group.state_keys:
        notes.append("percentile_clipping is dropped. The nearest option is max_grad_norm.")

    if "state2" in group.state_keys or "t_beta3" in options or (not states and options["eps"]):
        return Group(
            adam_options(options, _ADEMAMIX_OPTIONS, decoupled=True),  # Its Adam is AdamW too.
            {
                key: adam_state(state["step"], _decode(state, 1, notes), _decode(state, 2, notes))
                for key, state in states.items()
            },
        )

    momentum, dampening = options["betas"]
    if options["eps"] or not momentum:
        raise Unconvertible("it is RMSprop's or Adagrad's")
    if dampening:
        raise Unconvertible(
            f"with betas={options['betas']} it is Lion's, or that of SGD with dampening. bitsandbytes "
            "ignores dampening, so if it is SGD's, set the group's betas to (momentum, 0) first"
        )
    return Group(
        sgd_options(options, ("betas", "eps"), momentum=momentum, dampening=0),
        {key: {"momentum_buffer": _decode(state, 1, notes)} for key, state in states.items()},
    )


def _flattened(state: State) -> State:
    return {**{key: value for key, value in state.items() if key != _NESTED}, **state.get(_NESTED, {})}


def _check_algorithm(group: Group) -> None:
    if len(group.options["betas"]) != 2:
        raise Unconvertible("it has three betas, so it is AdEMAMix's")
    if "unorm_vec" in group.state_keys:
        raise Unconvertible("it limits the update's norm, so it is LAMB's or LARS's")
    if "max1" in group.state_keys:
        raise Unconvertible("8-bit state with block_wise=False is not supported")
    group.check_state_keys(_STATE_KEYS)


def _decode(state: State, number: int, notes: list[str]) -> Tensor:
    stored = state[f"state{number}"]
    if not stored.is_contiguous() and not stored.is_cuda:
        notes.append(
            "Some state is not contiguous, as with channels-last weights. It was read as the CUDA kernels "
            "write it. If the run was on a CPU, make every state1 and state2 contiguous before converting."
        )
    # The state takes its parameter's strides. The parameter is then made contiguous, and the kernels
    # go through both by address.
    values = in_memory_order(stored)
    if stored.dtype != torch.uint8:
        return values.view(stored.shape).clone()
    levels = state[f"qmap{number}"][values.int()]
    return scale_blocks(levels, state[f"absmax{number}"], _BLOCK_SIZES).view(stored.shape)


READER = Reader("bitsandbytes", _recognises, _read)
