"""Whether a dampened momentum buffer has had its first gradient, which is treated differently.

Only the device knows whether a step was skipped, and torch's state has no key for this. So the count goes
with the buffer's memory: a weak reference to the buffer itself would block `swap_tensors`.
"""

import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._tensors.memory_layout import is_addressable
from .._tensors.unwrap import local
from .._torch_private import ops_are_intercepted
from .slots import State


@dataclass
class _Cell:
    count: Tensor  # Replaced when it changes device.


_cells: weakref.WeakKeyDictionary[Any, dict[Any, _Cell]] = (
    weakref.WeakKeyDictionary()
)  # By storage and offset.


def _cell_of(buffer: Tensor) -> _Cell | None:
    shard = local(buffer)
    return _cells.get(shard.untyped_storage(), {}).get(shard.storage_offset())


def _attach(buffer: Tensor, cell: _Cell) -> None:
    shard = local(buffer)
    _cells.setdefault(shard.untyped_storage(), {})[shard.storage_offset()] = cell


def _is_memory(value: Any) -> bool:
    return isinstance(value, Tensor) and is_addressable(local(value))


def start_private_count(buffer: Tensor) -> None:
    """Mark a buffer as one that has had no gradient."""
    _attach(buffer, _Cell(torch.zeros((), dtype=torch.float32, device="cpu")))


def private_count(buffer: Tensor, device: torch.device, keep: bool) -> Tensor:
    """A buffer that we did not make is past its first step. `keep` says if a new tensor may be remembered."""
    cell = _cell_of(buffer)
    if cell and cell.count.device == device:
        return cell.count
    with torch.inference_mode(False):  # Filled and not copied, which would wait for the device.
        count = torch.full((), cell.count.item() if cell else 1.0, dtype=torch.float32, device=device)
    if keep and cell:
        cell.count = count
    elif keep:
        _attach(buffer, _Cell(count))
    return count


class MadeBuffers:
    """Keeps the counts of the buffers that one optimizer made when they get new memory, as in offloading."""

    def __init__(self) -> None:
        self._by_param: dict[Tensor, tuple[str, _Cell]] = {}

    def note(self, param: Tensor, changes: State) -> None:
        for key, value in changes.items() if _cells else ():
            if _is_memory(value) and (cell := _cell_of(value)):
                self._by_param[param] = key, cell

    def follow(self, states: Mapping[Any, State]) -> None:
        if not self._by_param or ops_are_intercepted():
            return
        for param, (key, cell) in list(self._by_param.items()):
            buffer: Any = states.get(param, {}).get(key)
            if buffer is None:
                del self._by_param[param]
            elif _is_memory(buffer) and _cell_of(buffer) is None:
                # It may be no copy of the old one, but momentum of the user's own.
                cell.count.add_(local(buffer).any().to(cell.count.device))
                _attach(buffer, cell)


# The functional API has no optimizer to own a buffer. Only one whose first step may be skipped is put here.
_ownerless = WeakIdKeyDictionary()


def note_ownerless(buffer: Tensor) -> None:
    if _is_memory(buffer) and (cell := _cell_of(buffer)):
        _ownerless[buffer] = cell


def follow_ownerless(buffers: Iterable[Tensor | None]) -> None:
    for buffer in buffers if _ownerless else ():
        if buffer is not None and buffer in _ownerless and _is_memory(buffer):
            _attach(buffer, _ownerless[buffer])


def without_unstarted(states: Mapping[Any, Any]) -> dict[Any, Any]:
    """The states, less buffers that have only seen skipped steps: `torch.optim` would not have them."""

    def is_unstarted(value: Any) -> bool:
        cell = _cell_of(value) if _is_memory(value) else None
        return cell is not None and not cell.count and not local(value).any()

    def started(state: Any) -> Any:
        if not isinstance(state, dict) or not any(map(is_unstarted, state.values())):
            return state
        return {key: value for key, value in state.items() if not is_unstarted(value)}

    return {owner: started(state) for owner, state in states.items()} if _cells else dict(states)
