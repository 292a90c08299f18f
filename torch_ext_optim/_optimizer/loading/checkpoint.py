"""A load: our checks and conversions, around torch's own loader."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ..._convert import groups_to_load
from ..._convert.gaps import Gaps, gaps_of
from ..._convert.parsing import check_is_dict, reading, split_groups
from ..._convert.record import Record, record_of
from ..._options import Options
from ..._rules.base import Rule, read_scalar
from ..._state.completion import apply_changes
from ..._state.slots import COUNT, State
from .. import formats
from ..choices import Choices
from ..context import Context, read_formats, storage_at_rest
from ..group_keys import check_group
from ..requests import param_names
from . import distributed, matching, resuming, states


class _Accepted(NamedTuple):
    """A checkpoint that fits, in two parts, because torch's loader would cast our tensors."""

    for_torch: dict[str, Any]  # The param groups, and any state that is the user's own.
    states: list[tuple[Tensor, State]]  # The rest of each parameter's state, converted.
    choices: Choices
    blank_momentum: bool
    had_shard_group: bool


def load(context: Context, state_dict: Any, torchs_loader: Callable[[Any], None]) -> None:
    check_is_dict(state_dict)
    record, gaps = record_of(state_dict), gaps_of(state_dict)  # torch's loader copies the dict without them.
    gaps.check_are_stated(context.core.choices.stated)
    accepted: list[_Accepted] = []

    def before(_: Any, state_dict: dict[str, Any]) -> dict[str, Any]:
        accepted.append(_accept(context, state_dict, record, gaps))
        return accepted[0].for_torch

    def after(_: Any) -> None:
        _install(context, accepted[0])

    # Our hooks run last before the load and first after it, so the user's hooks see whole checkpoints.
    with (
        context.core.driver.lock,
        context.optimizer.register_load_state_dict_pre_hook(before),
        context.optimizer.register_load_state_dict_post_hook(after, prepend=True),
    ):
        torchs_loader(state_dict)


def _accept(context: Context, state_dict: Mapping[str, Any], record: Record | None, gaps: Gaps) -> _Accepted:
    """Raises ValueError, naming the place, if the checkpoint is malformed or does not fit.

    Nothing is changed, in the checkpoint or in the optimizer.
    """
    optimizer = context.optimizer
    saved_groups, unlisted = split_groups(state_dict)
    saved_groups = groups_to_load(saved_groups, gaps, optimizer.param_groups)
    saved_groups = matching.in_live_order(saved_groups, optimizer.param_groups, unlisted)
    # `torch.distributed.checkpoint` drops the record, and makes the state first.
    is_distributed = not record and matching.lists_by_name(saved_groups) and bool(optimizer.state)
    if is_distributed:
        distributed.settle(context, saved_groups)
    elif record and context.core.given_out is not None:
        distributed.settle_in_place(context, saved_groups)
    # Accelerate's `prepare` saves and reloads the state, and drops the record on the way.
    was_just_saved = not record and not is_distributed and context.core.given_out is not None
    is_reload = was_just_saved and states.equal_the_live_ones(context, saved_groups)
    choices, groups = resuming.resolve(
        context, saved_groups, record, keeps_options=is_distributed or is_reload
    )
    options, names = choices.in_force(), iter(param_names(optimizer))

    users_states, own_states = {}, []
    for number, (saved, group, live) in enumerate(zip(saved_groups, groups, optimizer.param_groups)):
        with reading(f"Cannot load param group {number}"):
            rule = _checked_rule(context, group, live, options)
        group_formats, _ = read_formats(group, options)
        for saved_id, param, name in zip(group["params"], live["params"], names):
            state, live_state = saved.states.get(saved_id, {}), optimizer.state.get(param, {})
            storage = storage_at_rest(rule, param, group_formats)
            with reading(f"Cannot load the state of {name}"):
                states.check_is_whole(state, rule, has_record=record is not None)
                if record and saved_id in record.counts and storage.saves_count:
                    state = {COUNT: record.counts[saved_id], **state}
                elif is_reload and storage.hides_count and COUNT in live_state:
                    state = {COUNT: live_state[COUNT], **state}
                own, users = states.converted(state, live_state, param, storage, group_formats, live)
            if own:
                own_states.append((param, own))
            if own or users or saved_id in state_dict["state"]:
                # torch's Adam insists on a count. It gets a stand-in that is no tensor, because its loader
                # searches all the param groups for each tensor, which is quadratic.
                users_states[saved_id] = {COUNT: 0, **users} if COUNT in own else users

    for_torch = {**state_dict, "state": users_states | unlisted, "param_groups": groups}
    if record:
        return _Accepted(for_torch, own_states, choices, record.blank_momentum, record.had_shard_group)
    core = context.core
    had_shard_group = (is_reload or is_distributed) and core.had_shard_group
    return _Accepted(for_torch, own_states, choices, is_reload and core.blank_momentum, had_shard_group)


def _install(context: Context, accepted: _Accepted) -> None:
    """Add our part, once torch's loader has replaced the rest. Nothing here can fail."""
    for param, own in accepted.states:
        apply_changes(context.optimizer.state[param], own)
    context.choose(accepted.choices)
    formats.record_as_they_are(context)
    core = context.core
    core.blank_momentum, core.given_out = accepted.blank_momentum, None
    core.had_shard_group = accepted.had_shard_group
    core.is_untrained = core.is_untrained and not accepted.states


def _checked_rule(context: Context, group: State, live: State, options: Options) -> Rule:
    """Also gives `group` the live values of those keys that a checkpoint may lack."""
    if not isinstance(group.get("param_names", ()), list | tuple):
        raise ValueError("param_names is not a list")
    live_rule, _ = context.read_rule(live, options)
    for key in live.keys() & live_rule.optional_in_checkpoints:
        group.setdefault(key, live[key])
    try:
        rule, _ = context.read_rule(group, options)
    except KeyError as missing:
        raise ValueError(
            f"it lacks {missing}, so it is another optimizer's, or torch.distributed.checkpoint has loaded "
            "it from a run with other param groups"
        ) from None
    if rule.name != live_rule.name:
        raise ValueError(
            f"it was stepped by the {rule.name} rule, and this optimizer's group uses the {live_rule.name} "
            f"rule. Build the groups with the saved run's use_muon. {matching.OLD_MUON_GROUPS}"
        )
    check_group(group, options, context.read_rule)
    _check_hyperparameters(group, live, context.optimizer.defaults)
    return rule


def _check_hyperparameters(group: State, live: State, defaults: State) -> None:
    """Refuse what the constructor would. As in torch, a group that the program itself made may have it."""
    for key in ("lr", "eps", "weight_decay", "momentum"):
        if key not in defaults or key not in group:
            continue
        saved, present = (float(read_scalar(key, each[key])) for each in (group, live))
        # A schedule can end just below zero, as a linear OneCycleLR's does.
        may_be_negative = present < 0 or (key == "lr" and "initial_lr" in group)
        if not (saved >= 0 or (saved < 0 and may_be_negative)):
            raise ValueError(f"{key} must be a number that is not negative, not {saved}")
    if "dampening" in defaults and _dampens_nesterov(group) and not _dampens_nesterov(live):
        raise ValueError("Nesterov momentum requires zero dampening")


def _dampens_nesterov(group: State) -> bool:
    return bool(group["nesterov"] and group["dampening"])
