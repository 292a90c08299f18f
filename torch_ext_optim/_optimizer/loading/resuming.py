"""Decide the options after a load: what the program states wins, and the checkpoint gives the rest."""

from itertools import chain, repeat
from typing import Any

from ..._convert.parsing import Group, reading
from ..._convert.record import Record
from ..._convert.saved_options import options_of_run
from ..._options import GROUP_OPTIONS, OPTIONS, left_open
from ..._state.slots import AVERAGE, State
from ..choices import Choices
from ..context import Context
from ..group_keys import RUN_FLAGS


def resolve(
    context: Context, saved_groups: list[Group], record: Record | None, keeps_options: bool
) -> tuple[Choices, list[State]]:
    """The optimizer's choices after the load, and the keys of each param group."""
    choices, live_groups = context.core.choices, context.optimizer.param_groups
    if keeps_options:
        pairs = zip(saved_groups, live_groups)
        return choices, [_with_stated_keys(saved, live, _layout_keys(context, live)) for saved, live in pairs]

    with reading("Cannot load the saved run's options"):
        saved_options, saved_keys = options_of_run(saved_groups, record)
    loaded = {name: value for name, value in saved_options.items() if _is_usable(context, name, value)}
    # An argument that is just as it was in the saved run says nothing against that run's group keys.
    unchanged = saved_options.items() if record else ()
    new_arguments = {name: value for name, value in choices.stated.items() if (name, value) not in unchanged}

    groups, loaded_keys = [], []
    earlier_keys = chain(choices.loaded_keys, repeat(State()))
    for saved, keys, live, earlier in zip(saved_groups, saved_keys, live_groups, earlier_keys):
        stated = {key: value for key, value in live.items() if key not in earlier or earlier[key] != value}
        layout_keys = _layout_keys(context, live)
        offered = {key: keys[key] for key in GROUP_OPTIONS if key in keys}
        offered |= {key: saved.options[key] for key in layout_keys if key in saved.options}
        offered = left_open(offered, by=new_arguments)
        loaded_keys.append(left_open(offered, by=stated))
        groups.append(_with_stated_keys(saved, stated, layout_keys) | loaded_keys[-1])

    resumed = Choices(choices.stated, loaded, loaded_keys)
    if "ema_decay" not in resumed.merged():
        _refuse_averages_without_decay(saved_groups, groups)
    return resumed, groups


def _with_stated_keys(saved: Group, stated: State, layout_keys: tuple[str, ...]) -> State:
    """The saved group, but with each of our keys as the program has stated it, or else without that key."""
    ours = {*OPTIONS, *RUN_FLAGS, *layout_keys}
    kept = {key: value for key, value in saved.options.items() if key in stated or key not in ours}
    return kept | {key: value for key, value in stated.items() if key in ours}


def _refuse_averages_without_decay(saved_groups: list[Group], groups: list[State]) -> None:
    for number, (saved, group) in enumerate(zip(saved_groups, groups)):
        if AVERAGE in saved.state_keys and "ema_decay" not in group:
            raise ValueError(
                f"Cannot load param group {number}: it has a weight average ({AVERAGE}) whose decay was not "
                "saved. Pass the run's ema_decay to the constructor, or ema_decay=None to drop the average"
            )


def _layout_keys(context: Context, live: State) -> tuple[str, ...]:
    return context.read_rule(live, context.options)[0].layout_keys


def _is_usable(context: Context, name: str, value: Any) -> bool:
    """Whether to take over a saved option. Raises if the run needs an option that this class lacks."""
    option = OPTIONS[name]
    if option.only_for in (None, context.family):
        return option.saved
    if value != option.default:
        raise ValueError(
            f"Cannot load a run with {name}={value}, which belongs to another optimizer: {option.only_for}"
        )
    return False
