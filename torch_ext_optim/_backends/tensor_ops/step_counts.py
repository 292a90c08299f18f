"""Advance a batch's step counts, and sort its parameters by what one op can serve."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from ..._rules.base import Scalar
from ..._state.slots import COUNT, PRIVATE_COUNT
from ..._tensors.dtypes import widest_dtype
from ..._torch_private import flattened
from ..interface import BatchKind, Members, Operands

_NOT_FIRST = 2.0  # The count for a rule that keeps none.


class Cohort(NamedTuple):
    """Parameters of one group. Each count is a float that they share, or a vector with one value for each."""

    group: int
    rows: Sequence[int]
    count: Scalar
    noise_step: Scalar


class StepCounts:
    def __init__(self, kind: BatchKind, members: Members) -> None:
        self._kind = kind
        # Adding a number would make it into a tensor anew for each count on a CPU.
        self._ones = {
            name: torch.ones((), dtype=dtype, device=kind.count_device)
            for name, dtype in kind.dtypes
            if name in (COUNT, PRIVATE_COUNT)
        }
        self._groups: list[tuple[int, range]] = []
        start = 0
        for group, rows in groupby(members.groups):
            self._groups.append((group, range(start, start := start + len(list(rows)))))

    def advance(self, operands: Operands, skip: Tensor | None) -> Iterator[Cohort]:
        """Takes the counts out of `operands`. `skip` is set only where the host does not know its value."""
        advanced = []
        for name, one in self._ones.items():
            counts = operands.pop(name)
            torch._foreach_add_(counts, one if skip is None else (~skip).to(one), alpha=1)
            advanced.append(counts)
        if not advanced:
            return (Cohort(group, rows, _NOT_FIRST, 0.0) for group, rows in self._groups)
        # The noise follows the saved count, which comes first. The rule follows a private one if it has one.
        if self._kind.reads_counts:
            values = [list(map(Tensor.item, counts)) for counts in advanced]
            return self._by_value(list(zip(values[-1], values[0])))
        vectors = [flattened(counts).to(self._kind.device) for counts in advanced]
        count, noise_step = vectors[-1].to(widest_dtype(self._kind.device)), vectors[0]
        return (
            Cohort(group, rows, count[rows.start : rows.stop], noise_step[rows.start : rows.stop])
            for group, rows in self._groups
        )

    def _by_value(self, pairs: list[tuple[float, float]]) -> Iterator[Cohort]:
        all_equal = pairs.count(pairs[0]) == len(pairs)
        for group, rows in self._groups:
            if all_equal:
                yield Cohort(group, rows, float(pairs[0][0]), pairs[0][1])
                continue
            by_pair: dict[tuple[float, float], list[int]] = {}
            for row in rows:
                by_pair.setdefault(pairs[row], []).append(row)
            for (count, noise_step), alike in by_pair.items():
                yield Cohort(group, alike, float(count), noise_step)
