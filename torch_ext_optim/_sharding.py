"""Sum a per-rank quantity over the ranks that hold different parts of the parameters."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ._unwrap import is_dtensor


class Sharding(NamedTuple):
    mesh: Any
    dims: tuple[int, ...]  # The mesh dimensions along which ranks hold different elements.


def sharding_of(param: Any) -> Sharding | None:
    if not is_dtensor(param):
        return None
    dims = tuple(dim for dim, placement in enumerate(param.placements) if not placement.is_replicate())
    return Sharding(param.device_mesh, dims) if dims else None


def sum_over_shards(value: Tensor, sharding: Sharding | None) -> Tensor:
    if sharding is None or sharding.mesh.get_coordinate() is None:
        return value
    for dim in sharding.dims:
        value = sum_over_group(value, sharding.mesh.get_group(dim))
    return value


def sum_over_group(value: Tensor, group: Any) -> Tensor:
    # Offloaded gradients are on the CPU, which an NCCL-only group cannot reduce.
    needs_gpu = value.is_cpu and dist.get_backend(group) == "nccl"
    total = value.to(torch.device("cuda") if needs_gpu else value.device, copy=True)
    dist.all_reduce(total, group=group)
    return total.to(value.device)
