"""Read the weight average, and lend it to the model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._state.masters import full_weight
from .._state.slots import AVERAGE, State, Storage

if TYPE_CHECKING:
    from .base import FusedOptimizer

BLOCK = "averaged_weights"


@torch.no_grad()
def export(stored: list[tuple[Tensor, Storage]], states: Mapping[Tensor, State]) -> list[Tensor]:
    """A parameter that has never been stepped is its own average."""
    return [
        state[AVERAGE].clone()
        if AVERAGE in (state := states.get(param, {}))
        else full_weight(param, state, storage)
        for param, storage in stored
    ]


@contextmanager
def in_the_model(optimizer: "FusedOptimizer") -> Iterator[None]:
    """Masters stay in the state untouched, so putting the parameters back restores them too."""
    optimizer._refuse_inside(f"{BLOCK}()")
    params = [param for group in optimizer.param_groups for param in group["params"]]
    params = [param for param in params if AVERAGE in optimizer.state.get(param, ())]
    originals = [param.detach().clone() for param in params]  # All before any write: they may share memory.
    optimizer._phase.inside = BLOCK
    try:
        _assign(params, [optimizer.state[param][AVERAGE] for param in params])
        yield
    finally:
        optimizer._phase.inside = None
        _assign(params, originals)


@torch.no_grad()
def _assign(params: list[Tensor], values: list[Tensor]) -> None:
    for param, value in zip(params, values):
        param.copy_(value)
