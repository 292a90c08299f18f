"""Lend the weight average to the model for the length of a `with` statement."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .._state.slots import AVERAGE
from .._tensors.unwrap import is_dtensor
from .._torch_private import composable_modules, is_sharded_by_fsdp1, reshard_fsdp1
from .context import Context
from .core import AVERAGED
from .kept_state_dicts import state_dicts_as_copies


@contextmanager
def lend_to_model(context: Context, model: nn.Module | None) -> Iterator[None]:
    """Only the parameters are written. A master stays in the state, and is whole again once they are back."""
    context.core.scope.refuse("averaged_weights()")
    state = context.optimizer.state
    averaged = [param for param, storage in context.params_with_storage() if storage.keeps_average]
    params = [param for param in averaged if AVERAGE in state.get(param, ())]
    modules, sharded = _find_modules(model, params)
    raw_weights = [param.detach().clone() for param in params]  # Before any write: they may share memory.
    try:
        context.core.scope.name = AVERAGED
        _assign(params, [state[param][AVERAGE] for param in params])
        with state_dicts_as_copies(modules, params):
            yield
    finally:
        was_narrowed = not all(map(_can_hold, params, raw_weights))
        try:
            _restore(context, sharded, params, raw_weights)
        except KeyboardInterrupt:  # Stopping halfway would lose the only copy of the other raw weights.
            _restore(context, sharded, params, raw_weights)
            raise
    if was_narrowed:
        raise RuntimeError(
            "The model was cast inside averaged_weights(), to a dtype that cannot hold its raw weights. They "
            "are back in their old dtype, but buffers and other parameters stay cast. Cast a copy of the "
            "model instead."
        )


def _restore(context: Context, sharded: list[Any], params: list[Tensor], weights: list[Tensor]) -> None:
    _reshard(sharded)
    for param, weight in zip(params, weights):
        if not _can_hold(param, weight):
            _undo_cast(param, weight, sharded)
    _assign(params, weights)
    context.core.scope.name = None


def _can_hold(param: Tensor, weight: Tensor) -> bool:
    return torch.promote_types(weight.dtype, param.dtype) == param.dtype


def _undo_cast(param: Tensor, weight: Tensor, sharded: list[Any]) -> None:
    grad, weight = param.grad, weight.to(param.device)
    if is_dtensor(param):  # Assigning `.data` would leave its local shard as it is.
        torch.utils.swap_tensors(param, nn.Parameter(weight, param.requires_grad))
        for module in sharded:
            module.to()  # This converts nothing, but makes FSDP2 look for its parameters' shards again.
    else:
        param.data = weight
    param.grad = None if grad is None else grad.to(weight.dtype)


@torch.no_grad()
def _assign(params: list[Tensor], values: list[Tensor]) -> None:
    for param, value in zip(params, values):
        param.copy_(value)
    torch.clear_autocast_cache()  # An open autocast region keeps casts of the old weights.


def _find_modules(model: nn.Module | None, params: list[Tensor]) -> tuple[list[nn.Module], list[Any]]:
    """The modules that may hold the parameters, and FSDP's among them, which are resharded."""
    roots = [] if model is None else [model]
    under_fsdp1, dtensors = list(filter(is_sharded_by_fsdp1, params)), list(filter(is_dtensor, params))
    if not under_fsdp1 and not dtensors:
        return _all_modules(roots), []
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel  # Slow to import.

    def resharded() -> list[Any]:
        classes = FSDPModule, FullyShardedDataParallel
        sharded = [module for module in _all_modules(roots) if isinstance(module, classes)]
        _reshard(sharded)  # Until then, an FSDP2 module may list gathered copies in place of its parameters.
        return sharded

    sharded = resharded()
    if not _holds(sharded, under_fsdp1):
        raise RuntimeError(
            "averaged_weights() cannot find the FSDP modules of all its parameters, so weights that FSDP has "
            "gathered could outlast the swap. Pass the whole wrapped model: averaged_weights(model)."
        )
    if not _holds(sharded, dtensors):  # FSDP2 keeps a list of its modules. A DTensor may belong to none.
        roots += composable_modules()
        sharded = resharded()
    return _all_modules(roots), sharded


def _all_modules(roots: list[nn.Module]) -> list[nn.Module]:
    return list(nn.ModuleList(roots).modules())


def _reshard(sharded: list[Any]) -> None:
    """After a forward with no backward, FSDP keeps whole copies of weights for the next forward to use."""
    for module in sharded:
        if hasattr(type(module), "reshard"):  # FSDP2. An FSDP1 instance answers for the module inside it.
            module.reshard()
        else:
            reshard_fsdp1(module)


def _holds(modules: list[Any], params: list[Tensor]) -> bool:
    return set(map(id, nn.ModuleList(modules).parameters())).issuperset(map(id, params))
