"""`muon_groups`: gather the routed parameters into param groups."""

import statistics
import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn

from .keys import LAYOUT_KEYS
from .layouts import STACK, Keys
from .routing import Entry, Overrides, route
from .table import pattern_of


def muon_groups(
    model: nn.Module, adamw: Mapping[str, Any] | None = None, overrides: Overrides | None = None
) -> list[dict[str, Any]]:
    """Return param groups with which one `Muon` optimizer trains the whole model.

    Muon gets the weights of hidden linear layers, attention projections, convolutions and stacked experts,
    GPT-2's `Conv1D` and LoRA's factors included. AdamW gets embeddings, heads, whatever is tied to those or
    adapts them, depthwise filters, vectors, matrices with one row or column, and anything unknown. Frozen
    parameters are left out. `explain_muon_groups` shows each choice with its reason.

    Args:
        model: the model, after any sharding. It may be wrapped by DDP, FSDP2, `torch.compile` or peft.
        adamw: keys for every AdamW group, such as `{"lr": 3e-4, "state_bits": 8}`. Vectors get no weight
            decay unless this sets `weight_decay`.
        overrides: maps patterns to group keys, such as `{"*.router.*": {"use_muon": False}}`. A pattern is
            matched as by `fnmatch` against whole names of parameters, with or without what DDP,
            `torch.compile` and checkpointing add to those. Where several match, their keys add up and the
            later pattern wins. Giving `flatten`, `transposed` or `split_sizes` to a parameter of unknown
            layout moves it to Muon.

    Returns:
        Plain dicts, Muon's first, and none empty. Each has `params`, `param_names`, `use_muon`, and any
        further keys that its parameters need. You may add keys of your own.

    Raises:
        ValueError: for a key that no group would read, for a pattern that matches no trainable parameter,
            or if FSDP1 or DeepSpeed's ZeRO holds the parameters.

    Example:
        >>> optimizer = Muon(muon_groups(model, adamw={"betas": (0.9, 0.95)}), adjust_lr_fn="match_rms_adamw")
    """
    entries = route(model, adamw, overrides)
    groups: dict[tuple, dict[str, Any]] = {}
    for entry in sorted(entries, key=lambda entry: not entry.uses_muon):
        if (kind := _kind(entry)) not in groups:
            keys = _muon_keys(entry) if entry.uses_muon else _adamw_keys(entry, adamw or {})
            groups[kind] = {"params": [], "param_names": [], **keys}
        groups[kind]["params"].append(entry.param)
        groups[kind]["param_names"].append(entry.name)
    _warn_of_what_muon_misses(entries)
    return list(groups.values())


def _kind(entry: Entry) -> tuple:
    """Groups are told apart by where their keys come from, since a value may be a tensor or a list.

    A checkpoint loads only into the same groups, so a change here strands the runs of earlier releases.
    """
    if not entry.uses_muon:
        return "adamw", entry.param.ndim < 2, *entry.patterns
    keys = entry.layout_keys
    if entry.layout and entry.layout.description == STACK:
        keys = {key: value for key, value in keys.items() if key not in entry.overridden}
    return "muon", tuple(keys.items()), *entry.patterns


def _muon_keys(entry: Entry) -> Keys:
    return {"use_muon": True, **entry.layout_keys, **entry.overridden}


def _adamw_keys(entry: Entry, adamw: Mapping[str, Any]) -> Keys:
    no_decay = {"weight_decay": 0.0} if entry.param.ndim < 2 else {}
    overridden = {key: value for key, value in entry.overridden.items() if key not in LAYOUT_KEYS}
    return {"use_muon": False, **no_decay, **adamw, **overridden}


def _warn_of_what_muon_misses(entries: list[Entry]) -> None:
    muon_sizes = [entry.param.numel() for entry in entries if entry.uses_muon]
    # Routers and learned positions are unknown too, but are usually smaller than a typical hidden matrix.
    large = statistics.median(muon_sizes) if muon_sizes else 0
    undecided = [entry for entry in entries if not entry.uses_muon and "use_muon" not in entry.overridden]
    missed = [entry for entry in undecided if entry.lacks_only_a_layout and entry.param.numel() >= large]
    if missed:
        shapes = {pattern_of(entry): tuple(entry.param.shape) for entry in missed}
        listed = ", ".join(f"{pattern!r} of shape {shape}" for pattern, shape in shapes.items())
        warnings.warn(
            f"muon_groups gives these large parameters to AdamW, because their layout is unknown: {listed}. "
            "To use Muon, map them in overrides to {'flatten': False} for a stack of matrices such as "
            "experts, to {'flatten': True} for a convolution, or to {'use_muon': True} for one matrix. Add "
            "'transposed': True if they are stored inputs by outputs. {'use_muon': False} keeps AdamW and "
            "ends this warning.",
            stacklevel=3,
        )
    elif len(undecided) == len(entries):
        warnings.warn("muon_groups found no hidden matrix to train, so AdamW gets everything.", stacklevel=3)
