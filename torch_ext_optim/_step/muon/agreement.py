"""Before any other collective, Muon's ranks make sure that all of them will make the same exchanges.

Whom a rank asks depends only on its parameters' meshes. So it can still answer when its param groups are
unreadable, or differ from the other ranks'.
"""

import re
import zlib
from collections import Counter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..._backends import graph_capture
from ..._rules.base import TensorMismatch
from ..._rules.muon import refuse_flat_shard
from ..._tensors.meshes import mesh_keys
from ..._tensors.sharding import carries_cpu_tensors
from ..._tensors.unwrap import dtensor_class, is_dtensor, local
from ..._torch_private import is_fake
from ..request import Request

# What a parameter without a name is called. That says where it is listed, which may differ among ranks.
_UNNAMED = re.compile(r"parameter \d+ of group \d+")


class _Member(NamedTuple):
    """A parameter that lies on a mesh with other ranks."""

    mesh_number: int
    likeness: str  # Tells it from the mesh's other parameters, as far as that is possible without a name.


class RankAgreement:
    """For each step, every rank must call either `confirm` or `refuse`, once."""

    def __init__(self) -> None:
        self._meshes: list[Any] = []  # In the order that all ranks share.
        self._members: dict[int, _Member] = {}  # By position.
        self._found_for: Any = None
        self._has_stepped = False

    def refuse_flat_shards(self, request: Request) -> None:
        """A model may be wrapped after its optimizer is made. A rank may then have no matrix's gradient."""
        for position, param in enumerate(() if self._has_stepped else request.all_params):
            try:
                refuse_flat_shard(param)
            except TensorMismatch as mismatch:
                raise RuntimeError(f"Cannot step {request.describe(position)}: {mismatch}") from None

    def refuse(self, params: list[Tensor]) -> None:
        """Make the other ranks' `confirm` raise. `params` are all of the optimizer's."""
        self._find_meshes(params)
        _compare(self._meshes, [0] * len(self._meshes), is_refused=True)

    def confirm(self, request: Request, exchanges: list[tuple[int, str]], takes_norm: bool) -> None:
        """Raise on all ranks, unless all will step alike. `exchanges` describes what each row will send."""
        self._find_meshes(request.all_params)
        if self._meshes:
            digests = self._digests(request, exchanges, takes_norm)
            is_refused, differs = _compare(self._meshes, digests, is_refused=False)
            if is_refused:
                raise RuntimeError(
                    "Cannot step: another rank refused this step, and its error gives the cause"
                )
            if differs:
                raise RuntimeError(
                    "Cannot step: the ranks have gradients for different sharded matrices, or list them in "
                    "different orders, or differ in their names, placements, precision or group keys. Muon "
                    "needs every shard of a matrix, so give it a gradient, of zeros if need be, on all ranks "
                    "or on none"
                )
        self._has_stepped = True

    def _digests(self, request: Request, exchanges: list[tuple[int, str]], takes_norm: bool) -> list[int]:
        """For each mesh, a checksum of what this rank expects to happen in it."""
        digests = [int(takes_norm)] * len(self._meshes)
        for row, exchange in exchanges:
            position = request.positions[row]
            if member := self._members.get(position):
                name = request.describe(position)
                text = f"{'' if _UNNAMED.fullmatch(name) else name} {member.likeness} {exchange}"
                digests[member.mesh_number] = zlib.crc32(text.encode(), digests[member.mesh_number])
        return digests

    def _find_meshes(self, params: list[Any]) -> None:
        if not dtensor_class():
            return
        # `step_in_backward` makes many requests, which must not each go through all the parameters in Python.
        found_for = list(map(id, params)), list(map(type, params))
        if found_for == self._found_for:
            return
        shared = {position: param for position, param in enumerate(params) if _has_partners(param)}
        meshes = [param.device_mesh for param in shared.values()]
        keys = mesh_keys(meshes)
        by_key = dict(zip(keys, meshes))
        numbers = {key: number for number, key in enumerate(sorted(by_key))}
        self._meshes, self._members, self._found_for = [by_key[key] for key in numbers], {}, found_for
        seen: Counter[Any] = Counter()
        for (position, param), key in zip(shared.items(), keys):
            seen[key, param.shape] += 1
            likeness = f"{param.shape} {param.placements} {seen[key, param.shape]}"
            self._members[position] = _Member(numbers[key], likeness)


def _has_partners(param: Any) -> bool:
    if not is_dtensor(param) or is_fake(local(param)):
        return False
    return param.device_mesh.get_coordinate() is not None and param.device_mesh.size() > 1


_UNHEARD_OF, _STILL_COMPARING, _HAS_COMPARED = range(3)


def _compare(meshes: list[Any], digests: list[int], is_refused: bool) -> tuple[bool, bool]:
    """Whether any rank refused, and whether any mesh's digests differ. All linked ranks learn the same.

    Two ranks may be linked only through others. So each also passes on what it knows of every rank's
    progress, and a mesh is asked again until its members have heard the outcome from all ranks that they
    know of. With one mesh, a single `all_reduce` for each of its dimensions is enough.
    """
    unsettled = [pair for pair in zip(meshes, digests) if _can_be_asked(pair[0])]
    if not unsettled:
        return is_refused, False
    differs, last_mesh = False, unsettled[-1][0]
    progress = [_UNHEARD_OF] * dist.get_world_size()
    progress[dist.get_rank()] = _STILL_COMPARING
    while unsettled:
        mesh, digest = unsettled.pop(0)
        if mesh is last_mesh:
            progress[dist.get_rank()] = _HAS_COMPARED
        facts = _largest_over(mesh, [is_refused, differs, digest, -digest, *progress])
        largest, negated_least, progress = facts[2], facts[3], facts[4:]
        is_refused, differs = bool(facts[0]), bool(facts[1]) or largest != -negated_least
        # All the mesh's members now hold the same list, and so decide alike.
        if _STILL_COMPARING in progress:
            unsettled.append((mesh, digest))
    return is_refused, differs


def _can_be_asked(mesh: Any) -> bool:
    """While a graph is captured, the host cannot read an answer from the device."""
    return not graph_capture.capturing_device() or all(map(carries_cpu_tensors, mesh.get_all_groups()))


def _largest_over(mesh: Any, values: list[int]) -> list[int]:
    """A CPU backend is preferred, because to read the answer from a GPU the host must wait for its work."""
    groups = [group for group in mesh.get_all_groups() if group.size() > 1]
    device = "cpu" if all(map(carries_cpu_tensors, groups)) else mesh.device_type
    largest = torch.tensor(values, dtype=torch.int64, device=device)
    for group in groups:
        dist.all_reduce(largest, dist.ReduceOp.MAX, group)
    return largest.tolist()
