"""Make a load by `torch.distributed.checkpoint` whole, or refuse it.

That loader makes state by one step with zero gradients and a learning rate of zero, takes the `state_dict()`,
fills in the tensors whose keys the checkpoint has, and hands the dict back. With `allow_partial_load`, or
with a whole checkpoint from rank 0, some of the tensors can come back as they were given out.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parameter import is_lazy

from ..._convert.parsing import Group
from ..._state.masters import idle_masters
from ..._state.packed_moments import PACKED_MOMENTS
from ..._state.slots import AVERAGE, COUNT, PACKED, State, Storage
from ..._tensors.memory_layout import is_addressable
from ..._tensors.unwrap import is_dtensor, local
from ..._torch_private import version_of
from ..context import Context
from ..misuse import has_other_ranks
from ..requests import all_params

_MOMENT_KEYS = (PACKED, *PACKED_MOMENTS.holds)


class _Entry(NamedTuple):
    name: str
    param: Tensor
    storage: Storage
    saved: State  # Our own copy of the dict.
    live: State
    momentum_was_read: bool  # Whether the loader has read a `momentum` other than 0 into its param group.


def note_versions(context: Context) -> None:
    """Call from `state_dict()`, so that a load can tell which tensors have been written since."""
    states = [state for state in context.optimizer.state.values() if isinstance(state, dict)]
    tensors = [value for state in states for value in state.values() if isinstance(value, Tensor)]
    versions = {id(each): _version(each) for each in (*tensors, *all_params(context.optimizer))}
    # The earliest versions count, because the loader may take another `state_dict()` once it has read.
    context.core.given_out = versions | (context.core.given_out or {})


def settle(context: Context, saved_groups: list[Group]) -> None:
    """Take out of the saved state what did not come from the checkpoint. Raises if moments are missing."""
    entries = _entries(context, saved_groups)
    _use_moments_of_another_format(context, entries)
    _refuse_empty_moments(context, entries)
    if context.core.is_untrained or any(_was_loaded(context, entry) for entry in entries):
        _drop_unfilled_averages(context, entries)
    for entry in entries:
        # Of a whole checkpoint, only rank 0 gets the keys that we did not ask for. Ranks must stay alike.
        if entry.storage.hides_count:
            entry.saved.pop(COUNT, None)
        for key in idle_masters(entry.saved, entry.storage) if has_other_ranks() else ():
            del entry.saved[key]


def settle_in_place(context: Context, saved_groups: list[Group]) -> None:
    """The same for a loader that was given the optimizer itself, and has filled its `state_dict()`."""
    entries = _entries(context, saved_groups)
    tensors = [(entry, key) for entry in entries for key in entry.saved if torch.is_tensor(entry.saved[key])]
    if all(entry.saved[key] is entry.live.get(key) for entry, key in tensors):
        _refuse_empty_moments(context, entries)
        if any(_was_loaded(context, entry) for entry in entries):
            _drop_unfilled_averages(context, entries)


def _entries(context: Context, saved_groups: list[Group]) -> list[_Entry]:
    entries, stored = [], iter(context.params_with_storage())
    for saved, live in zip(saved_groups, context.optimizer.param_groups):
        momentum = saved.options.get("momentum")
        # Only this shows that a rule without a count was loaded at all: reading makes a new object.
        was_read = momentum is not live.get("momentum") and bool(momentum)
        for name, (param, storage) in zip(saved.options["params"], stored):
            if state := saved.states.get(name):
                live_state = context.optimizer.state.get(param, {})
                state.update({key: own for key, own in live_state.items() if _is_alias(state.get(key), own)})
                entries.append(_Entry(name, param, storage, state, live_state, was_read))
    return entries


def _is_alias(saved: Any, own: Any) -> bool:
    """With `full_state_dict`, our plain tensors come back detached."""
    are_plain = all(torch.is_tensor(each) and is_addressable(each) for each in (saved, own))
    return are_plain and (saved.dtype, saved.device) == (own.dtype, own.device) and saved.is_set_to(own)


def _drop_unfilled_averages(context: Context, entries: list[_Entry]) -> None:
    """The next step starts such an average from the weights, which may be loaded after the optimizer."""
    for entry in entries:
        if _average_is_unfilled(context, entry):
            del entry.saved[AVERAGE]


def _use_moments_of_another_format(context: Context, entries: list[_Entry]) -> None:
    """With a whole checkpoint, the saved moments arrive beside ours, unsharded, and maybe only on rank 0."""
    waiting = {
        entry.name: entry
        for entry in entries
        if entry.storage.rule.counts_steps
        and entry.saved.get(COUNT) is not entry.live.get(COUNT)  # A sharded load fills the count in place.
        and _has_unfilled_moments(context, entry)
    }
    if not waiting:
        return
    for name in _from_rank_0([name for name, entry in waiting.items() if _other_moments(entry)]):
        entry = waiting.get(name)
        moments = _from_rank_0(entry and {key: value.cpu() for key, value in _other_moments(entry).items()})
        if entry:
            for key in _MOMENT_KEYS:
                entry.saved.pop(key, None)
            entry.saved.update({key: _sharded_like(entry.param, value) for key, value in moments.items()})


def _other_moments(entry: _Entry) -> dict[str, Tensor]:
    return {key: entry.saved[key] for key in _MOMENT_KEYS if key in entry.saved and key not in entry.live}


def _from_rank_0(value: Any) -> Any:
    values = [value]
    if has_other_ranks():
        dist.broadcast_object_list(values, src=0)
    return values[0]


def _sharded_like(param: Any, whole: Tensor) -> Tensor:
    if not is_dtensor(param) or whole.shape != param.shape:  # A later check refuses another shape.
        return whole
    from torch.distributed.tensor import distribute_tensor  # Slow to import, unless DTensors are in use.

    return distribute_tensor(whole, param.device_mesh, param.placements, src_data_rank=None)


def _refuse_empty_moments(context: Context, entries: list[_Entry]) -> None:
    by_key: dict[str, list[_Entry]] = {}
    for entry in entries:
        key = entry.storage.state_slots[0].key if entry.storage.state_slots else None
        value = entry.saved.get(key) if key else None
        if key and isinstance(value, Tensor) and local(value).numel() and not value.is_meta:
            by_key.setdefault(key, []).append(entry)
    for key, holders in by_key.items():
        if _were_left_empty(context, key, holders):
            raise ValueError(
                f"Cannot load this checkpoint: it has not filled {key}, so it was saved with other "
                "state_bits or lr_in_momentum. Give this optimizer the saved run's. To change state_bits "
                "then, set that key in the param groups after loading"
            )


def _were_left_empty(context: Context, key: str, holders: list[_Entry]) -> bool:
    """A parameter that the checkpoint lacks altogether is no fault: as in torch, it starts afresh."""
    if not holders[0].storage.rule.counts_steps:
        is_unread = all(_is_unwritten(context, entry, key) for entry in holders)
        return is_unread and context.core.is_untrained and any(entry.momentum_was_read for entry in holders)
    counted = [entry for entry in holders if entry.saved.get(COUNT) is not None]
    if any(_is_unwritten(context, each, key) and not _is_unwritten(context, each, COUNT) for each in counted):
        return True
    # If the loader was given copies, as with `cpu_offload`, only zeros after several steps can tell.
    return (
        all(entry.saved[key] is not entry.live.get(key) for entry in holders)
        and any(entry.saved[COUNT] > 1 for entry in counted)
        and not any(local(value).any() for entry in holders for value in _moments_of(entry.saved))
    )


def _moments_of(state: State) -> list[Tensor]:
    return [state[key] for key in _MOMENT_KEYS if isinstance(state.get(key), Tensor)]


def _has_unfilled_moments(context: Context, entry: _Entry) -> bool:
    return any(_is_unwritten(context, entry, key) for key in _MOMENT_KEYS)


def _average_is_unfilled(context: Context, entry: _Entry) -> bool:
    saved, live = entry.saved.get(AVERAGE), entry.live.get(AVERAGE)
    if saved is live or not isinstance(saved, Tensor) or live is None:
        return _is_unwritten(context, entry, AVERAGE) and local(entry.param).numel() > 0
    # The loader was given a copy. An untrained optimizer's average holds the model's initial weights.
    if not (context.core.is_untrained and _is_as_given_out(context, live)):
        return False
    saved, live = local(saved), local(live)
    return live.numel() > 0 and not live.is_meta and torch.equal(saved.to(live), live)


def _was_loaded(context: Context, entry: _Entry) -> bool:
    """Where the average is all the state, as under plain SGD, only the weight can tell."""
    keys = [key for key, value in entry.saved.items() if isinstance(value, Tensor)]
    if keys == [AVERAGE] and not _is_as_given_out(context, entry.param):
        return True
    return not all(_is_unwritten(context, entry, key) for key in keys)


def _is_unwritten(context: Context, entry: _Entry, key: str) -> bool:
    """Whether this is our own tensor, just as `state_dict()` gave it out."""
    value = entry.saved.get(key)
    is_ours = isinstance(value, Tensor) and value is entry.live.get(key)
    return is_ours and _is_as_given_out(context, entry.live[key])


def _is_as_given_out(context: Context, tensor: Tensor) -> bool:
    return (context.core.given_out or {}).get(id(tensor)) == _version(tensor)


def _version(tensor: Tensor) -> int:
    return 0 if is_lazy(tensor) or tensor.is_inference() else version_of(local(tensor))
