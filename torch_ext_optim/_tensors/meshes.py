"""The order in which ranks must turn to their device meshes."""

from collections.abc import Sequence
from typing import Any

from .._torch_private import without_fake_mode

MeshKey = tuple[Any, ...]


def mesh_keys(meshes: Sequence[Any]) -> list[MeshKey]:
    """A key for each mesh, by which all ranks sort the meshes that they share alike.

    Collectives that follow this order cannot wait for each other in a circle, whatever order the ranks list
    their parameters in. This rank must be a member of every mesh.
    """
    distinct = {id(mesh): mesh for mesh in meshes}
    if len(distinct) == 1:
        return [()] * len(meshes)
    keys = {identity: _key_of(mesh) for identity, mesh in distinct.items()}
    return [keys[id(mesh)] for mesh in meshes]


def _key_of(mesh: Any) -> MeshKey:
    # Meshes of the same ranks can have different process groups, which torch numbers as they are made.
    number = mesh.get_group(0).group_name
    return ranks_of(mesh), tuple(mesh.shape), mesh.mesh_dim_names or (), len(number), number


def ranks_of(mesh: Any) -> tuple[int, ...]:
    with without_fake_mode():
        return tuple(mesh.mesh.flatten().tolist())
