"""Sort a plan's matrices by where and how they are orthogonalised."""

from typing import Any, NamedTuple

import torch

from ..._matrices.chunks import Piece, Site
from ..._matrices.recipe import Recipe
from ..._matrices.spread import spread_of_param
from ..._routing import Route
from ..._tensors.meshes import MeshKey, mesh_keys
from ..._tensors.unwrap import is_dtensor
from ..batch import Batch
from ..request import Request
from .pass_makers import scratch_dtype


class Source(NamedTuple):
    """The parameter that a piece comes from."""

    batch: Batch
    number: int  # In the batch.

    @property
    def row(self) -> int:
        return self.batch.rows[self.number]


def params_by_site(batches: list[Batch], request: Request) -> list[tuple[Site, list[Piece]]]:
    """Each parameter as one piece, in an order that all ranks share, although they may batch differently."""
    sources = {row: Source(batch, number) for batch in batches for number, row in enumerate(batch.rows)}
    located = [_locate(sources[row], request) for row in sorted(sources)]
    keys = iter(mesh_keys([site.spread.mesh for site, _ in located if site.spread]))
    sites: dict[tuple[MeshKey, Site], list[Piece]] = {}
    for site, piece in located:
        sites.setdefault((next(keys) if site.spread else (), site), []).append(piece)
    return [(site, sites[key, site]) for key, site in sorted(sites, key=lambda pair: pair[0])]


def _locate(source: Source, request: Request) -> tuple[Site, Piece]:
    kind, param = source.batch.kind, request.params[source.row]
    recipe = kind.storage.rule.recipe
    assert recipe is not None
    shape = local_shape = tuple(source.batch.members.forms[source.number].shape)
    if spread := spread_of_param(param, recipe):
        stacked = recipe.stacked_dims(param.shape)
        shape = (*local_shape[:stacked], *param.shape[stacked:])

    dtype, device = scratch_dtype(kind), _iterating_device(param, kind.device)
    try:
        is_16_bit = recipe.iterates_in_16_bits(shape, device, dtype)
    except RuntimeError as error:
        raise request.refusal(source.row, error) from None
    # Not fp16, since no rank knows a matrix's norm before the exchange. torch's Muon rounds to bf16 here too.
    sent_dtype = torch.bfloat16 if spread and is_16_bit else dtype
    return Site(kind.device, dtype, device, sent_dtype, spread), Piece(source, recipe, shape, local_shape)


def _iterating_device(param: Any, own_device: torch.device) -> torch.device:
    """An offloaded shard goes to its mesh's device, which is faster, and which its backend carries."""
    if own_device.type == "cpu" and is_dtensor(param):
        return torch.device(param.device_mesh.device_type)
    return own_device


def with_gathering(route: Route, param: Any, recipe: Recipe | None) -> Route:
    """Add to what `explain()` says of a parameter, if ranks cut its matrices."""
    if spread_of_param(param, recipe) is None:
        return route
    return route._replace(reason=f"{route.reason}; one rank gathers and orthogonalises each matrix")
