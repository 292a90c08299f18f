"""Show that many tensors are untouched, by reading the words of their C++ objects in one go.

Asking torch for a tensor's address and geometry costs about eight times as much. A snapshot is only a
shortcut for that: it holds if the words are those of tensors that passed the full check, and no value
that it reads goes anywhere but into that comparison.

The objects' layout is private to torch. So it is found by experiment and then tested, once in each
process, and if either fails there are no snapshots.
"""

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from ._interception import ops_are_intercepted

_WORD = 8
_LARGEST_OBJECT = 32  # Words.


class _Layout(NamedTuple):
    """Positions in words. A Python tensor points to a TensorImpl, which points to a StorageImpl."""

    kind: int
    impl: int
    storage: int
    rank: int
    sizes: list[int]  # As many as fit in the object. A tensor of higher rank keeps them elsewhere.
    strides: list[int]
    others: range  # From the storage offset to the dispatch keys, which takes in the dtype and device.
    buffer: range  # From the data's address to its size, which takes in copy-on-write's deleter.

    def impl_words(self, rank: int) -> list[int]:
        return [self.storage, self.rank, *self.sizes[:rank], *self.strides[:rank], *self.others]


class Snapshot:
    """Keeps no tensor alive. Made by `take_snapshot`."""

    def __init__(self, tensors: tuple[Tensor, ...], layout: _Layout, rank: int) -> None:
        self._kinds = set(map(type, tensors))  # Held, so that no other class can take their addresses.
        self._identities = _identities(tensors)
        with torch._C.DisableTorchFunction():
            read = _reader()
            objects = torch.frombuffer(bytearray(self._identities), dtype=torch.int64)
            impls = read(0, _indices(objects, [layout.impl]))
            storages = read(0, _indices(impls, [layout.storage]))
            links = [
                _indices(objects, [layout.kind]),
                _indices(objects, [layout.impl]),
                _indices(impls, layout.impl_words(rank)),
                _indices(storages, layout.buffer),
            ]
            self._links = [(indices, _as_bytes(read(0, indices))) for indices in links]

    def holds(self, tensors: tuple[object, ...]) -> bool:
        # In this order, each comparison proves that the next reads only objects that are alive.
        if ops_are_intercepted() or _identities(tensors) != self._identities:
            return False
        with torch._C.DisableTorchFunction():
            read = _reader()
            return all(_as_bytes(read(0, indices)) == words for indices, words in self._links)


def take_snapshot(tensors: tuple[Tensor, ...]) -> Snapshot | None:
    """The tensors must be plain memory. None if their words would not tell the whole truth."""
    if ops_are_intercepted():
        return None
    layout, rank = _tested_layout(), max(map(Tensor.dim, tensors))
    if layout is None or rank > len(layout.sizes):
        return None
    # A subclass with its own `__torch_function__` can answer anything.
    kinds: set[Any] = set(map(type, tensors)) - {Tensor}
    if any(kind.__torch_function__ is not Parameter.__torch_function__ for kind in kinds):
        return None
    return Snapshot(tensors, layout, rank)


@functools.cache
def _all_words() -> type[ctypes.Array[ctypes.c_double]]:
    return ctypes.c_double * (1 << 53)


def _reader() -> Callable[[int, Tensor], Tensor]:
    """Reads the words at `_indices`, from a tensor that spans memory from word 1 on.

    Whatever printed or scanned that tensor would crash. So it is never named or kept, callers hide it
    from torch's modes, and it is of floats, since the execution tracer can scan integer tensors.
    """
    return torch.frombuffer(_all_words().from_address(_WORD), dtype=torch.float64).index_select


def _indices(addresses: Tensor, words: Sequence[int]) -> Tensor:
    starts = addresses.view(torch.int64) // _WORD - 1  # Less one, as `_reader` leaves out word 0.
    return (starts[:, None] + torch.tensor(words, device="cpu")).flatten()


def _as_bytes(words: Tensor) -> bytes:
    return ctypes.string_at(words.data_ptr(), words.nbytes)


def _identities(objects: tuple[object, ...]) -> bytes:
    """Every object's `id`, which is what a tuple holds."""
    return ctypes.string_at(id(objects) + tuple.__basicsize__, _WORD * len(objects))


@functools.cache
def _tested_layout() -> _Layout | None:
    if sys.implementation.name != "cpython" or sys.maxsize < 1 << 62:
        return None
    try:
        with torch._C.DisableTorchFunction(), torch.inference_mode(False):
            layout = _find_layout()
            return layout if all(_notices(edit, layout) for edit in _EDITS) else None
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        return None


def _find_layout() -> _Layout:
    """Look for the values of a tensor whose numbers all differ."""

    def find(address: int, value: int) -> int:
        for position in range(_LARGEST_OBJECT):
            if ctypes.c_uint64.from_address(address + _WORD * position).value == value:
                return position
        raise LookupError(value)

    probe = torch.empty(9001, device="cpu").as_strided((7, 8, 9, 10, 11), (21, 22, 23, 24, 25), 37)
    storage, impl = probe.untyped_storage(), probe._cdata
    if _identities((probe,)) != id(probe).to_bytes(_WORD, sys.byteorder):
        raise LookupError(id(probe))
    keys = torch._C._dispatch_keys(probe).raw_repr()
    return _Layout(
        kind=find(id(probe), id(Tensor)),
        impl=find(id(probe), impl),
        storage=find(impl, storage._cdata),
        rank=find(impl, probe.dim()),
        sizes=[find(impl, size) for size in probe.shape],
        strides=[find(impl, stride) for stride in probe.stride()],
        others=range(find(impl, int(probe.storage_offset())), find(impl, keys) + 1),
        buffer=range(find(storage._cdata, storage.data_ptr()), find(storage._cdata, storage.nbytes()) + 1),
    )


# Each leaves the Python object in place and changes as little as it can.
_EDITS: list[Callable[[Tensor], object]] = [
    lambda tensor: tensor.unsqueeze_(2),
    lambda tensor: tensor.as_strided_((3, 2), (8, 2)),
    lambda tensor: tensor.as_strided_((2, 3), (9, 2)),
    lambda tensor: tensor.as_strided_((2, 3), (8, 2), 1),
    lambda tensor: setattr(tensor, "data", tensor.view(torch.int32)),
    lambda tensor: tensor.set_(tensor.untyped_storage().clone(), 0, (2, 3), (8, 2)),
    lambda tensor: setattr(tensor, "__class__", Parameter),
    lambda tensor: torch._C._set_neg(tensor, True),
    lambda tensor: tensor.untyped_storage().resize_(0),
    lambda tensor: torch._lazy_clone(tensor),
]


def _notices(edit: Callable[[Tensor], object], layout: _Layout) -> bool:
    tensors = (torch.empty(20, dtype=torch.float32, device="cpu").as_strided_((2, 3), (8, 2)),)
    snapshot = Snapshot(tensors, layout, rank=2)
    held = snapshot.holds(tensors)
    edit(tensors[0])
    return held and not snapshot.holds(tensors)
