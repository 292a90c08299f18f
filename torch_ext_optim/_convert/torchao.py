"""torchao has torch's keys. Its large moments are tensor subclasses, of 8 or 4 bits."""

from typing import Any

from torch import Tensor

from .base import Reader, adam_options, adam_state, note_unsaved_decay
from .parsing import Group, State
from .quantised import map_shard


def _is_quantised(value: Any) -> bool:
    # Every tensor has `dequantize`, so that cannot be the test.
    return type(value).__module__.startswith("torchao.")


def _is_unquantised(group: Group) -> bool:
    return not any(_is_quantised(state.get("exp_avg")) for state in group.states.values())


def _recognises(group: Group) -> bool:
    if not _is_unquantised(group):
        return True
    # Its param groups look like those of an early torch.optim.Adam, except that their lr is a tensor.
    return (
        isinstance(group.options.get("lr"), Tensor)
        and "amsgrad" in group.options
        and "bias_correction" not in group.options
        and not group.has_torch_options
    )


def _read(group: Group, notes: list[str]) -> Group:
    note_unsaved_decay(group, notes, "one of torchao's AdamW classes")
    amsgrad = bool(group.options["amsgrad"])

    def read_state(state: State) -> State:
        largest = {"max_exp_avg_sq": _moment(state["max_exp_avg_sq"])} if amsgrad else {}
        return adam_state(state["step"], _moment(state["exp_avg"]), _moment(state["exp_avg_sq"])) | largest

    states = group.read_states(("exp_avg", "exp_avg_sq", "max_exp_avg_sq"), read_state)
    return Group(adam_options(group.options) | {"amsgrad": amsgrad}, states)


def _moment(stored: Tensor) -> Tensor:
    return map_shard(lambda shard: shard.dequantize() if _is_quantised(shard) else shard.clone(), stored)


READER = Reader("torchao", _recognises, _read, _is_unquantised)
