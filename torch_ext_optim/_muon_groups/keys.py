"""The keys that a param group of `Muon` reads. torch would carry any other key along without a word."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any

from .._options import GROUP_OPTIONS, options_of
from .._rules.muon import MuonRule, uses_muon

LAYOUT_KEYS = MuonRule.layout_keys
_MUON_KEYS = ("momentum", "nesterov", "ns_coefficients", "ns_steps", "adjust_lr_fn", *LAYOUT_KEYS)
_ADAMW_KEYS = ("betas", "amsgrad", "decoupled_weight_decay")
# torch's schedulers want these in the groups, when they are made with a `last_epoch`.
_SCHEDULER_KEYS = ("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr")
_FLAGS = ("maximize", "foreach", "fused", "capturable", "differentiable")
_SHARED_KEYS = ("lr", "weight_decay", "eps", *_FLAGS, *GROUP_OPTIONS, *_SCHEDULER_KEYS)


def is_read_by(key: str, muon: bool) -> bool:
    """Whether a known key means anything to a Muon group, or else to an AdamW group."""
    return key not in (_ADAMW_KEYS if muon else _MUON_KEYS)


def check_adamw(keys: Mapping[str, Any]) -> None:
    _check_group_keys("adamw", keys, (*_SHARED_KEYS, *_ADAMW_KEYS))


def check_override(pattern: str, keys: Mapping[str, Any]) -> None:
    if not isinstance(pattern, str):
        raise TypeError(f"A pattern in overrides must be a string, not {pattern!r}")
    _check_group_keys(f"overrides[{pattern!r}]", keys, (*_SHARED_KEYS, *_ADAMW_KEYS, *_MUON_KEYS, "use_muon"))
    uses_muon(keys)  # Refuses a value such as "false".


def _check_group_keys(source: str, keys: Mapping[str, Any], known: Collection[str]) -> None:
    if not isinstance(keys, Mapping):
        raise TypeError(f"{source} must be a dict of group keys, but is {keys!r:.80}")
    for key in keys:
        if key in known:
            continue
        if key in ("params", "param_names", "use_muon"):
            raise ValueError(f"{source} cannot set {key!r}")
        if key in _MUON_KEYS:
            raise ValueError(f"{source} cannot set {key!r}, which only Muon's groups read")
        if key in options_of("Muon"):
            raise ValueError(f"{source} cannot set {key!r}, which applies to the whole optimizer")
        raise ValueError(
            f"{source} has the unknown key {key!r}. The nearest real key is {nearest(key, known)!r}. To "
            "carry a key of your own, add it to the groups that muon_groups returns."
        )


def nearest(name: Any, known: Collection[str]) -> str:
    spelling = str(name).lower()
    if spelling == "learning_rate":  # Trainers call it so, and its letters are nearer to other keys.
        return "lr"
    return difflib.get_close_matches(spelling, known, n=1, cutoff=0)[0]
