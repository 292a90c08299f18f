"""What functional calls keep from one call to the next. All of it goes when the weights' memory goes."""

import threading
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._options import Options
from .._rules.base import Rule
from .._state.slots import COUNT, State
from .._tensors.memory_layout import is_addressable
from .._tensors.unwrap import local, unwrap
from .driver import Driver

_MOST_DRIVERS = 256  # For one storage, which may hold many lists of weights, or see many options.

Streams = dict[torch.device, Any]
# Each of these maps an owner of memory to a dict, whose keys tell apart the tensors in that memory.
_drivers = WeakIdKeyDictionary()
_counts = WeakIdKeyDictionary()
_lock = threading.Lock()


def _place_of(param: Tensor) -> tuple[Any, Hashable]:
    """Recognise a tensor by its memory, since a caller may pass a new view such as `p.detach()`."""
    shard = local(param)
    return (shard.untyped_storage(), shard.storage_offset()) if is_addressable(shard) else (param, None)


def driver_for(params: Sequence[Tensor], options: Options, rule: Rule) -> tuple[Driver, Streams]:
    """A driver, and the stream that it last used on each GPU. Calls on the same tensors share its plan."""
    if not params:
        return Driver(options), {}
    owner, offset = _place_of(params[0])
    key = offset, len(params), options, rule
    with _lock:
        drivers = _drivers.setdefault(owner, {})
        drivers[key] = drivers.pop(key, None) or (Driver(options), {})  # The latest comes last.
        if len(drivers) > _MOST_DRIVERS:
            del drivers[next(iter(drivers))]
        return drivers[key]


def add_counts(params: Sequence[Tensor], states: list[State]) -> None:
    """SGD's caller has no counts, but without one a constant gradient would always draw the same noise."""
    for param, state in zip(params, states):
        if param.dtype.to_real().itemsize == 2:
            owner, offset = _place_of(param)
            if (count := _counts.get(owner, {}).get(offset)) is not None:
                state[COUNT] = count


def keep_count(param: Tensor, count: Tensor) -> None:
    """Call with a new count, before its first step."""
    if is_addressable(shard := unwrap(param)):
        # A caller may pass a new copy of the weights each time, and counts that all began at zero would
        # repeat the noise. The weights' bits differ between such calls, and are the same on every replica.
        count.copy_(shard.detach().view(torch.int16).sum(dtype=torch.int16)).abs_()
    owner, offset = _place_of(param)
    _counts.setdefault(owner, {})[offset] = count
