"""torchao has torch's keys. Its large moments are tensor subclasses, of 8 or 4 bits."""

from typing import Any

from torch import Tensor

from .base import Group, Reader, adam_options, adam_state, note_unsaved_decay
from .quantised import decode_locally


def _is_quantised(value: Any) -> bool:
    # Every tensor has `dequantize`, so that cannot be the test.
    return type(value).__module__.startswith("torchao.")


def _recognises(group: Group) -> bool:
    if any(_is_quantised(state.get("exp_avg")) for state in group.states.values()):
        return True
    # Its groups are those of an early torch.optim.Adam, which took no tensor lr.
    return (
        isinstance(group.options.get("lr"), Tensor)
        and "amsgrad" in group.options
        and "bias_correction" not in group.options
        and not group.has_torch_options
    )


def _read(group: Group, notes: list[str]) -> Group:
    group.check_state_keys(("step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"))
    note_unsaved_decay(group, notes, "one of torchao's AdamW classes")
    amsgrad = bool(group.options["amsgrad"])
    states = {}
    for key, state in group.states.items():
        states[key] = adam_state(state["step"], _moment(state["exp_avg"]), _moment(state["exp_avg_sq"]))
        if amsgrad:
            states[key]["max_exp_avg_sq"] = _moment(state["max_exp_avg_sq"])
    return Group(adam_options(group.options, (), decoupled=False, amsgrad=amsgrad), states)


def _moment(stored: Tensor) -> Tensor:
    return decode_locally(lambda shard: shard.dequantize() if _is_quantised(shard) else shard.clone(), stored)


READER = Reader("torchao", _recognises, _read)
