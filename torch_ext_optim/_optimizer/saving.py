"""Turn torch's `state_dict()` into ours, which records the options and adds no key by default."""

from contextlib import suppress
from typing import Any

from .._convert.record import Record
from .._options import plain
from .._state.slots import COUNT, State, Storage
from .context import Context


def make_record(context: Context, state_dict: dict[str, Any]) -> Record:
    """Also takes out of `state_dict` the counts that go into the record. The live state keeps them."""
    saved_ids = [saved_id for group in state_dict["param_groups"] for saved_id in group["params"]]
    states, counts = state_dict["state"], {}
    with suppress(TypeError, ValueError):  # A step would refuse a param group, but the run can be saved.
        for saved_id, (_, storage) in zip(saved_ids, context.params_with_storage()):
            state = states.get(saved_id)
            if state and COUNT in state and _count_is_recorded(state, storage):
                counts[saved_id] = state[COUNT]
                states[saved_id] = {key: value for key, value in state.items() if key != COUNT}
                if not states[saved_id]:
                    del states[saved_id]
    core = context.core
    had_shard_group = context.options.shard_group is not None or core.had_shard_group
    return Record(core.choices.saved(), counts, core.blank_momentum, had_shard_group)


def _count_is_recorded(state: State, storage: Storage) -> bool:
    """A count without its momentum, as when SGD's has just been switched on, would pass for half a state."""
    only_for_noise = storage.saves_count and not storage.rule.counts_steps
    lacks_momentum = any(state.get(slot.key) is None for slot in storage.state_slots)
    return storage.hides_count or (only_for_noise and lacks_momentum)


def numpy_scalars_as_numbers(group: dict[str, Any]) -> dict[str, Any]:
    """A scheduler that computes with NumPy leaves its scalars under keys of its own, too."""
    from_numpy = [key for key, value in group.items() if type(value).__module__ == "numpy"]
    return {key: plain(group[key]) for key in from_numpy if getattr(group[key], "ndim", None) == 0}
