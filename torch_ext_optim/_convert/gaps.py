"""What a converted checkpoint leaves to the optimizer that loads it.

Where torch can do without a group key, a reader just leaves the key out. Other gaps are listed in the state
dict's `_metadata`. They are kept apart from the record, because without a record the state's keys give the
formats.
"""

from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from .._rules.base import read_scalar
from .parsing import Group, State

_KEY = "torch_ext_optim.gaps"


class Gaps(NamedTuple):
    # The group values that are there only because torch needs a number. They go by parameter's id, so that
    # the user may split the groups.
    stand_ins: dict[Any, dict[str, float]]
    disputed: list[str]  # The options in which joined runs differed, and which no param group can set.

    def filled(self, groups: list[Group], live_groups: list[State]) -> list[Group]:
        """The groups with the live values for their stand-ins, except any that the user has overwritten."""
        groups = list(groups)
        for number, ((options, states), live) in enumerate(zip(groups, live_groups)):
            stand_ins = self.stand_ins.get(next(iter(options["params"]), None), {})
            for key, value in stand_ins.items():
                if key in options and read_scalar(key, options[key]) == value:
                    options = options | {key: float(live[key])}
            groups[number] = Group(options, states)
        return groups

    def check_are_stated(self, stated: Collection[str]) -> None:
        if unstated := [name for name in self.disputed if name not in stated]:
            raise ValueError(
                f"Cannot load this checkpoint: the runs that it joins differed in {' and '.join(unstated)}. "
                "Pass the constructor the value that is to hold for all the parameters"
            )


def stand_ins_among(groups: list[Group], ambiguous_keys: Collection[str]) -> dict[Any, dict[str, float]]:
    stand_ins: dict[Any, dict[str, float]] = {}
    for options, _ in groups:
        if values := {key: options[key] for key in ambiguous_keys if options[key]}:
            stand_ins |= dict.fromkeys(options["params"], values)
    return stand_ins


def with_gaps(state_dict: dict[str, Any], gaps: Gaps) -> dict[str, Any]:
    if not any(gaps):
        return state_dict
    marked: Any = OrderedDict(state_dict)
    marked._metadata = getattr(state_dict, "_metadata", {}) | {_KEY: gaps._asdict()}
    return marked


def gaps_of(state_dict: Mapping[str, Any]) -> Gaps:
    fields = getattr(state_dict, "_metadata", {}).get(_KEY, Gaps({}, [])._asdict())
    try:
        stand_ins, disputed = Gaps(**fields)
        return Gaps({saved_id: dict(values) for saved_id, values in stand_ins.items()}, list(disputed))
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"The checkpoint's _metadata is damaged, or from a later version: {error}") from None
