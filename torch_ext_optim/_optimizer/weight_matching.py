"""Match the weights that a user gets or sets with the optimizer's parameters: by name, or by position."""

import copy
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from itertools import product
from typing import Any, NamedTuple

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


class Matched(NamedTuple):
    by_param_id: dict[int, Tensor]
    rest: dict[str, Any]  # A state dict's buffers, and the parameters that the optimizer does not hold.


def match(context: Context, weights: Weights, model: nn.Module | None) -> Matched:
    """Raises unless every weight fits."""
    if isinstance(weights, Mapping) and model is not None:
        return _match_by_name(context, weights, model)
    if isinstance(weights, Mapping) or model is not None:
        raise TypeError("Pass either a state dict and its model, or only a list in the param groups' order")
    params, given = all_params(context.optimizer), list(weights)
    if len(given) != len(params):
        raise ValueError(f"Got {len(given)} weights for {len(params)} parameters")
    for name, param, weight in zip(param_names(context.optimizer), params, given):
        _check(name, weight, param)
    _refuse_swaps(context, params, given)
    return Matched(dict(zip(map(id, params), given)), {})


def _match_by_name(context: Context, weights: Mapping[str, Any], model: nn.Module) -> Matched:
    entries, ours = _entries_of(context, model), set(map(id, all_params(context.optimizer)))
    missing, extra = entries.keys() - weights.keys(), weights.keys() - entries.keys()
    if faults := [f"{verb} {min(keys)!r}" for verb, keys in (("lacks", missing), ("has", extra)) if keys]:
        raise ValueError(f"The state dict does not fit the model's: it {' and '.join(faults)}")
    matched = Matched({}, copy.copy(entries))  # The copy keeps the modules' versions, which loading reads.
    for name, entry in entries.items():
        if isinstance(entry, Tensor) and not name.endswith("_extra_state"):
            _check(name, weights[name], entry, placed_alike=id(entry) in ours)
        matched.rest[name] = weights[name]
        if id(entry) in ours:
            matched.by_param_id[id(entry)] = matched.rest.pop(name)
    return matched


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

    The sign is a weight that rounds to another parameter's present value, while that parameter gets yet
    another's value too. So copying one layer into another passes, and so does setting new values.
    """
    shapes = Counter(param.shape for param in params)
    changed = [
        (param, weight)
        for param, weight in zip(params, weights)
        if shapes[param.shape] > 1 and _fingerprint(weight, param.dtype) != _fingerprint(param, param.dtype)
    ]
    owners = {_fingerprint(param, param.dtype): param for param, _ in changed}
    dtypes = {param.dtype for param, _ in changed}
    sources: dict[Tensor, Tensor] = {}  # For a parameter, the one whose value it would get.
    for (param, weight), dtype in product(changed, dtypes):
        if dtype.is_complex == weight.is_complex() and (key := _fingerprint(weight, dtype)) in owners:
            sources[param] = owners[key]
    for param, source in sources.items():
        if source in sources:
            raise ValueError(
                f"The weight for {name_of(context.optimizer, param)} is the value of "
                f"{name_of(context.optimizer, source)}, so the list is not in the param groups' order. Pass "
                "a state dict and its model instead"
            )


def _fingerprint(tensor: Tensor, dtype: torch.dtype) -> Hashable:
    """The same for tensors that are equal once they are rounded to `dtype`."""
    return tensor.shape, dtype, *sample_of(local(tensor)).to(dtype).tolist()
