"""Sum each gradient's squares with few ops, however many gradients there are."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from operator import attrgetter

import torch
from torch import Tensor

from ..._rules.base import Tensors
from ..._state.slots import GRAD
from ..._tensors.dtypes import arithmetic_dtype, widest_dtype
from ..._tensors.memory_layout import Form
from ..interface import BatchKind, Squares
from .blocks import blocks
from .scratch import Packed, Pool, Scratch

_RUN = 1 << 12  # Elements that one thread sums.
_FEWEST_ROWS = 4  # With fewer, a matrix's views cost more than a norm for each row.

# A stretch of the sums: the indices of some gradients, and how many runs each has there.
_Stretch = tuple[Sequence[int], int]


class SquareSummer:
    """Small gradients are packed by size, so that those of one size are the rows of one matrix."""

    def __init__(self, forms: Sequence[Form], kind: BatchKind, limit: int | None, pool: Pool | None) -> None:
        self._kind, self._limit, self._pool = kind, limit, pool
        self._order = sorted(range(len(forms)), key=lambda index: forms[index].size)
        self._forms = [forms[index] for index in self._order]

    def sum(self, grads: Tensors) -> Squares:
        kind, widest = self._kind, widest_dtype(self._kind.device)
        if kind.device.type == "cuda" and not kind.has_wrappers:  # Its norm kernel widens as it reads.
            sums = torch.stack(torch._foreach_norm(grads, 2, widest)).square_()
            return Squares(sums, partial(_owners, [(range(len(grads)), 1)]))
        if kind.device.type != "cpu" or kind.intercepted:
            return self._summed_as(widest, grads)
        squares = self._summed_as(arithmetic_dtype(grads[0].dtype), grads)
        # Finite gradients can overflow fp32 when squared, and must not pass for infinite ones.
        return squares if math.isfinite(squares.sums.sum()) else self._summed_as(widest, grads)

    def _summed_as(self, dtype: torch.dtype, grads: Tensors) -> Squares:
        parts: list[tuple[Tensor, _Stretch]] = []
        for block in blocks({GRAD: list(map(grads.__getitem__, self._order))}, self._forms, self._limit):
            own = block.operands[GRAD]
            packed = Scratch(own, block.forms, self._pool).load(GRAD, own, dtype)
            parts += _norms_of_runs(packed, block.forms, self._order[block.rows])
        norms, stretches = zip(*parts)
        sums = torch.cat(norms).to(widest_dtype(self._kind.device)).square_()
        return Squares(sums, partial(_owners, stretches))


def _norms_of_runs(
    packed: Packed, forms: Sequence[Form], indices: list[int]
) -> Iterator[tuple[Tensor, _Stretch]]:
    """`torch.dot` is not used, because its bits depend on threads and alignment."""
    rare: list[int] = []  # Short gradients of a size that few others have, which share one foreach op.
    flat, first, start = packed.whole.reshape(-1), 0, 0
    for size, alike in groupby(map(attrgetter("size"), forms)):
        count = len(list(alike))
        if size <= _RUN and count < _FEWEST_ROWS:
            rare += range(first, first + count)
        else:
            for runs in _cut_into_runs(flat[start : start + count * size].view(count, size)):
                norms = torch.linalg.vector_norm(runs, dim=2).view(-1)
                yield norms, (indices[first : first + count], runs.size(1))
        first, start = first + count, start + count * size
    if rare:
        norms = torch.stack(torch._foreach_norm([packed.views[number] for number in rare]))
        yield norms, ([indices[number] for number in rare], 1)


def _cut_into_runs(matrix: Tensor) -> Tensors:
    """Views that cover the matrix. Their dimensions are the matrix's row, the run, and the element."""
    rows, size = matrix.shape
    runs, rest = divmod(size, _RUN)
    if not runs:
        return [matrix.unsqueeze(1)]
    if not rest:
        return [matrix.view(rows, runs, _RUN)]
    return _cut_into_runs(matrix[:, :-rest]) + _cut_into_runs(matrix[:, -rest:])


def _owners(stretches: Sequence[_Stretch]) -> list[int]:
    return [index for indices, runs in stretches for index in indices for _ in range(runs)]
