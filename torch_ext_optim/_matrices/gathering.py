"""Make a chunk's matrices whole, orthogonalise them, and leave each rank with its own part of the results.

A chunk's scratch holds this rank's parts of its pieces, end to end, and share after share.
"""

import math
from abc import ABC, abstractmethod
from itertools import chain, groupby
from operator import attrgetter
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .chunks import Piece, Site
from .spread import Spread


class Stack(NamedTuple):
    """Adjacent pieces that are alike, so that one batched product serves them all."""

    piece: Piece  # The first of them.
    length: int


def _stacks(pieces: list[Piece]) -> list[Stack]:
    runs = [list(run) for _, run in groupby(pieces, attrgetter("likeness"))]
    return [Stack(run[0], len(run)) for run in runs]


class Gathering(ABC):
    @abstractmethod
    def orthogonalise_(self, scratch: Tensor) -> None:
        """Replace the chunk's scratch, a flat tensor, with the results."""


def gathering_for(shares: list[list[Piece]], site: Site) -> Gathering:
    gathering = _OnOneRankEach(shares, site.spread) if site.spread else _AlreadyWhole(*shares)
    if (site.iterating_device, site.sent_dtype) == (site.device, site.dtype):
        return gathering
    return _OnACopy(gathering, site)


class _OnACopy(Gathering):
    """For shards that are offloaded to the host, or that are narrowed for the exchange."""

    def __init__(self, gathering: Gathering, site: Site) -> None:
        self._gathering, self._device, self._dtype = gathering, site.iterating_device, site.sent_dtype

    def orthogonalise_(self, scratch: Tensor) -> None:
        copy = scratch.to(self._device, self._dtype)
        self._gathering.orthogonalise_(copy)
        scratch.copy_(copy)


class _AlreadyWhole(Gathering):
    def __init__(self, pieces: list[Piece]) -> None:
        self._stacks = _stacks(pieces)
        self._sizes = [stack.length * stack.piece.local_size for stack in self._stacks]

    def orthogonalise_(self, scratch: Tensor) -> None:
        for (piece, length), flat in zip(self._stacks, scratch.split(self._sizes)):
            piece.recipe.orthogonalise_(flat.view(length, *piece.shape))


class _OnOneRankEach(Gathering):
    """One collective undoes the last cut, by dealing out the shares among its ranks. A second redoes the cut.

    If there are earlier cuts, each rank is dealt several shares, which the next cut's ranks deal out further.
    """

    def __init__(self, shares: list[list[Piece]], spread: Spread) -> None:
        cut = spread.cuts[-1]
        self._group = spread.mesh.get_group(cut.mesh_dim)
        ranks, rest = self._group.size(), spread.without_last_cut()
        count = len(shares) // ranks
        dealt = [shares[rank * count : (rank + 1) * count] for rank in range(ranks)]
        self._sent_sizes = [sum(piece.local_size for piece in chain(*hand)) for hand in dealt]

        joined = [
            [piece._replace(local_shape=rest.local_shape(piece.shape)) for piece in share]
            for share in dealt[self._group.rank()]
        ]
        self._next = _OnOneRankEach(joined, rest) if rest.cuts else _AlreadyWhole(*joined)
        self._dim = 1 + cut.dim  # In a stack.
        self._joined_shapes = [(length, *piece.local_shape) for piece, length in _stacks([*chain(*joined)])]
        # For each stack and each rank, the lengths of the slices of the cut dimension that the rank sends.
        self._lengths = [cut.slice_lengths(shape[self._dim], ranks) for shape in self._joined_shapes]
        shapes_by_rank = [self._shard_shapes_from(rank) for rank in range(ranks)]
        self._shard_shapes = [*chain(*shapes_by_rank)]
        self._received_sizes = [sum(map(math.prod, shapes)) for shapes in shapes_by_rank]

    def _shard_shapes_from(self, rank: int) -> list[tuple[int, ...]]:
        return [
            (*shape[: self._dim], sum(lengths[rank]), *shape[self._dim + 1 :])
            for shape, lengths in zip(self._joined_shapes, self._lengths)
        ]

    def orthogonalise_(self, scratch: Tensor) -> None:
        received = scratch.new_empty(sum(self._received_sizes))
        dist.all_to_all_single(received, scratch, self._received_sizes, self._sent_sizes, self._group)

        joined = torch.empty_like(received)
        stacks, shards = _views(joined, self._joined_shapes), _views(received, self._shard_shapes)
        slices_by_stack = [
            self._slices_in_order(shards[number :: len(stacks)], lengths)
            for number, lengths in enumerate(self._lengths)
        ]
        for stack, slices in zip(stacks, slices_by_stack):
            torch.cat(slices, self._dim, out=stack)
        self._next.orthogonalise_(joined)
        for stack, slices in zip(stacks, slices_by_stack):
            torch._foreach_copy_(slices, stack.split([each.size(self._dim) for each in slices], self._dim))

        dist.all_to_all_single(scratch, received, self._sent_sizes, self._received_sizes, self._group)

    def _slices_in_order(self, shards: list[Tensor], lengths: list[tuple[int, ...]]) -> list[Tensor]:
        """Views of all ranks' shards of one stack: every rank's slice of the first pack, and so on."""
        if len(lengths[0]) == 1:
            return shards
        by_rank = [shard.split(list(own), self._dim) for shard, own in zip(shards, lengths)]
        return [*chain(*zip(*by_rank))]


def _views(flat: Tensor, shapes: list[tuple[int, ...]]) -> list[Tensor]:
    """Tensors of these shapes that lie end to end in `flat`."""
    parts = flat.split([math.prod(shape) for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes)]
