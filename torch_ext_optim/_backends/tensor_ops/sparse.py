"""Turn coalesced COO gradients into dense work."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..._rules.base import Hyper, is_zero
from ..._state.slots import GRAD, WEIGHT, Storage
from ..._tensors.memory_layout import form_of
from ..interface import Operands
from .blocks import Block, blocks

# An operand beside copies of some rows: where each element came from, on which its noise depends.
INDICES = "the indices"


def dense_blocks(
    operands: Operands, storage: Storage, hypers: list[Hyper], limit: int | None
) -> Iterator[Block]:
    """Each parameter's blocks, to be updated as they come. `hypers` has an entry for each parameter."""
    for row, (grad, hyper) in enumerate(zip(operands[GRAD], hypers)):
        tensors = {name: column[row] for name, column in operands.items() if name != GRAD}
        moves_every_element = storage.state_slots or storage.output_slots or not is_zero(hyper.weight_decay)
        index = tuple(grad.indices())
        dense = {name: [tensor if moves_every_element else tensor[index]] for name, tensor in tensors.items()}
        dense[GRAD] = [grad.to_dense() if moves_every_element else grad.values()]
        if storage.stochastic and not moves_every_element:
            dense[INDICES] = [_element_indices(tensors[WEIGHT], grad)]
        for block in blocks(dense, [form_of(dense[WEIGHT][0])], limit):
            yield block._replace(rows=slice(row, row + 1))
        if not moves_every_element:
            for name, tensor in tensors.items():
                tensor[index] = dense[name][0]


def _element_indices(weight: Tensor, grad: Tensor) -> Tensor:
    """For each of the gradient's values, the index that a dense step gives it, modulo 2**32."""
    shape = weight.shape
    strides = form_of(weight).strides or [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    coordinates = grad.indices()
    indices = coordinates.new_zeros(coordinates.size(1))
    for coordinate, stride in zip(coordinates, strides):
        indices.add_(coordinate, alpha=stride)
    indices = indices.int()
    for dim in range(grad.sparse_dim(), grad.dim()):
        indices = indices.unsqueeze(-1) + (torch.arange(shape[dim], device=grad.device) * strides[dim]).int()
    return indices
