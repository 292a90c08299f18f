"""Turn other libraries' checkpoints into `torch.optim`'s layout, without importing those libraries."""

import warnings
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from . import apex, bitsandbytes, flashoptim, optimi, torch_optim, torchao
from .base import Group, Reader, Unconvertible, split_groups

__all__ = ["convert_state_dict", "foreign_library", "groups_to_load"]

_FOREIGN = (bitsandbytes.READER, flashoptim.READER, optimi.READER, torchao.READER, apex.DEEPSPEED, apex.APEX)
# The first reader that recognises any group reads them all.
_READERS = (*_FOREIGN, torch_optim.READER)


def convert_state_dict(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """An Adam, AdamW or SGD checkpoint in `torch.optim`'s layout, which loads here or into torch.

    It reads those of bitsandbytes, torchao, optimi, FlashOptim, Apex and DeepSpeed, and unpacks our own
    8-bit state. The result shares no memory with `state_dict`, which is left as it is. A warning names what
    could not be carried over.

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
        warnings.warn(_listed(reader.library, notes), stacklevel=2)
    return {
        "state": {key: state for group in converted for key, state in group.states.items()},
        "param_groups": [deepcopy(group.options) for group in converted],
        **{key: deepcopy(value) for key, value in state_dict.items() if key not in ("state", "param_groups")},
    }


def foreign_library(state_dict: Any) -> str | None:
    """The other library whose layout this checkpoint has. None for torch's, ours and anything unknown."""
    reader, _ = _foreign(state_dict)
    return reader.library if reader else None


def groups_to_load(state_dict: Mapping[str, Any]) -> tuple[list[dict[str, Any]], str | None]:
    """A checkpoint's param groups, and a warning if it is another library's and leaves something unsaid.

    Raises ValueError if its state needs converting.
    """
    reader, groups = _foreign(state_dict)
    if reader is None:
        return state_dict["param_groups"], None
    if not all(map(reader.loads_as_it_is, groups)):
        raise ValueError(
            f"This checkpoint has {reader.library}'s layout. "
            "Load torch_ext_optim.convert_state_dict(state_dict) instead."
        )
    notes: list[str] = []
    options = [
        _read(reader, number, Group(group.options, {}), notes).options | group.options
        for number, group in enumerate(groups)
    ]
    return options, _listed(reader.library, notes) if notes else None


def _foreign(state_dict: Any) -> tuple[Reader | None, list[Group]]:
    try:
        groups = split_groups(state_dict)
    except (TypeError, ValueError):
        return None, []
    return _find(_FOREIGN, groups), groups


def _listed(library: str, notes: list[str]) -> str:
    lines = "".join(f"\n- {note}" for note in dict.fromkeys(notes))
    return f"Not all of this {library} run can be carried over:{lines}"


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
