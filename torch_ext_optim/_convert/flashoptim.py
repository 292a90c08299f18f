"""FlashOptim keeps torch's moments, as they are or as 8-bit codes with an fp16 scale for each 32."""

import torch
from torch import Tensor

from .base import (
    Group,
    Reader,
    State,
    Unconvertible,
    adam_options,
    adam_state,
    note_unsaved_decay,
    sgd_options,
)
from .quantised import decode_locally, in_memory_order, scale_blocks

_OWN_OPTIONS = ("master_bytewidth", "quantize")
_MOMENTS = ("exp_avg", "exp_avg_sq", "momentum_buffer")
_OWN_STATE = ("error_bits", *(f"{name}::{part}" for name in _MOMENTS for part in ("quantized", "scales")))
_BLOCK_SIZES = (32,)


def _recognises(group: Group) -> bool:
    return not group.state_keys.isdisjoint(_OWN_STATE) or (
        "master_bytewidth" in group.options and not group.has_torch_options
    )


def _read(group: Group, notes: list[str]) -> Group:
    group.check_state_keys(("step", *_MOMENTS, *_OWN_STATE))
    if "error_bits" in group.state_keys:
        notes.append(
            "error_bits, the weights' low bits, are dropped. To keep them, use master_weights=True and "
            "pass the weights from FlashOptim's get_fp32_model_state_dict() to set_master_weights()."
        )
    if "betas" not in group.options:
        return _read_sgd(group, notes)
    if "eps" not in group.options:
        raise Unconvertible("it has betas and no eps, so it is Lion's")
    return _read_adam(group, notes)


def _read_adam(group: Group, notes: list[str]) -> Group:
    note_unsaved_decay(group, notes, "FlashAdamW")
    if group.options["weight_decay"]:
        notes.append(
            "Nor does it hold decouple_lr. If that was True, divide each group's weight_decay by its "
            "initial_lr."
        )
    return Group(
        adam_options(group.options, _OWN_OPTIONS, decoupled=False),
        {
            key: adam_state(state["step"], _moment(state, "exp_avg"), _moment(state, "exp_avg_sq"))
            for key, state in group.states.items()
        },
    )


def _read_sgd(group: Group, notes: list[str]) -> Group:
    saved = group.options
    options = sgd_options(saved, _OWN_OPTIONS, momentum=saved["momentum"], dampening=saved["dampening"])
    if saved["weight_decay"]:
        notes.append(
            "The checkpoint does not say whether the run used FlashSGDW. Its decoupled weight decay has no "
            "counterpart: weight_decay is now added to the gradient, as in FlashSGD."
        )
    if not saved["momentum"]:
        return Group(options, {})
    if not saved["dampening"]:
        notes.append("The checkpoint does not hold nesterov. If that was True, set it in each group.")
    states = {
        key: {"momentum_buffer": _moment(state, "momentum_buffer")} for key, state in group.states.items()
    }
    return Group(options, states)


def _moment(state: State, name: str) -> Tensor:
    if name in state:
        return state[name].clone()
    decode = _decode_roots if name == "exp_avg_sq" else _decode_softsign
    return decode_locally(decode, state[f"{name}::quantized"], state[f"{name}::scales"])


def _decode_softsign(codes: Tensor, scales: Tensor) -> Tensor:
    levels = codes.float()
    return _scaled(levels.div_(254 - levels.abs()), scales)


def _decode_roots(codes: Tensor, scales: Tensor) -> Tensor:
    return _scaled(codes.float().div_(255), scales).square_()


def _scaled(levels: Tensor, scales: Tensor) -> Tensor:
    if scales.dtype == torch.bfloat16:  # Only a label, which gets fp16 bits past torch's loader.
        scales = scales.view(torch.float16)
    scale_blocks(in_memory_order(levels), scales, _BLOCK_SIZES)
    return levels


READER = Reader("FlashOptim", _recognises, _read)
