"""Notice a load by `ZeroRedundancyOptimizer`, and hold it to the same rules as any other.

That wrapper never calls our `load_state_dict`. It replaces each parameter's state dict, and copies every key
of the saved groups into ours. Those keys include the saved run's arguments, which it keeps in every group.
"""

from collections import defaultdict
from functools import partial
from typing import Any

from torch.optim import Optimizer

from ..._options import OPTIONS
from ..context import Context
from ..core import WrapperRecord
from . import checkpoint


def remember(context: Context) -> None:
    """Call when we have changed the state or the groups ourselves."""
    core, optimizer = context.core, context.optimizer
    if core.given.under_zero:
        group_keys = list(map(_option_keys, optimizer.param_groups))
        core.wrapper = WrapperRecord(list(map(id, optimizer.state.values())), group_keys)


def remember_new_group(context: Context) -> None:
    """The new group is the last. Any load that waits to be followed still does."""
    core = context.core
    if core.given.under_zero:
        core.wrapper = core.wrapper or WrapperRecord([], [])
        core.wrapper.group_keys.append(_option_keys(context.optimizer.param_groups[-1]))


def follow_load(context: Context) -> None:
    """If the state was replaced since `remember`, load the optimizer's contents into its former self."""
    optimizer, record = context.optimizer, context.core.wrapper
    if not record or not _was_loaded(optimizer, record):
        return
    loaded_groups, loaded_state = optimizer.param_groups, optimizer.state
    state_dict = _as_checkpoint(optimizer)
    optimizer.state, context.core.given_out = defaultdict(dict), None
    optimizer.param_groups = [
        {key: value for key, value in group.items() if key not in OPTIONS} | keys
        for group, keys in zip(loaded_groups, record.group_keys)
    ]
    try:
        checkpoint.load(context, state_dict, partial(Optimizer.load_state_dict, optimizer))
    except BaseException:  # The next step must meet the same refusal.
        optimizer.param_groups, optimizer.state = loaded_groups, loaded_state
        raise
    # The wrapper copies our keys back after the step. Without a key here, it would keep the saved value.
    for group, loaded in zip(optimizer.param_groups, loaded_groups):
        for name in _option_keys(loaded):
            group.setdefault(name, getattr(context.options, name))
    remember(context)


def _was_loaded(optimizer: Optimizer, record: WrapperRecord) -> bool:
    if len(optimizer.param_groups) != len(record.group_keys):
        return False
    if record.state_ids != list(map(id, optimizer.state.values())):
        return True
    # With no state to replace, as under plain SGD, only a key that no edit may write can show a load.
    pairs = zip(optimizer.param_groups, record.group_keys) if not optimizer.state else ()
    return any(
        name in group and group[name] != keys.get(name, option.default) and not option.by_group
        for group, keys in pairs
        for name, option in OPTIONS.items()
    )


def _option_keys(group: dict[str, Any]) -> dict[str, Any]:
    return {name: group[name] for name in OPTIONS if name in group}


def _as_checkpoint(optimizer: Optimizer) -> dict[str, Any]:
    numbers: dict[int, int] = {}
    groups = [
        group | {"params": [numbers.setdefault(id(param), len(numbers)) for param in group["params"]]}
        for group in optimizer.param_groups
    ]
    state = {numbers.get(id(key), key): value for key, value in optimizer.state.items()}
    return {"state": state, "param_groups": groups}
