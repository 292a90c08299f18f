"""Cut parameters into chunks, each of which is orthogonalised in one bounded run of scratch memory.

Ranks that share matrices must make the same collectives. So their chunks are cut only by what they all know:
whole shapes, recipes, placements, and the order of the parameters.
"""

import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import torch

from .recipe import Recipe
from .spread import Spread

# A chunk's elements for each rank, unless its single matrices are larger. On a CPU they stay in the cache.
CPU_CHUNK = 1 << 20
DEVICE_CHUNK = 1 << 24


class Piece(NamedTuple):
    """A parameter, or some of its first dimension if it is a stack of matrices that is too large."""

    source: Hashable  # Tells the caller which parameter this is.
    recipe: Recipe
    shape: tuple[int, ...]  # With the matrices whole.
    local_shape: tuple[int, ...]  # As this rank holds the piece.
    start: int = 0  # In the parameter's first dimension.

    @property
    def local_size(self) -> int:
        return math.prod(self.local_shape)

    @property
    def likeness(self) -> Hashable:
        """Pieces for which this is equal can be stacked."""
        return self.recipe, self.shape


class Site(NamedTuple):
    """What the pieces of a chunk have in common."""

    device: torch.device  # This field and the next are the scratch's.
    dtype: torch.dtype
    iterating_device: torch.device
    sent_dtype: torch.dtype  # In which matrices travel to the rank and the device that iterate on them.
    spread: Spread | None

    @property
    def ranks(self) -> int:
        """Among how many ranks the chunk's work is shared out."""
        return self.spread.ranks if self.spread else 1


def cut_into_chunks(params: list[Piece], site: Site) -> Iterator[list[list[Piece]]]:
    """For each chunk, each rank's share of the pieces. Within a share, like pieces are adjacent."""
    limit, ranks = CPU_CHUNK if site.iterating_device.type == "cpu" else DEVICE_CHUNK, site.ranks
    alike: dict[Hashable, list[Piece]] = {}
    for param in params:
        for piece in _pieces_of(param, limit, ranks):
            alike.setdefault(piece.likeness, []).append(piece)

    # The costliest piece goes first, and to the rank with the least work. That evens out a chunk's shares.
    works = {likeness: piece.recipe.work(piece.shape) for likeness, (piece, *_) in alike.items()}
    shares, loads, sizes = _empty_chunk(ranks)
    for likeness in sorted(alike, key=works.__getitem__, reverse=True):
        for piece in alike[likeness]:
            size, rank = math.prod(piece.shape), loads.index(min(loads))
            if sizes[rank] and sizes[rank] + size > limit:
                yield shares
                shares, loads, sizes = _empty_chunk(ranks)
                rank = 0
            shares[rank].append(piece)
            loads[rank] += works[likeness]
            sizes[rank] += size
    yield shares


def _empty_chunk(ranks: int) -> tuple[list[list[Piece]], list[int], list[int]]:
    return [[] for _ in range(ranks)], [0] * ranks, [0] * ranks


def _pieces_of(param: Piece, limit: int, ranks: int) -> Iterator[Piece]:
    """A stack is cut so that each piece fits a chunk, and so that every rank can have a piece."""
    size = math.prod(param.shape)
    if not param.recipe.stacked_dims(param.shape) or not size:
        yield param
        return
    length = param.shape[0]
    longest = max(1, min(limit * length // size, length // ranks))
    for start in range(0, length, longest):
        count = min(longest, length - start)
        yield param._replace(
            shape=(count, *param.shape[1:]), local_shape=(count, *param.local_shape[1:]), start=start
        )
