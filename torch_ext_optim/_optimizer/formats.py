"""Follow edits of the param groups: when a group's formats change, convert the state of its parameters."""

from collections.abc import Iterator
from contextlib import suppress

from torch import Tensor

from .._backends import graph_capture
from .._options import Formats
from .._rules.base import Rule, TensorMismatch
from .._state.completion import apply_changes
from .._state.conversion import format_changes
from .._state.slots import storage_for
from .._step.request import GroupSnapshot
from .._torch_private import ops_are_intercepted
from .context import Context
from .requests import all_params


def groups_have_changed(context: Context, groups: GroupSnapshot) -> bool:
    """Whether the groups differ from the last step's in more than their hyperparameters."""
    record = context.core.formats
    if groups.setups != record.setups or groups.sizes != record.sizes:
        return True
    return record.param_ids is not None and record.param_ids != list(map(id, all_params(context.optimizer)))


def follow_groups(context: Context, groups: GroupSnapshot) -> None:
    """`follow_changes` before a step, which also notes the groups for `groups_have_changed`."""
    record = context.core.formats
    record.setups, record.sizes = groups.setups if follow_changes(context) else None, groups.sizes
    are_mixed = len({setup.formats for setup in groups.setups}) > 1
    record.param_ids = list(map(id, all_params(context.optimizer))) if are_mixed else None


def follow_changes(context: Context) -> bool:
    """Bring every parameter's state to its group's present formats. Returns whether all of it is there."""
    record, states, is_done = context.core.formats, context.optimizer.state, True
    present: dict[int, Formats] = {}
    with context.core.driver.lock:
        groups = list(_readable_groups(context))
        for number, params, rule, formats in groups:
            groups_old = record.by_group[number] if number < len(record.by_group) else formats
            for param in params:
                old = record.by_param_id.setdefault(id(param), groups_old)
                if old == formats or not states.get(param) or _convert(context, param, rule, old, formats):
                    # Recorded at once, since an interrupt may come before the next parameter.
                    present[id(param)] = record.by_param_id[id(param)] = formats
                else:
                    is_done = False
        if is_done and len(groups) == len(context.optimizer.param_groups):
            record.by_param_id, record.by_group = present, [formats for *_, formats in groups]
    return is_done


def record_as_they_are(context: Context) -> None:
    """Call when all the state has been replaced by state in the groups' present formats."""
    record = context.core.formats
    record.by_param_id, record.by_group, record.setups = {}, [], None
    follow_changes(context)


def _readable_groups(context: Context) -> Iterator[tuple[int, list[Tensor], Rule, Formats]]:
    for number, group in enumerate(context.optimizer.param_groups):
        with suppress(TypeError, ValueError):  # A step refuses such a group, but it can still be saved.
            yield number, group["params"], *context.rule_and_formats(group)


def _convert(context: Context, param: Tensor, rule: Rule, old: Formats, new: Formats) -> bool:
    """Convert one parameter's state. Returns whether that was possible."""
    if graph_capture.capturing_device():
        raise graph_capture.refusal("every replay would convert the state to its group's new formats")
    if ops_are_intercepted():  # On fake tensors, a converted tensor would hold no values.
        return False
    state = context.optimizer.state[param]
    try:
        changes = format_changes(state, param, storage_for(rule, param.dtype, new), old, new)
    except TensorMismatch:  # The parameter's next step will refuse it too, and name the cause.
        return False
    apply_changes(state, changes)
    return True
