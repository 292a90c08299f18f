"""The batches for one set of parameters, in rounds whose order is safe wherever they share memory."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter

from .._backends.interface import MakeRunner, Operands
from .._state.slots import GRAD
from .._tensors.overlap import overlapping_runs
from .._tensors.rank_sum import RankSum
from .._tensors.unwrap import unwraps_to_view
from .batch import Batch
from .inspection import Verdict
from .muon.round import MatrixRound
from .request import Request
from .rounds import ElementwiseRound, Round


class Plan:
    """Serves step after step, for as long as the same parameters have gradients and look the same."""

    def __init__(
        self, request: Request, verdicts: list[Verdict], groups: list[int], waves: list[list[int]] | None
    ) -> None:
        """`verdicts` and `groups` have an entry for each row of the request.

        `waves` is None unless parameters overlap in memory. Each wave lists rows, and they run in order.
        """
        self._setups, self._sizes, _ = request.groups
        self._has_waves = waves is not None
        self.batches: list[Batch] = []
        self.rounds: list[Round] = []
        self.exchanges: list[tuple[int, str]] = []  # The rows whose matrices travel between ranks, and how.
        for number, rows in enumerate(waves or [range(len(verdicts))]):
            batches = [Batch(request, alike, verdicts, groups) for alike in _rows_by_kind(rows, verdicts)]
            self.batches += batches
            if of_matrices := [batch for batch in batches if batch.passes]:
                matrix_round = MatrixRound(of_matrices, request, is_first_wave=number == 0)
                self.rounds.append(matrix_round)
                self.exchanges += sorted(matrix_round.exchanges.items())
            if elementwise := [batch for batch in batches if not batch.passes]:
                self.rounds.append(ElementwiseRound(elementwise))
        self.rank_sum: RankSum | None = None  # Set if the gradient norm spans ranks.
        self.devices = {batch.kind.device for batch in self.batches}
        self.deciders = [decider for batch in self.batches for decider in batch.runner.deciders()]
        self._grads_are_disjoint: bool | None = None

    def refresh(self, request: Request) -> dict[Batch, Operands] | None:
        """Check this step's tensors and read their addresses. Returns None if the plan no longer fits."""
        setups, sizes, _ = request.groups
        if setups != self._setups or sizes != self._sizes:
            return None
        gathered, has_moved = {}, False
        for batch in self.batches:
            operands = batch.gather(request)
            if operands is None:
                return None
            gathered[batch] = operands
            written, grads = batch.addresses
            batch.read_addresses(operands, request)
            has_moved |= batch.addresses.written is not written
            if batch.addresses.grads is not grads:
                self._grads_are_disjoint = None
        # When weights or state move, overlaps may come or go, and then the waves are wrong.
        return None if has_moved and (self._has_waves or self.clashes(request)) else gathered

    def clashes(self, request: Request) -> list[list[int]]:
        """The rows of parameters whose weights or state overlap, a list for each such run of memory.

        One parameter's own tensors may not start at the same address: that is refused.
        """
        starts: list[int] = []
        extents: list[int] = []
        for batch in self.batches:
            for name, addresses in batch.addresses.written.items():
                starts += addresses
                extents += batch.extents[name]
        runs = overlapping_runs(starts, extents)
        if not runs:
            return []
        owners = [
            (row, name) for batch in self.batches for name in batch.addresses.written for row in batch.rows
        ]
        for run in runs:
            names: dict[tuple[int, int], str] = {}
            for index in run:
                row, name = owners[index]
                if (first := names.setdefault((row, starts[index]), name)) != name:
                    raise request.refusal(row, f"{name} is the same memory as {first}")
        return [[owners[index][0] for index in run] for run in runs]

    def can_rewrite_grads(self, request: Request) -> bool:
        """Whether gradients may be rewritten in the same pass that reads them.

        They may not if elements share memory, as autograd can leave them, or if a runner is given a copy.
        """
        for batch in self.batches:
            if not (batch.kind.addressable and batch.kind.dense_grads):
                return False
            if batch.kind.unwrapped and not all(map(unwraps_to_view, batch.pick(request.grads))):
                return False
        if self._grads_are_disjoint is None:
            starts = [start for batch in self.batches for start in batch.addresses.grads]
            extents = [size for batch in self.batches for size in batch.extents[GRAD]]
            self._grads_are_disjoint = not overlapping_runs(starts, extents)
        return self._grads_are_disjoint


def _rows_by_kind(rows: Iterable[int], verdicts: list[Verdict]) -> Iterator[list[int]]:
    alike: dict[MakeRunner, list[int]] = {}
    makers = list(map(attrgetter("make_runner"), verdicts))  # Each stands for a kind, and hashes faster.
    for maker, run in groupby(rows, makers.__getitem__):
        alike.setdefault(maker, []).extend(run)
    for own in alike.values():
        if verdicts[own[0]].kind.addressable:
            yield own
        else:  # A subclass may not mix with other tensors in one op, so it gets a batch to itself.
            yield from ([row] for row in own)
