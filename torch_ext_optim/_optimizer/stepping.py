"""What comes before and after the driver's work, for `step()` and for `step_in_backward()` alike."""

from collections.abc import Iterator
from contextlib import contextmanager

from .._rules.base import is_zero
from .._step.request import GroupSnapshot
from . import formats, master_weights, misuse
from .context import Context
from .group_keys import check_run_flags
from .loading import wrappers
from .requests import all_params


def begin(context: Context) -> GroupSnapshot:
    """Read the param groups, and bring the state into line with them. Call it with the driver's lock."""
    core = context.core
    if core.wrapper:
        wrappers.follow_load(context)
    groups = context.read_groups()
    if formats.groups_have_changed(context, groups):
        for group in context.optimizer.param_groups:
            check_run_flags(group, context.options)
        misuse.check_options_can_act(context)
        formats.follow_groups(context, groups)
    if core.blank_momentum:
        master_weights.drop_blank_momentum(context)
    return groups


def announce_refusal(context: Context) -> None:
    """Call if this rank has refused the step before the driver's work. Muon's ranks wait to hear of that."""
    if context.family == "Muon":
        context.core.driver.announce_refusal(all_params(context.optimizer))


@contextmanager
def announcing_refusals(context: Context) -> Iterator[None]:
    """`announce_refusal` for any error in a `with` statement. That would be too slow for a plain `step()`."""
    try:
        yield
    except Exception:
        announce_refusal(context)
        raise


def end(context: Context, groups: GroupSnapshot) -> None:
    """Note what a later load must know of this step."""
    core = context.core
    core.given_out, core.has_stepped = None, True
    if core.is_untrained:
        core.is_untrained = all(is_zero(hyper.lr) for hyper in groups.hypers)
    if core.wrapper:
        wrappers.remember(context)
