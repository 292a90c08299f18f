"""What every reader is given, and the parts of `torch.optim`'s layout that it returns."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

State = dict[str, Any]


class Unconvertible(Exception):
    """The catcher knows the library and the param group."""


class Group(NamedTuple):
    options: dict[str, Any]  # The saved param group, with its `params`.
    states: dict[Any, State]  # By the entries of `params`. Some have none.

    @property
    def state_keys(self) -> set[str]:
        return {key for state in self.states.values() for key in state}

    @property
    def has_torch_options(self) -> bool:
        """Loading keeps unknown group keys, so another library's keys alone do not show who saved them."""
        return "maximize" in self.options

    def check_state_keys(self, known: Collection[str]) -> None:
        """Unknown state is likely to be that of another algorithm."""
        unknown = self.state_keys.difference(known)
        if unknown:
            raise Unconvertible(f"its state has {sorted(map(str, unknown))}, which Adam and SGD do not")


class Reader(NamedTuple):
    library: str
    recognises: Callable[[Group], bool]  # Never raises, and reads no tensor's values.
    # Returns new tensors, and adds a sentence to the list for each thing that it cannot carry over.
    read: Callable[[Group, list[str]], Group]
    # Whether a group's state means just what it would in torch's layout.
    loads_as_it_is: Callable[[Group], bool] = lambda group: False


def by_saved_id(states: Mapping[Any, Any], saved_ids: Iterable[Any]) -> dict[Any, Any]:
    """A trip through JSON turns the keys into strings."""
    ids = {str(saved_id): saved_id for saved_id in saved_ids}
    return {ids.get(key, key) if isinstance(key, str) else key: state for key, state in states.items()}


def split_groups(state_dict: Any) -> list[Group]:
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"Expected an optimizer's state_dict(), not a {type(state_dict).__name__}")
    states, groups = state_dict.get("state"), state_dict.get("param_groups")
    if not isinstance(states, Mapping) or not isinstance(groups, list | tuple):
        raise ValueError(
            "Cannot convert this checkpoint: its layout is unknown. An optimizer's has a dict 'state' and "
            f"a list 'param_groups', and this has the keys {list(state_dict)[:10]}"
        )
    for number, group in enumerate(groups):
        if not isinstance(group, Mapping) or not isinstance(group.get("params"), list | tuple):
            raise ValueError(f"Cannot convert param group {number}: it has no list 'params'")
    listed = {key for group in groups for key in group["params"]}
    states = by_saved_id(states, listed)
    for key, state in states.items():
        if key not in listed:
            raise ValueError(f"Cannot convert the state under {key!r}: no param group lists it")
        if not isinstance(state, Mapping):
            raise ValueError(f"Cannot convert the state under {key!r}: it is a {type(state).__name__}")
    return [
        Group(dict(group), {key: dict(states[key]) for key in group["params"] if states.get(key)})
        for group in groups
    ]


def adam_options(
    saved: Mapping[str, Any], dropped: Collection[str], *, decoupled: bool, amsgrad: bool = False
) -> dict[str, Any]:
    beta1, beta2 = saved["betas"]
    return {
        **_common_options(saved, dropped),
        "betas": (float(beta1), float(beta2)),
        "eps": float(saved["eps"]),
        "amsgrad": amsgrad,
        "capturable": False,
        "decoupled_weight_decay": decoupled,  # Loading into AdamW makes it True.
    }


def sgd_options(
    saved: Mapping[str, Any], dropped: Collection[str], *, momentum: float, dampening: float
) -> dict[str, Any]:
    return {
        **_common_options(saved, dropped),
        "momentum": float(momentum),
        "dampening": float(dampening),
        "nesterov": False,
    }


def _common_options(saved: Mapping[str, Any], dropped: Collection[str]) -> dict[str, Any]:
    """Keeps the keys that are not the library's own, such as a scheduler's and `param_names`."""
    options = {key: value for key, value in saved.items() if key not in dropped}
    # torch's foreach step refuses a tensor lr.
    options.update(lr=float(saved["lr"]), weight_decay=float(saved["weight_decay"]))
    if "initial_lr" in options:
        options["initial_lr"] = float(options["initial_lr"])
    return {**options, "maximize": False, "foreach": None, "differentiable": False, "fused": None}


def adam_state(step: Any, exp_avg: Tensor, exp_avg_sq: Tensor) -> State:
    count = torch.tensor(float(step), dtype=torch.float32, device="cpu")
    return {"step": count, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}


def note_unsaved_decay(group: Group, notes: list[str], decoupled_with: str) -> None:
    if group.options["weight_decay"]:
        notes.append(
            "The checkpoint does not say whether weight decay was decoupled. "
            f"Load it into AdamW if the run used {decoupled_with}, and into Adam if not."
        )
