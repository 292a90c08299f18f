"""How a DTensor's matrices are spread over ranks.

A shard's place in its matrix goes by the rank's number in its process group, as in FSDP2 and `full_tensor()`.
That is not its coordinate in the mesh, unless the mesh lists its ranks in ascending order.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._tensors.unwrap import is_dtensor, local
from .._torch_private import is_strided_shard
from .recipe import Recipe


class Cut(NamedTuple):
    """The ranks along one dimension of a mesh hold consecutive slices of one dimension of a tensor.

    With several packs, the dimension is first divided into those, and a rank holds its slice of each. That is
    how tensor parallelism shards a fused weight, such as a gate and an up projection.
    """

    mesh_dim: int
    dim: int
    packs: int

    def slice_lengths(self, length: int, ranks: int) -> list[tuple[int, ...]]:
        """For each rank, the length of its slice of each pack."""
        return list(zip(*(_chunk_lengths(pack, ranks) for pack in _chunk_lengths(length, self.packs))))


class Spread(NamedTuple):
    """The shardings that cut through matrices. Any that deal out whole matrices are of no concern."""

    mesh: Any
    cuts: tuple[Cut, ...]  # In the order in which they are made.

    @property
    def ranks(self) -> int:
        """Among how many ranks the work can be shared out."""
        return math.prod(self.mesh.size(cut.mesh_dim) for cut in self.cuts)

    def without_last_cut(self) -> "Spread":
        return self._replace(cuts=self.cuts[:-1])

    def local_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """What the cuts leave to this rank of a tensor of this shape."""
        lengths = list(shape)
        for cut in self.cuts:
            by_rank = cut.slice_lengths(lengths[cut.dim], self.mesh.size(cut.mesh_dim))
            lengths[cut.dim] = sum(by_rank[self.mesh.get_local_rank(cut.mesh_dim)])
        return tuple(lengths)


def spread_of_param(param: Any, recipe: Recipe | None) -> Spread | None:
    """How ranks cut a parameter's matrices, if its rule has a recipe and they do."""
    if recipe is None or not _holds_a_shard(param):
        return None
    mesh, stacked_dims = param.device_mesh, recipe.stacked_dims(param.shape)
    cuts: list[Cut] = []
    for mesh_dim, placement in reversed(list(enumerate(param.placements))):
        if not _is_known_shard(placement) or mesh.size(mesh_dim) == 1:
            continue
        if (dim := placement.dim % param.ndim) >= stacked_dims:
            split_factor = placement.split_factor if is_strided_shard(placement) else 1
            _insert_cut(cuts, Cut(mesh_dim, dim, packs=split_factor), mesh)
    return Spread(mesh, tuple(cuts)) if cuts else None


def _insert_cut(cuts: list[Cut], cut: Cut, mesh: Any) -> None:
    """`cuts` are those of later mesh dimensions. A cut usually comes before them all.

    But if they make as many slices as the cut has packs, it is a plain cut of those slices. That is how FSDP2
    says that it shards what tensor parallelism has sharded.
    """
    slices_before = [1]  # For each place in `cuts`, the slices of this dimension that exist by then.
    for other in cuts:
        slices_before.append(slices_before[-1] * (mesh.size(other.mesh_dim) if other.dim == cut.dim else 1))
    if cut.packs in slices_before:
        cuts.insert(slices_before.index(cut.packs), cut._replace(packs=1))
    else:
        cuts.insert(0, cut)


def _holds_a_shard(param: Any) -> bool:
    """A rank outside the mesh holds nothing, and a step refuses a parameter that is a partial sum."""
    if not is_dtensor(param) or param.device_mesh.get_coordinate() is None:
        return False
    return not any(placement.is_partial() for placement in param.placements)


def _is_known_shard(placement: Any) -> bool:
    from torch.distributed.tensor import Shard  # Slow to import, unless DTensors are already in use.

    return type(placement) is Shard or is_strided_shard(placement)


def shard_misfit(param: Any, recipe: Recipe) -> str | None:
    """Why ranks could not put this parameter's matrices together rightly, if they could not."""
    if not _holds_a_shard(param):
        return None
    placements = param.placements
    if not all(placement.is_replicate() or _is_known_shard(placement) for placement in placements):
        return f"Muon does not know how to put its shards together, which are placed as {placements}"
    if any(dim in recipe.split_dims(param.shape) for dim in doubly_strided_dims(param)):
        # The iteration commutes with a permutation of rows, so only blocks need to know which row is which.
        return (
            f"split_sizes needs the order of its outputs, and for {placements} FSDP2 and DTensor disagree on "
            "that order. Leave out split_sizes, or have FSDP2 shard another dimension"
        )
    # Ranks work out each other's shapes, so a shard of another shape would scramble a matrix.
    shape, stacked_dims = tuple(local(param).shape), recipe.stacked_dims(param.shape)
    expected = (*shape[:stacked_dims], *param.shape[stacked_dims:])
    if spread := spread_of_param(param, recipe):
        expected = spread.local_shape(expected)
    if shape == expected:
        return None
    return f"its shard has shape {shape}, where {placements} would give this rank {expected}"


def doubly_strided_dims(tensor: Any) -> set[int]:
    """The dimensions of a DTensor that several strided shards cut, as FSDP2 over packed parallelism does."""
    dims = [
        placement.dim % tensor.ndim
        for placement, ranks in zip(tensor.placements, tensor.device_mesh.shape)
        if is_strided_shard(placement) and ranks > 1
    ]
    return {dim for dim in dims if dims.count(dim) > 1}


def _chunk_lengths(length: int, count: int) -> list[int]:
    """As `torch.chunk` divides a length. The last chunks may be empty."""
    longest = -(-length // count)
    return [max(0, min(longest, length - number * longest)) for number in range(count)]
