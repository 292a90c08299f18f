"""Join the checkpoints of several optimizers into a checkpoint for one optimizer with all their groups."""

from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

from .._options import GROUP_OPTIONS, OPTIONS, left_open
from .gaps import Gaps
from .parsing import Group, reading
from .record import Record
from .saved_options import options_of_run
from .torch_optim import rule_of


class Converted(NamedTuple):
    """A checkpoint in torch's layout, taken apart."""

    groups: list[Group]
    extras: dict[str, Any]  # Its entries beside `state` and `param_groups`.
    record: Record | None
    gaps: Gaps


def join(parts: list[Converted], notes: list[str]) -> Converted:
    """The result takes over the parts' dicts and tensors."""
    if not parts:
        raise ValueError("Expected an optimizer's state_dict(), not a list that is empty")
    groups: list[Group] = []
    extras: dict[str, Any] = {}
    counts, gaps = dict[Any, Any](), Gaps({}, [])
    numbers, taken_ids = count(), set[Any]()
    for index, part in enumerate(parts):
        new_ids = _new_ids(part.groups, numbers)
        if repeated := taken_ids.intersection(new_ids.values()):
            raise ValueError(f"Cannot join checkpoint {index}: an earlier one has {min(repeated)!r} too")
        if repeated := extras.keys() & part.extras.keys():
            key = repeated.pop()
            raise ValueError(f"Cannot join checkpoint {index}: an earlier one has the entry {key!r} too")
        taken_ids.update(new_ids.values())
        for options, states in part.groups:
            options["params"] = [new_ids[old] for old in options["params"]]
            groups.append(Group(options, _renumbered(states, new_ids)))
        extras |= part.extras
        counts |= _renumbered(part.record.counts, new_ids) if part.record else {}
        gaps.stand_ins.update(_renumbered(part.gaps.stand_ins, new_ids))
        gaps.disputed.extend(part.gaps.disputed)
    _mark_rules(groups, notes)

    records = [part.record for part in parts if part.record]
    if not records:
        return Converted(groups, extras, None, gaps)
    shared, disputed = _join_options(parts, notes)
    record = Record(shared, counts, any(record.blank_momentum for record in records))
    return Converted(groups, extras, record, gaps._replace(disputed=sorted({*gaps.disputed, *disputed})))


def _new_ids(groups: list[Group], numbers: Iterator[int]) -> dict[Any, Any]:
    """Every optimizer numbers its parameters from 0, whereas torch.distributed.checkpoint names them."""
    old_ids = dict.fromkeys(saved_id for group in groups for saved_id in group.options["params"])
    return {old: old if isinstance(old, str) else next(numbers) for old in old_ids}


def _renumbered(by_id: dict[Any, Any], new_ids: dict[Any, Any]) -> dict[Any, Any]:
    return {new_ids[old]: value for old, value in by_id.items() if old in new_ids}


def _mark_rules(groups: list[Group], notes: list[str]) -> None:
    rules = [rule_of(group.options) for group in groups]
    if "SGD" in rules and len(set(rules)) > 1:
        raise ValueError("Cannot join SGD's param groups with Adam's or Muon's: no optimizer steps both")
    for (options, _), rule in zip(groups, rules):
        if rule == "Adam" and "Muon" in rules:
            if options["weight_decay"] and options.keys().isdisjoint(["decoupled_weight_decay", "use_muon"]):
                notes.append(
                    "Beside Muon's groups, Adam's weight decay is taken to be decoupled, unless the new "
                    'optimizer\'s group has "decoupled_weight_decay": False.'
                )
            options["use_muon"] = False


def _join_options(parts: list[Converted], notes: list[str]) -> tuple[dict[str, Any], list[str]]:
    """The options that the runs share, and those that the new optimizer must state. Groups get the rest."""
    runs = []
    for index, part in enumerate(parts):
        with reading(f"Cannot join checkpoint {index}"):
            run, keys_by_group = options_of_run(part.groups, part.record)
        runs.append(run)
        for group, keys in zip(part.groups, keys_by_group):
            group.options.update({name: keys[name] for name in GROUP_OPTIONS if name in keys})

    shared, disputed = {}, []
    for name, option in OPTIONS.items():
        if not option.saved or all(name not in run for run in runs):
            continue
        values = [run.get(name, option.default) for run in runs]
        # A run without a record may have an average whose decay nobody knows.
        if len(set(values)) == 1 and (not option.by_group or all(name in run for run in runs)):
            shared[name] = values[0]
        elif option.only_for:
            raise ValueError(f"Cannot join runs that differ in {name}: one optimizer has one formula")
        elif not option.by_group:
            disputed.append(name)

    for part, run in zip(parts, runs):
        own = {name: run[name] for name in GROUP_OPTIONS if name in run and name not in shared}
        for group in part.groups:
            group.options.update(left_open(own, by=group.options))
    if len(parts) > 1 and shared.get("max_grad_norm") is not None:
        notes.append("max_grad_norm now limits the norm of all the gradients together.")
    return shared, disputed
