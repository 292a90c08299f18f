"""Tensors whose elements are spread over ranks."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .unwrap import is_dtensor

_ARE_PLAIN = frozenset([Tensor]).issuperset


class Sharding(NamedTuple):
    mesh: Any
    copies: int  # How many of the mesh's ranks hold each element.


def sharding_of(param: Any) -> Sharding | None:
    if not is_dtensor(param):
        return None
    mesh = param.device_mesh
    replicas = (ranks for placement, ranks in zip(param.placements, mesh.shape) if placement.is_replicate())
    return Sharding(mesh, math.prod(replicas))


def first_element(param: Any) -> int:
    """Where this rank's rows start in the whole tensor, if it is sharded by rows as FSDP2 does it."""
    if not is_dtensor(param) or not param.dim():
        return 0
    start, rows = 0, param.size(0)
    coordinates = param.device_mesh.get_coordinate() or ()
    for placement, coordinate, ranks in zip(param.placements, coordinates, param.device_mesh.shape):
        if placement.is_shard(0):
            chunk = -(-rows // ranks)
            start += chunk * coordinate
            rows = max(0, min(chunk, rows - chunk * coordinate))
    return start * math.prod(param.shape[1:])


def misplaced_grads(params: list[Any], grads: list[Any]) -> list[int]:
    """The indices of DTensor gradients that are placed unlike their parameters, such as partial sums."""
    if _ARE_PLAIN(map(type, grads)):
        return []
    return [
        index
        for index, (param, grad) in enumerate(zip(params, grads))
        if is_dtensor(grad) and is_dtensor(param) and grad.placements != param.placements
    ]


def sum_over_groups(value: Tensor, groups: Iterable[Any]) -> Tensor:
    """The sum over each process group in turn. It may overwrite `value`."""
    total = value
    for group in groups:
        total = total.to(reducing_device(total.device, group))
        dist.all_reduce(total, group=group)
    return total.to(value.device)


def reducing_device(device: torch.device, group: Any) -> torch.device:
    """Offloaded gradients are on the CPU, which a GPU-only group cannot carry."""
    if device.type != "cpu" or carries_cpu_tensors(group):
        return device
    return torch.device(_carried_devices(group)[0])


def carries_cpu_tensors(group: Any) -> bool:
    return "cpu" in _carried_devices(group)


def _carried_devices(group: Any) -> list[str]:
    return [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
