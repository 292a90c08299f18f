"""Match the weights that a user gets or sets with the optimizer's parameters: by name, or by position."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._rules.base import TensorMismatch
from .._state.parameter import check_like_param
from .._tensors.memory_layout import sample_of
from .._tensors.unwrap import local
from .._torch_private import flat_sharding_library
from .context import Context
from .requests import all_params, name_of, param_names

Weights = Iterable[Tensor] | Mapping[str, Any]
_NARROW = torch.bfloat16, torch.float16


def by_name(
    context: Context, model: nn.Module, weight_of: Callable[[Tensor], Tensor], averaged: bool
) -> dict[str, Any]:
    """The model's `state_dict()` as copies in fp32 at least, with `weight_of` for our parameters."""
    entries, ours = _entries_of(context, model), set(map(id, all_params(context.optimizer)))
    copies: dict[int, Tensor] = {}  # Tied weights stay tied.
    for name, entry in entries.items():
        if not isinstance(entry, Tensor):
            entries[name] = copy.deepcopy(entry)
            continue
        if id(entry) not in ours and entry.requires_grad and (averaged or entry.dtype in _NARROW):
            raise ValueError(
                f"{name} is trainable, but this optimizer does not hold it, so another may have its "
                f"{'average' if averaged else 'master'}. Freeze it, or pass only this optimizer's modules"
            )
        if id(entry) not in copies:
            dtype = torch.float32 if entry.dtype in _NARROW else entry.dtype
            copies[id(entry)] = weight_of(entry) if id(entry) in ours else entry.detach().to(dtype, copy=True)
        entries[name] = copies[id(entry)]
    return entries


def match(context: Context, weights: Weights, model: nn.Module | None) -> tuple[dict[int, Tensor], Any]:
    """The checked weights by their parameters' ids, and the rest of a state dict, or None for a list."""
    if isinstance(weights, Mapping) != (model is not None):
        raise TypeError("Pass either a state dict and its model, or only a list in the param groups' order")
    if isinstance(weights, Mapping) and model is not None:
        return _match_names(context, weights, model)
    params, given = all_params(context.optimizer), list(weights)
    if len(given) != len(params):
        raise ValueError(f"Got {len(given)} weights for {len(params)} parameters")
    for name, param, weight in zip(param_names(context.optimizer), params, given):
        _check(name, weight, param)
    _refuse_swaps(context, params, given)
    return dict(zip(map(id, params), given)), None


def _match_names(
    context: Context, weights: Mapping[str, Any], model: nn.Module
) -> tuple[dict[int, Tensor], Any]:
    entries, ours = _entries_of(context, model), set(map(id, all_params(context.optimizer)))
    if missing := entries.keys() - weights.keys():
        extra = weights.keys() - entries.keys()
        raise ValueError(
            f"The state dict lacks {min(missing)!r}" + (f", and has {min(extra)!r}" if extra else "")
        )
    if extra := weights.keys() - entries.keys():
        raise ValueError(f"The state dict has {min(extra)!r}, which the model's lacks")
    by_id = {}
    for name, entry in list(
        entries.items()
    ):  # `entries` becomes the rest, and so keeps the modules' versions.
        if isinstance(entry, Tensor) and not name.endswith("_extra_state"):
            _check(name, weights[name], entry, placed_alike=id(entry) in ours)
        if id(entry) in ours:
            by_id[id(entries.pop(name))] = weights[name]
        else:
            entries[name] = weights[name]
    return by_id, entries


def _entries_of(context: Context, model: nn.Module) -> dict[str, Any]:
    """The model's state dict, in which each of our parameters stands for itself."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    params = all_params(context.optimizer)
    for library in filter(None, map(flat_sharding_library, (*params, *model.parameters()))):
        raise ValueError(f"Under {library}, parameters are flat shards without names. Leave out the model")
    entries, ours = model.state_dict(keep_vars=True), set(map(id, params))
    listed = ours.intersection(map(id, entries.values()))
    for name, param in model.named_parameters():
        if id(param) in ours and id(param) not in listed:
            raise ValueError(f"The model's state_dict() converts or omits {name}. Leave out the model")
    if not listed:
        raise ValueError("The model holds none of this optimizer's parameters")
    return entries


def _check(name: str, weight: Any, like: Tensor, placed_alike: bool = True) -> None:
    try:
        check_like_param("the weight", weight, like, placed_alike)
    except TensorMismatch as mismatch:
        raise ValueError(f"Cannot set {name}: {mismatch}") from None


def _refuse_swaps(context: Context, params: list[Tensor], weights: list[Tensor]) -> None:
    """A list in the model's order passes the check of shapes if it only swaps weights of one shape.

    The sign is a weight that rounds to another parameter's present value, while that parameter gets a third
    one's value too. So copying one layer into another passes, and so does setting new values.
    """

    def mark(tensor: Tensor, dtype: torch.dtype) -> tuple[Any, ...]:
        return tensor.shape, dtype, *sample_of(local(tensor)).to(dtype).tolist()

    shapes, dtypes = Counter(param.shape for param in params), {param.dtype for param in params}
    pairs = [(param, weight) for param, weight in zip(params, weights) if shapes[param.shape] > 1]
    changed = [pair for pair in pairs if mark(pair[1], pair[0].dtype) != mark(pair[0], pair[0].dtype)]
    owners = {mark(param, param.dtype): param for param, _ in changed}
    sources = {
        id(param): (param, owners[key])
        for param, weight in changed
        for key in (mark(weight, dtype) for dtype in dtypes if dtype.is_complex == weight.is_complex())
        if key in owners
    }
    for param, source in sources.values():
        if id(source) in sources:
            raise ValueError(
                f"The weight for {name_of(context.optimizer, param)} is the value of "
                f"{name_of(context.optimizer, source)}, so the list is not in the param groups' order. Pass "
                "a state dict and its model instead"
            )
