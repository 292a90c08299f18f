"""Lend the weight average to the model for the length of a `with` block."""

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


@contextmanager
def lend_to_model(context: Context, model: nn.Module | None) -> Iterator[None]:
    """Only the parameters are written. A master stays in the state, and is whole again once they are back."""
    context.core.scope.refuse(f"{AVERAGED}()")
    state = context.optimizer.state
    averaged = [param for param, storage in context.params_with_storage() if storage.keeps_average]
    params = [param for param in averaged if AVERAGE in state.get(param, ())]
    sharded = _fsdp_modules(context, model, params)
    raw_weights = [param.detach().clone() for param in params]  # Before any write: they may share memory.
    try:
        context.core.scope.name = AVERAGED
        _assign(params, [state[param][AVERAGE] for param in params])
        yield
    finally:
        try:
            _restore(context, sharded, params, raw_weights)
        except KeyboardInterrupt:  # Stopping halfway would lose the only copy of the other raw weights.
            _restore(context, sharded, params, raw_weights)
            raise


def _restore(context: Context, sharded: list[Any], params: list[Tensor], weights: list[Tensor]) -> None:
    _reshard(sharded)
    narrowed = False
    for param, weight in zip(params, weights):
        if torch.promote_types(weight.dtype, param.dtype) != param.dtype:
            _undo_cast(param, weight, sharded)
            narrowed = True
    _assign(params, weights)
    context.core.scope.name = None
    if narrowed:
        context.core.warn_once(
            f"The model was cast inside {AVERAGED}(), to a dtype that cannot hold its raw weights. So the "
            "averaged parameters are back in their old dtype, while buffers and other parameters stay cast. "
            "Cast a copy of the model instead."
        )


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


def _fsdp_modules(context: Context, model: nn.Module | None, params: list[Tensor]) -> list[Any]:
    """Find the FSDP modules, reshard them, and warn if they do not account for every sharded parameter."""
    under_fsdp1, dtensors = list(filter(is_sharded_by_fsdp1, params)), list(filter(is_dtensor, params))
    if not under_fsdp1 and not dtensors:
        return []
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel  # Slow to import.

    modules = composable_modules() if model is None else model.modules()
    sharded = [module for module in modules if isinstance(module, FSDPModule | FullyShardedDataParallel)]
    _reshard(sharded)  # Until then, an FSDP2 module may list gathered copies in place of its parameters.
    # A DTensor may belong to no FSDP module. It was overlooked only if a given model lacks it.
    if not _holds(sharded, under_fsdp1) or (model is not None and not _holds([model], dtensors)):
        context.core.warn_once(
            f"{AVERAGED}() cannot find the FSDP modules of all its parameters. Weights that FSDP has "
            "gathered may outlast the swap, and then evaluation or training goes on from the wrong ones. "
            f"Pass the whole wrapped model: {AVERAGED}(model)."
        )
    return sharded


def _reshard(sharded: list[Any]) -> None:
    """After a forward with no backward, FSDP keeps whole copies of weights for the next forward to use."""
    for module in sharded:
        if hasattr(type(module), "reshard"):  # FSDP2. An FSDP1 instance answers for the module inside it.
            module.reshard()
        else:
            reshard_fsdp1(module)


def _holds(modules: list[Any], params: list[Tensor]) -> bool:
    return {id(param) for module in modules for param in module.parameters()}.issuperset(map(id, params))
