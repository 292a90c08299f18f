"""The added options of a saved run: from its record, or failing that from the checkpoint's own keys."""

from contextlib import suppress
from typing import Any

from .._options import GROUP_OPTIONS, OPTIONS, left_open, read_options
from .._state.slots import AVERAGE, MASTER_SLOTS, PACKED
from .parsing import Group
from .record import Record

_SavedOptions = tuple[dict[str, Any], list[dict[str, Any]]]  # For the whole run, and for each param group.

# Where there is no record, these state keys show the saved run's options.
_SHOWN_BY: dict[str, dict[str, Any]] = {
    **{slot.key: {"master_weights": True} for slot in MASTER_SLOTS.values()},
    PACKED: {"state_bits": 8},
    "velocity": {"lr_in_momentum": True},
}


def options_of_run(saved_groups: list[Group], record: Record | None) -> _SavedOptions:
    return _recorded(record, saved_groups) if record else _evident(saved_groups)


def _recorded(record: Record, saved_groups: list[Group]) -> _SavedOptions:
    if unknown := record.options.keys() - OPTIONS.keys():
        raise ValueError(f"this version has no option {min(unknown)}")
    return read_options(record.options), [read_options(group.options) for group in saved_groups]


def _evident(saved_groups: list[Group]) -> _SavedOptions:
    """The options that a checkpoint without a record shows by its keys."""
    whole: dict[str, Any] = {}
    keys_by_group, shown_by_group = [], []
    for group in saved_groups:
        keys: dict[str, Any] = {}
        for name in group.options.keys() & OPTIONS.keys():
            with suppress(TypeError, ValueError):  # Before the option existed, the key was the program's own.
                keys |= read_options({name: group.options[name]})
        if keys.get("ema_decay") is not None and group.states and AVERAGE not in group.state_keys:
            del keys["ema_decay"]  # Likewise.
        shown = {name: value for key in group.state_keys for name, value in _SHOWN_BY.get(key, {}).items()}
        # ZeroRedundancyOptimizer keeps all the constructor's arguments as group keys.
        whole |= {name: value for name, value in (keys | shown).items() if name not in GROUP_OPTIONS}
        keys_by_group.append(keys)
        shown_by_group.append(left_open(shown, by=keys))
    with_state = [shown for shown, group in zip(shown_by_group, saved_groups) if group.states]
    for name, value in with_state[0].items() if with_state else ():
        if all(name in shown for shown in with_state):  # Then the groups need no key for this option.
            whole[name] = value
    return whole, [left_open(shown, by=whole) | keys for shown, keys in zip(shown_by_group, keys_by_group)]
