"""Muon's part of a plan. Its matrices are cut into chunks, which take turns in one bounded scratch tensor."""

from typing import NamedTuple, cast

import torch
from torch import Tensor

from ..._backends.interface import Addresses, Controls, GradWrite, Operands
from ..._matrices.chunks import Piece, Site, cut_into_chunks
from ..._matrices.gathering import gathering_for
from ..._rules.base import Hyper
from ..batch import Batch
from ..request import Request
from ..rounds import Round
from .pass_makers import failing_as, momentum_hyper, weight_hyper
from .passes import Pass, PlacedPiece
from .sites import Source, params_by_site

_NOTHING_WRITTEN: dict[str, list[int]] = {}


class _PassHypers(NamedTuple):
    """Each list has an entry for each param group."""

    momentum: list[Hyper]
    weight: list[Hyper]


class Chunk:
    """Pieces of parameters that are in the scratch at the same time."""

    def __init__(self, shares: list[list[Piece]], site: Site) -> None:
        self.scratch_key = site.device, site.dtype
        self._gathering = gathering_for(shares, site)
        # A count must advance only once, so the pieces that begin parameters get passes of their own.
        beginning: dict[Batch, list[PlacedPiece]] = {}
        continuing: dict[Batch, list[PlacedPiece]] = {}
        self.size = 0
        for piece in (piece for share in shares for piece in share):
            batch, number = cast(Source, piece.source)
            by_batch = continuing if piece.start else beginning
            by_batch.setdefault(batch, []).append(PlacedPiece(number, piece, offset=self.size))
            self.size += piece.local_size
        self._momentum_passes: list[Pass] = []
        self._weight_passes: list[Pass] = []
        for by_batch in (beginning, continuing):  # The noise of the latter must see the advanced counts.
            for batch, pieces in by_batch.items():
                assert batch.passes is not None
                momentum, weight = batch.passes
                self._momentum_passes.append(Pass(batch, momentum, pieces, by_batch is beginning))
                self._weight_passes.append(Pass(batch, weight, pieces, advances_counts=False))

    def stage(self, scratch: Tensor, hypers: _PassHypers, grad_write: GradWrite) -> None:
        for momentum_pass in self._momentum_passes:
            momentum_pass.stage(scratch, hypers.momentum, grad_write)
        for weight_pass in self._weight_passes:
            weight_pass.stage(scratch, hypers.weight, "keep")

    def update(
        self, operands: dict[Batch, Operands], scratch: Tensor, hypers: _PassHypers, controls: Controls
    ) -> None:
        """Muon's step, for weights W with gradients G and momentum B. The scratch holds the directions D."""
        # 1. B = momentum B + (1 - momentum) G, and D = B or Nesterov's look-ahead.
        for momentum_pass in self._momentum_passes:
            momentum_pass.update(operands, scratch, hypers.momentum, controls)

        # 2. D = factor orthogonalise(D), on whole matrices. A skipped step iterates on zeros, so that the
        # host need not know of it, and no rank is left waiting.
        self._gathering.orthogonalise_(scratch[: self.size])

        # 3. W = (1 - lr weight_decay) W - lr D.
        for weight_pass in self._weight_passes:
            weight_pass.update(operands, scratch, hypers.weight, Controls(skip=controls.skip))


class MatrixRound(Round):
    """Muon's batches whose tensors do not overlap."""

    def __init__(self, batches: list[Batch], request: Request, is_first_wave: bool) -> None:
        self._batches = batches
        self._chunks: list[Chunk] = []
        # By row, all that decides how a matrix travels between ranks. They compare this before they step.
        self.exchanges: dict[int, str] = {}
        for site, params in params_by_site(batches, request):
            self._chunks += [Chunk(shares, site) for shares in cut_into_chunks(params, site)]
            if site.spread:
                route = site.device.type, site.dtype, site.sent_dtype, site.spread.cuts
                for param in params:
                    self.exchanges[cast(Source, param.source).row] = repr((route, param.recipe))
        if self.exchanges and not is_first_wave:  # A rank with an empty shard would not see the overlap.
            reason = "it is sharded, and shares memory with an earlier parameter"
            raise request.refusal(min(self.exchanges), reason)
        self._scratch_sizes: dict[tuple[torch.device, torch.dtype], int] = {}
        for chunk in self._chunks:
            self._scratch_sizes[chunk.scratch_key] = max(
                chunk.size, self._scratch_sizes.get(chunk.scratch_key, 0)
            )
        self._scratch: dict[tuple[torch.device, torch.dtype], Tensor] = {}  # Held only during a step.
        self._hypers = _PassHypers([], [])

    def stage(self, hypers: list[Hyper], grad_write: GradWrite) -> None:
        self._hypers = _PassHypers(list(map(momentum_hyper, hypers)), list(map(weight_hyper, hypers)))
        for batch in self._batches:
            with failing_as(batch.kind):  # To take the norm, the batch's own runner needs only the gradients.
                batch.runner.stage(
                    Addresses(_NOTHING_WRITTEN, batch.addresses.grads), self._hypers.momentum, grad_write
                )
        self._scratch = {
            (device, dtype): torch.empty(size, dtype=dtype, device=device)
            for (device, dtype), size in self._scratch_sizes.items()
        }
        for chunk in self._chunks:
            chunk.stage(self._scratch[chunk.scratch_key], self._hypers, grad_write)

    def update(self, operands: dict[Batch, Operands], hypers: list[Hyper], controls: Controls) -> None:
        scratch, self._scratch = self._scratch, {}
        for chunk in self._chunks:
            chunk.update(operands, scratch[chunk.scratch_key], self._hypers, controls)
