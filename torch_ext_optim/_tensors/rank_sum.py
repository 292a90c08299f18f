"""Sum the squared gradients over ranks, so that each element counts once and all ranks get one result.

A plain tensor is taken to be the same on every rank, and so is a DTensor on the ranks of like meshes, such as
the slices of a larger mesh. A `shard_group` says that its ranks hold different parameters instead.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .meshes import mesh_keys, ranks_of
from .sharding import Sharding, sum_over_groups
from .unwrap import dtensor_class, is_dtensor

# Every rank sends room for this many meshes, since it cannot know which of them the other ranks hold.
_MOST_INNER_MESHES = 15


def rank_sum_for(params: list[Tensor], shard_group: Any) -> "RankSum | None":
    """None if no other rank has a part in the norm of these parameters."""
    has_dtensors = dtensor_class() and any(map(is_dtensor, params))
    return RankSum(params, shard_group) if has_dtensors or shard_group is not None else None


def own_meshes(meshes: Iterable[Any]) -> list[Any]:
    """Those that this rank is in, from the smallest to the largest, in an order that all ranks share."""
    own = [mesh for mesh in dict.fromkeys(meshes) if mesh.get_coordinate() is not None]
    keys = dict(zip(own, mesh_keys(own)))
    return sorted(own, key=lambda mesh: (mesh.size(), keys[mesh]))


class RankSum:
    """The collectives that one optimizer's norm takes. It holds no parameter.

    A mesh may leave out some ranks of the largest mesh. The sum of such an *inner* mesh rides along with the
    largest mesh's own, so that those ranks decide as the others do.
    """

    def __init__(self, params: list[Any], shard_group: Any) -> None:
        elements: Counter[Any] = Counter()
        for param in filter(is_dtensor, params):
            elements[param.device_mesh] += param.numel()
        self._shard_group, self._meshes = shard_group, own_meshes(elements)
        # For each mesh, how many ranks of the shard group learn its sum.
        self._sharers = dict.fromkeys(self._meshes, 1)
        if shard_group is not None:
            members = set(dist.get_process_group_ranks(shard_group))
            self._sharers = {mesh: len(members.intersection(ranks_of(mesh))) for mesh in self._meshes}
        self._inner: list[Any] = []
        # Where the shard group overlaps the largest mesh, its own sum reaches the ranks that are left out.
        if len(elements) > 1 and self._meshes and self._sharers[self._meshes[-1]] == 1:
            largest = set(ranks_of(self._meshes[-1]))
            self._inner = [mesh for mesh in elements if set(ranks_of(mesh)) < largest]
            self._inner.sort(key=lambda mesh: (-elements[mesh], ranks_of(mesh)))
        # The position of a parameter whose gradient this rank cannot learn of, and why.
        self.objection = self._find_objection(params)

    def _find_objection(self, params: list[Any]) -> tuple[int, str] | None:
        remedy = "Pass shard_group, the process group whose ranks hold the different parameters"
        meshes = [param.device_mesh if is_dtensor(param) else None for param in params]
        if len(self._inner) > _MOST_INNER_MESHES:
            reason = f"more than {_MOST_INNER_MESHES} device meshes leave out some ranks. {remedy}"
            return meshes.index(self._inner[-1]), reason
        if self._shard_group is not None or not (self._meshes or None in meshes):
            return None  # In the second case this rank holds nothing, and so decides nothing.
        known = {None, *self._meshes, *self._inner}
        for position, (param, mesh) in enumerate(zip(params, meshes)):
            if mesh not in known and (param.requires_grad or param.grad is not None):
                return position, f"this rank is outside its device mesh, and would decide alone. {remedy}"
        return None

    def total(self, parts: Iterable[tuple[Sharding | None, Tensor]], like: Tensor) -> Tensor:
        """The sum of all ranks' parts, which are 0-dim tensors with the dtype and device of `like`."""
        by_mesh = defaultdict(list)
        for sharding, part in parts:
            mesh, copies = sharding or (None, 1)
            by_mesh[mesh].append(_share(part, copies))
        sums: dict[Any, Tensor] = {}
        for mesh in self._meshes:
            table = like.new_zeros(2, 1 + _MOST_INNER_MESHES)
            values, holders = table
            values[0] = add_up(by_mesh[mesh], like)
            if mesh is self._meshes[-1]:
                for column, inner in enumerate(self._inner[:_MOST_INNER_MESHES], 1):
                    if inner in sums:
                        values[column] = sums.pop(inner)
                        holders[column].fill_(1)
            values, holders = sum_over_groups(table, mesh.get_all_groups())
            sums[mesh] = values.div_(holders.clamp_(min=1)).sum()
        shares = [_share(value, self._sharers[mesh]) for mesh, value in sums.items()]
        total = add_up(by_mesh[None] + shares, like)
        return total if self._shard_group is None else sum_over_groups(total.clone(), [self._shard_group])


def add_up(values: list[Tensor], like: Tensor) -> Tensor:
    if not values:
        return torch.zeros_like(like)
    return values[0] if len(values) == 1 else torch.stack(values).sum()


def _share(value: Tensor, ranks: int) -> Tensor:
    return value if ranks == 1 else value / ranks
