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
from ..misuse import in_process_group
from . import checkpoint


def add_group(context: Context, group: dict[str, Any]) -> None:
    """Begin to watch a new optimizer. A wrapper that has no argument to copy gives no sign of itself."""
    core = context.core
    if len(context.optimizer.param_groups) == 1 and in_process_group():
        core.wrapper = WrapperRecord([], [])
    if core.wrapper:
        core.wrapper.group_keys.append(_option_keys(group))


def remember(context: Context) -> None:
    """Call when we have changed the state. The watch goes on only if every group holds the arguments."""
    core, optimizer = context.core, context.optimizer
    core.wrapper = None
    if in_process_group():
        group_keys, arguments = list(map(_option_keys, optimizer.param_groups)), core.choices.stated.keys()
        if all(keys and arguments - {"shard_group"} <= keys.keys() for keys in group_keys):
            core.wrapper = WrapperRecord(list(map(id, optimizer.state.values())), group_keys)


def follow_load(context: Context) -> None:
    """If the state was replaced since `remember`, load the optimizer's contents into its former self."""
    optimizer, record = context.optimizer, context.core.wrapper
    if not record or record.state_ids == list(map(id, optimizer.state.values())):
        return
    loaded_groups, loaded_state = optimizer.param_groups, optimizer.state
    if not any(map(_option_keys, loaded_groups)) or len(loaded_groups) != len(record.group_keys):
        return
    state_dict = _as_checkpoint(optimizer)
    optimizer.state = defaultdict(dict)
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
