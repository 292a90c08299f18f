"""Turn other libraries' checkpoints into `torch.optim`'s layout, without importing those libraries."""

import warnings
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from . import apex, bitsandbytes, flashoptim, optimi, torch_optim, torchao
from .base import Group, Reader, Unconvertible, split_groups

__all__ = ["convert_state_dict", "foreign_library"]

_FOREIGN = (bitsandbytes.READER, flashoptim.READER, optimi.READER, torchao.READER, apex.DEEPSPEED, apex.APEX)
# The first reader that recognises any group reads them all. One for a layout of our own goes before torch's.
_READERS = (*_FOREIGN, torch_optim.READER)


def convert_state_dict(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """An Adam, AdamW or SGD checkpoint in `torch.optim`'s layout, which loads here or into torch.

    It reads those of bitsandbytes, torchao, optimi, FlashOptim, Apex and DeepSpeed. The result shares no
    memory with `state_dict`, which is left as it is. A warning names what could not be carried over.

    Raises:
        ValueError: the layout is unknown, or is that of another algorithm.
    """
    groups = split_groups(state_dict)
    reader = _find(_READERS, groups)
    if reader is None:
        raise ValueError(
            "Cannot convert this checkpoint: its layout is unknown. Its param groups have "
            f"{_names({key for group in groups for key in group.options})}, and its state has "
            f"{_names({key for group in groups for key in group.state_keys})}"
        )
    notes: list[str] = []
    converted = [_read(reader, number, group, notes) for number, group in enumerate(groups)]
    if notes:
        listed = "".join(f"\n- {note}" for note in dict.fromkeys(notes))
        warnings.warn(f"Not all of this {reader.library} run can be carried over:{listed}", stacklevel=2)
    return {
        "state": {key: state for group in converted for key, state in group.states.items()},
        "param_groups": [deepcopy(group.options) for group in converted],
        **{key: deepcopy(value) for key, value in state_dict.items() if key not in ("state", "param_groups")},
    }


def foreign_library(state_dict: Any) -> str | None:
    """The other library whose layout this checkpoint has. None for torch's, ours and anything unknown."""
    try:
        reader = _find(_FOREIGN, split_groups(state_dict))
    except (TypeError, ValueError):
        return None
    return reader.library if reader else None


def _find(readers: tuple[Reader, ...], groups: list[Group]) -> Reader | None:
    return next((reader for reader in readers if any(map(reader.recognises, groups))), None)


def _read(reader: Reader, number: int, group: Group, notes: list[str]) -> Group:
    try:
        return reader.read(group, notes)
    except (KeyError, Unconvertible) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(
            f"Cannot convert param group {number} of this {reader.library} checkpoint: {reason}"
        ) from None


def _names(keys: set[Any]) -> str:
    return ", ".join(sorted(map(str, keys))) or "nothing"
