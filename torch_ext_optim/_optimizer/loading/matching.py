"""Find out which of a checkpoint's parameters is which of the optimizer's."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..._convert.parsing import Group
from ..._state.slots import State

OLD_MUON_GROUPS = 'If muon_groups made them in version 0.4, see "Resuming a Muon run of 0.4" in CHANGELOG.md'


def lists_by_name(saved_groups: list[Group]) -> bool:
    """Only `torch.distributed.checkpoint` gives names in place of numbers."""
    return any(isinstance(saved_id, str) for group in saved_groups for saved_id in group.options["params"])


def in_live_order(saved_groups: list[Group], groups: list[State], unlisted: dict[Any, Any]) -> list[Group]:
    """The saved groups, listing their parameters as the live groups do. Raises if they cannot."""
    _check_sizes(saved_groups, groups)
    if lists_by_name(saved_groups):  # That loader has put them in order, but not their `param_names`.
        saved_groups = [
            _with(saved, live, saved.options["params"]) for saved, live in zip(saved_groups, groups)
        ]
    else:
        saved_groups = _ordered_by_name(saved_groups, groups)
    owners: dict[Any, Tensor] = {}
    for number, (saved, live) in enumerate(zip(saved_groups, groups)):
        for saved_id, param in zip(saved.options["params"], live["params"]):
            if owners.setdefault(saved_id, param) is not param:
                raise ValueError(f"Cannot load param group {number}: parameter {saved_id} is listed twice")
    for key, state in unlisted.items():  # Other keys than ids hold the user's own state, as torch allows.
        if str(key).isdigit() and not (isinstance(state, Mapping) and not state):
            raise ValueError(f"Cannot load state for parameter {key}: no param group lists it")
    return saved_groups


def _check_sizes(saved_groups: list[Group], groups: list[State]) -> None:
    hint = f". {OLD_MUON_GROUPS}" if any("use_muon" in group for group in groups) else ""
    # The first two messages start as torch's do, for code that matches on them.
    if len(saved_groups) != len(groups):
        raise ValueError(
            "loaded state dict has a different number of parameter groups: "
            f"{len(saved_groups)}, where the optimizer has {len(groups)}{hint}"
        )
    for number, ((saved, _), live) in enumerate(zip(saved_groups, groups)):
        if len(saved["params"]) != len(live["params"]):
            raise ValueError(
                "loaded state dict contains a parameter group that doesn't match the size of optimizer's "
                f"group: group {number} has {len(saved['params'])} parameters, not {len(live['params'])}"
                f"{hint}"
            )
        if not live["params"] and saved.keys() == {"params"}:
            raise ValueError(
                f"Cannot load param group {number}: it is empty, and has lost its hyperparameters. "
                "torch.distributed.checkpoint drops those of an empty group, unless that group is the last. "
                "Build the optimizer without the empty group, or with that group last."
            )


def _ordered_by_name(saved_groups: list[Group], groups: list[State]) -> list[Group]:
    """As in torch, state goes by position, unless the parameters' names show that this would be wrong."""
    saved_names, live_names = [_names(saved.options) for saved in saved_groups], list(map(_names, groups))
    all_saved = {name for names in saved_names for name in names}
    all_live = {name for names in live_names for name in names}
    ordered = []
    for number, (saved, live) in enumerate(zip(saved_groups, groups)):
        olds, news = saved_names[number], live_names[number]
        misplaced = [(old, new) for old, new in zip(olds, news) if old != new]
        misplaced = [(old, new) for old, new in misplaced if old in all_live or new in all_saved]
        if not misplaced:
            ordered.append(saved)
            continue
        ids = dict(zip(olds, saved.options["params"]))
        if len(ids) < len(olds) or ids.keys() != set(news):
            hint = f". {OLD_MUON_GROUPS}" if "use_muon" in live else ""
            raise ValueError(
                f"Cannot load param group {number}: it lists {misplaced[0][0]} where this optimizer has "
                f"{misplaced[0][1]}, and the names do not pair up. Build the param groups as the saved run "
                f"did. To load by position, delete the checkpoint's param_names{hint}"
            )
        ordered.append(_with(saved, live, [ids[name] for name in news]))
    return ordered


def _names(group: State) -> list[str]:
    """Empty unless each parameter has a name. ZeroRedundancyOptimizer cuts the parameters, not the names."""
    names = group.get("param_names")
    is_parallel = isinstance(names, list | tuple) and len(names) == len(group["params"])
    return list(map(_without_wrappers, group["param_names"])) if is_parallel else []


def _without_wrappers(name: Any) -> str:
    wrappers = ("module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
    return ".".join(part for part in str(name).split(".") if part not in wrappers)


def _with(saved: Group, live: State, saved_ids: list[Any]) -> Group:
    """The saved group with these parameters, and with the live group's names if that has any."""
    names = {"param_names": live["param_names"]} if "param_names" in live else {}
    return saved._replace(options=saved.options | names | {"params": saved_ids})
