"""Pack a batch's addresses and hyperparameters into the tables that `triton_kernels/layout.py` lays out."""

import struct
from array import array
from collections.abc import Iterable
from itertools import accumulate
from operator import attrgetter

import torch
from torch import Tensor

from ..._rules.base import Hyper, Scalar
from ..._state.slots import AVERAGE, COUNT, UPDATE, WEIGHT, Storage
from ..._tensors.memory_layout import is_addressable
from ...triton_kernels import layout
from ...triton_kernels.layout import HYPER_WIDTH, INLINE_RATES, ROW_WIDTH
from ..interface import Roster

_PACK_LITERALS = struct.Struct(f"{HYPER_WIDTH}d{8 * HYPER_WIDTH}x").pack
_PACK_GROUP = struct.Struct(f"{HYPER_WIDTH}d{HYPER_WIDTH}q").pack
_ALL_LITERAL = frozenset([float, bool]).issuperset
_PACK_FLOATS = struct.Struct(f"{1 + INLINE_RATES}d").pack
_AS_INTEGERS = struct.Struct(f"{1 + INLINE_RATES}q").unpack
_FIXED_COLUMNS = {COUNT: layout.COUNT_ADDRESS, UPDATE: layout.UPDATE_ADDRESS, AVERAGE: layout.AVERAGE_ADDRESS}


def bits_of(value: float) -> int:
    """An fp64 value as an integer argument. Triton would pass a float as fp32."""
    return struct.unpack("q", struct.pack("d", value))[0]


class Rows:
    """The host's copy of the `rows` table. `norm_block` is 0 if no norm is taken."""

    def __init__(self, members: Roster, storage: Storage, block: int, norm_block: int) -> None:
        sizes = list(map(attrgetter("size"), members.forms))
        self._cells = array("q", bytes(8 * ROW_WIDTH * len(sizes)))
        self.size = len(self._cells)
        self._set(layout.NUMEL, sizes)
        self.blocks = self._number_blocks(layout.FIRST_BLOCK, sizes, block)
        self.norm_blocks = (
            self._number_blocks(layout.FIRST_NORM_BLOCK, sizes, norm_block) if norm_block else 0
        )
        self.groups = list(dict.fromkeys(members.groups))
        if len(self.groups) > 1:
            numbers = {group: number for number, group in enumerate(self.groups)}
            self._set(layout.GROUP, map(numbers.__getitem__, members.groups))
        if storage.stochastic:
            self._set(layout.FIRST_ELEMENT, members.first_elements)
        self._columns = {WEIGHT: layout.WEIGHT_ADDRESSES, **_FIXED_COLUMNS}  # Of each operand's address.
        for column, slot in enumerate(storage.weight_slots, layout.WEIGHT_ADDRESSES + 1):
            self._columns[slot.key] = column
        for column, slot in enumerate(storage.state_slots, layout.STATE_ADDRESSES):
            self._columns[slot.key] = column

    def packed(self, addresses: dict[str, list[int]]) -> bytes:
        for name, column in addresses.items():
            self._set(self._columns[name], column)
        return self._cells.tobytes()

    def _set(self, column: int, values: Iterable[int]) -> None:
        self._cells[column::ROW_WIDTH] = array("q", values)

    def _number_blocks(self, column: int, sizes: list[int], block: int) -> int:
        *firsts, total = accumulate([-(-size // block) for size in sizes], initial=0)
        self._set(column, firsts)
        return total


class Hypers:
    """The groups' part of the `inputs` table, and the hyperparameters that travel as launch arguments."""

    def __init__(self, groups: list[int], device: torch.device) -> None:
        self._groups, self._device = groups, device
        self.size = 2 * HYPER_WIDTH * len(groups)
        self._rates = [0.0] * INLINE_RATES
        self._tensors: list[Tensor] = []  # Kept alive, since the table has their addresses.

    def packed(self, hypers: list[Hyper]) -> bytes:
        """The table's bytes. The rates that are left out of them are kept for `arguments`."""
        self._tensors = []
        rows = []
        for number, group in enumerate(self._groups):
            lr, weight_decay, decoupled, maximize, own, ema_decay = hypers[group]
            if number < INLINE_RATES:
                self._rates[number], lr = (lr, 0.0) if isinstance(lr, float) else (0.0, lr)
            values = (lr, weight_decay, decoupled, maximize, ema_decay, *own)
            if len(values) < HYPER_WIDTH:  # The rule has fewer than four of its own.
                values += (0.0,) * (HYPER_WIDTH - len(values))
            if _ALL_LITERAL(map(type, values)):
                rows.append(_PACK_LITERALS(*values))
            else:
                literals = [0.0 if isinstance(value, Tensor) else value for value in values]
                rows.append(_PACK_GROUP(*literals, *map(self._address, values)))
        return b"".join(rows)

    def arguments(self, limit: float) -> tuple[int, ...]:
        """The last arguments of the preparing kernel: `max_grad_value`, and the first groups' rates."""
        return _AS_INTEGERS(_PACK_FLOATS(limit, *self._rates))

    def _address(self, value: Scalar) -> int:
        """The kernel reads a tensor hyperparameter where it lies, so that a graph's replays see it change."""
        if not isinstance(value, Tensor):
            return 0
        readable = value.device == self._device and is_addressable(value) and not value.is_neg()
        if not readable or value.dtype not in (torch.float32, torch.float64):
            value = torch.empty(value.shape, dtype=torch.float64, device=self._device).copy_(value)
        self._tensors.append(value)
        return value.data_ptr() + (layout.FP64_TAG if value.dtype is torch.float64 else 0)
