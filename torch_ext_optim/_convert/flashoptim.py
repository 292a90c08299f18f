"""FlashOptim keeps torch's moments, as they are or as 8-bit codes with an fp16 scale for each 32."""

import torch
from torch import Tensor

from .base import Reader, adam_options, adam_state, note_unsaved_decay, sgd_options
from .parsing import Group, State
from .quantised import in_memory_order, map_shard, scale_blocks

_OWN_OPTIONS = ("master_bytewidth", "quantize")
_MOMENTS = ("exp_avg", "exp_avg_sq", "momentum_buffer")
_OWN_STATE = ("error_bits", *(f"{name}::{part}" for name in _MOMENTS for part in ("quantized", "scales")))
_TENSOR_KEYS = (*_MOMENTS, *_OWN_STATE)


def _recognises(group: Group) -> bool:
    return not group.state_keys.isdisjoint(_OWN_STATE) or (
        "master_bytewidth" in group.options and not group.has_torch_options
    )


def _read(group: Group, notes: list[str]) -> Group:
    if "error_bits" in group.state_keys:
        notes.append(
            "error_bits, the weights' low bits, are dropped. To keep them, use master_weights=True and "
            "pass FlashOptim's get_fp32_model_state_dict() and the model to set_master_weights()."
        )
    if "betas" not in group.options:
        return _read_sgd(group, notes)
    if "eps" not in group.options:
        raise ValueError("it has betas and no eps, so it is Lion's")
    note_unsaved_decay(group, notes, "FlashAdamW")
    options = adam_options(group.options, _OWN_OPTIONS)
    if decay := options["weight_decay"]:
        notes.append(
            "Nor does it hold decouple_lr, so our optimizers keep their own weight_decay. Give them "
            f"{decay}, and if decouple_lr was True divide that by the group's initial_lr."
        )
    return Group(options, group.read_states(_TENSOR_KEYS, _read_adam_state))


def _read_adam_state(state: State) -> State:
    return adam_state(state["step"], _moment(state, "exp_avg"), _moment(state, "exp_avg_sq"))


def _read_sgd(group: Group, notes: list[str]) -> Group:
    options = sgd_options(group.options, _OWN_OPTIONS)
    if decay := options["weight_decay"]:
        notes.append(
            "The checkpoint does not say whether the run used FlashSGDW, whose decoupled weight decay has no "
            f"counterpart. So our SGD keeps its own weight_decay. To go on as FlashSGD, give it {decay}."
        )
    if not options["momentum"]:
        return Group(options, {})
    if not options["dampening"]:
        del options["nesterov"]
        notes.append("The checkpoint does not hold nesterov, so our SGD keeps its own. torch's turns it off.")
    name = "momentum_buffer"
    return Group(options, group.read_states(_TENSOR_KEYS, lambda state: {name: _moment(state, name)}))


def _moment(state: State, name: str) -> Tensor:
    if name in state:
        return state[name].clone()

    def decode(codes: Tensor, scales: Tensor) -> Tensor:
        if scales.dtype == torch.bfloat16:  # fp16 bits, labelled bf16 so that torch's loader keeps them.
            scales = scales.view(torch.float16)
        # The second moment is stored as its root, in even steps. The others go through a softsign first.
        values = codes.to(torch.float32, copy=True)
        values.div_(255 if name == "exp_avg_sq" else 254 - values.abs())
        scale_blocks(in_memory_order(values), scales, block_sizes=(32,))
        return values.square_() if name == "exp_avg_sq" else values

    return map_shard(decode, state[f"{name}::quantized"], state[f"{name}::scales"])


READER = Reader(
    "FlashOptim",
    _recognises,
    _read,
    lambda group: group.state_keys.isdisjoint(_OWN_STATE),
    ambiguous_keys=("weight_decay",),
)
