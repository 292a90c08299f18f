"""Keep the sums that the norm was made of. They are sorted by parameter only if somebody asks."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from .._backends import graph_capture
from .._backends.interface import Squares


class Measurement(NamedTuple):
    """What one step read of this rank's gradients."""

    group_sizes: list[int]
    positions: Sequence[int]  # Of the request's rows.
    rows: list[list[int]]  # For each batch.
    squares: list[Squares]  # For each batch.
    unscale: Tensor | None

    def tensors(self) -> list[Tensor]:
        sums = [squares.sums for squares in self.squares]
        return sums if self.unscale is None else [*sums, self.unscale.view(1)]

    def with_tensors(self, tensors: list[Tensor]) -> "Measurement":
        """The same measurement, in copies of its `tensors()`."""
        squares = [old._replace(sums=sums) for old, sums in zip(self.squares, tensors)]
        return self._replace(squares=squares, unscale=None if self.unscale is None else tensors[-1])

    def squared_norms(self) -> dict[int, float]:
        """By position, unscaled, for each parameter that had a gradient. It waits for the device."""
        factor = 1.0 if self.unscale is None else float(self.unscale)
        by_position: dict[int, float] = {}
        for rows, (sums, owners) in zip(self.rows, self.squares):
            totals = [0.0] * len(rows)
            for owner, value in zip(owners(), sums.tolist()):
                totals[owner] += value
            by_position |= {self.positions[row]: total * factor * factor for row, total in zip(rows, totals)}
        return dict(sorted(by_position.items()))


class LastMeasurement:
    """The last eager step's measurement, or a CUDA graph's if that was replayed since."""

    def __init__(self, device: torch.device) -> None:
        # First the eager step's, and then one for each captured step. Only the device knows which ran last.
        self._measurements: list[Measurement | None] = [None]
        self._latest = torch.zeros((), dtype=torch.int64, device=device)
        self.has_graphs = False

    def get(self) -> Measurement | None:
        return self._measurements[int(self._latest) if self.has_graphs else 0]

    def record(self, measurement: Measurement | None) -> None:
        self._measurements[0] = measurement
        if self.has_graphs:
            self._latest.zero_()

    def record_replays(self, measurement: Measurement | None) -> None:
        """Call during a capture, whose own tensors are temporaries that the rest of the graph may overwrite.

        Each replay copies them into the eager step's tensors, which lie outside the graph's memory pool.
        """
        self.has_graphs = True
        if measurement is None:
            return
        eager, own = self._measurements[0], measurement.tensors()
        rooms = eager.tensors()[: len(own)] if eager else []
        kept = [_copied_into(room, tensor) for room, tensor in zip_longest(rooms, own)]
        self._latest.fill_(len(self._measurements))
        self._measurements.append(measurement.with_tensors(kept))
        graph_capture.keep_for_replays((kept, self._latest))


def _copied_into(room: Tensor | None, tensor: Tensor) -> Tensor:
    """If the tensor does not fit, it is returned itself, and keeps its few bytes of the pool."""
    if room is None or room.is_inference() or (room.dtype, room.device) != (tensor.dtype, tensor.device):
        return tensor
    return room[: len(tensor)].copy_(tensor) if len(room) >= len(tensor) else tensor
