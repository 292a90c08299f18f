"""DTensor gradients that are placed unlike their parameters, such as partial sums."""

from typing import Any

import torch

from .._matrices.spread import doubly_strided_dims
from .._tensors.meshes import mesh_keys
from .._tensors.unwrap import dtensor_class, local
from .request import Request


def with_room_for_grads(request: Request, rows: list[int]) -> Request:
    """The request with a blank gradient, placed as its parameter is, in each of these rows.

    Moving a gradient is a collective. So it waits until the step has been planned, and no rank has refused.
    """
    grads: list[Any] = list(request.grads)
    for row in rows:
        param: Any = request.params[row]
        grad = grads[row]
        if doubly_strided_dims(param) or doubly_strided_dims(grad):
            reason = f"DTensor cannot rightly move its gradient from {grad.placements} to {param.placements}"
            raise request.refusal(row, reason)
        shard = torch.empty_like(local(param), dtype=grad.dtype, device=grad.device)
        grads[row] = dtensor_class().from_local(
            shard, grad.device_mesh, param.placements, shape=grad.shape, stride=param.stride()
        )
    return request._replace(grads=grads)


def move_grads(given: Request, with_room: Request, rows: list[int]) -> None:
    """Fill the blank gradients of `with_room_for_grads`."""
    grads: list[Any] = given.grads
    members = [row for row in rows if grads[row].device_mesh.get_coordinate() is not None]
    for _, row in sorted(zip(mesh_keys([grads[row].device_mesh for row in members]), members)):
        blank: Any = with_room.grads[row]
        local(blank).copy_(local(grads[row].redistribute(placements=blank.placements)))


def describe_moves(given: Request, rows: list[int]) -> list[tuple[int, str]]:
    """For each row, what the ranks must have in common if they are to move its gradient together."""
    grads: list[Any] = given.grads
    return [(row, f"from {grads[row].placements} in {grads[row].dtype}") for row in rows]
