"""The last step's gradient norm for each parameter, by name and over all of its shards."""

import math
from collections import Counter, defaultdict
from typing import Any

import torch

from .._tensors.rank_sum import own_meshes
from .._tensors.sharding import sharding_of, sum_over_groups
from .._torch_private import is_sharded_by_fsdp1
from .context import Context
from .requests import all_params, param_names


def norms_by_name(context: Context) -> dict[str, float]:
    optimizer, driver = context.optimizer, context.core.driver
    if not context.options.needs_norm:
        raise RuntimeError(
            "grad_norms() needs max_grad_norm or skip_nonfinite. To measure without clipping, pass "
            "max_grad_norm=math.inf"
        )
    with driver.lock:
        measurement = driver.monitor.last_measurement()
        if measurement is None:
            return {}
        by_position = measurement.squared_norms()
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    if sizes[: len(measurement.group_sizes)] != measurement.group_sizes:
        raise RuntimeError("grad_norms() cannot name the last step's parameters: the groups have changed")
    names = _distinct(param_names(optimizer))
    squares = {names[position]: square for position, square in by_position.items()}
    _add_other_shards(context, names, squares)
    return {name: math.sqrt(squares[name]) for name in names if name in squares}


def _distinct(names: list[str]) -> list[str]:
    """Two modules' `named_parameters()` can give one name twice."""
    uses = Counter(names)
    return [name if uses[name] == 1 else f"{name} (parameter {index})" for index, name in enumerate(names)]


def _add_other_shards(context: Context, names: list[str], squares: dict[str, float]) -> None:
    copies_by_mesh: dict[Any, dict[str, int]] = defaultdict(dict)
    flat_shards = {}
    for name, param in zip(names, all_params(context.optimizer)):
        if sharding := sharding_of(param):
            copies_by_mesh[sharding.mesh][name] = sharding.copies
            if sharding.mesh.get_coordinate() is None:
                squares.pop(name, None)
        elif is_sharded_by_fsdp1(param):
            flat_shards[name] = 1
    for mesh in own_meshes(copies_by_mesh):
        _sum_by_name(squares, copies_by_mesh[mesh], mesh.get_all_groups())
    if flat_shards and context.options.shard_group is not None:
        _sum_by_name(squares, flat_shards, [context.options.shard_group])


def _sum_by_name(squares: dict[str, float], copies: dict[str, int], groups: list[Any]) -> None:
    """Sum the entries of `squares` that `copies` names. Some ranks may have had no gradient for them."""
    names = sorted(copies)  # Ranks may list their parameters in different orders.
    own = [(squares.get(name, 0.0) / copies[name], name in squares) for name in names]
    totals = sum_over_groups(torch.tensor(own, dtype=torch.float64, device="cpu"), groups).tolist()
    squares.update((name, total) for name, (total, has_grad) in zip(names, totals) if has_grad)
