"""Decide for each parameter between Muon and AdamW. In doubt, AdamW is the harmless side."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from .._rules.base import TensorMismatch
from .._rules.muon import refuse_flat_shard
from .heads import EMBEDDINGS, find_heads
from .keys import LAYOUT_KEYS, check_adamw, check_override, is_read_by
from .layouts import Keys, Layout, is_bias_of_a_stack, is_depthwise, layout_of
from .modules import Place, places_in
from .patterns import NameIndex

Overrides = Mapping[str, Mapping[str, Any]]


@dataclass
class Entry:
    """A trainable parameter, and what the model and the overrides say about it."""

    param: nn.Parameter
    name: str  # As in `model.named_parameters()`.
    plain_name: str  # Without the names that wrappers add.
    layout: Layout | None
    spellings: list[str] = field(default_factory=list)  # All that a pattern may match. Tying adds more.
    adamw_reason: str | None = None  # Why it goes to AdamW, whatever its layout.
    patterns: list[str] = field(default_factory=list)
    overridden: Keys = field(default_factory=dict)

    @property
    def lacks_only_a_layout(self) -> bool:
        return self.layout is None and self.adamw_reason is None

    @property
    def layout_keys(self) -> Keys:
        """What the model says, before any override."""
        return self.layout.keys if self.layout else {}

    @property
    def uses_muon(self) -> bool:
        if "use_muon" in self.overridden:
            return bool(self.overridden["use_muon"])
        if self.lacks_only_a_layout:
            return any(key in self.overridden for key in LAYOUT_KEYS)
        return self.adamw_reason is None


def route(model: nn.Module, adamw: Mapping[str, Any] | None, overrides: Overrides | None) -> list[Entry]:
    """Check the arguments of `muon_groups`, and return an entry for each trainable parameter, in order."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"muon_groups needs the model itself, to see its layers, not {type(model).__name__}")
    if adamw is not None:
        check_adamw(adamw)
    if not isinstance(overrides, Mapping | None):
        raise TypeError(f"overrides must map patterns to group keys, but is a {type(overrides).__name__}")
    for pattern, keys in (overrides or {}).items():
        check_override(pattern, keys)
    for name, param in model.named_parameters():
        _refuse_if_not_whole(name, param)

    entries = _trainable_entries(places_in(model))
    if not entries:
        raise ValueError("The model has no trainable parameters")
    if overrides:
        _override(entries, overrides)
    return entries


def _refuse_if_not_whole(name: str, param: nn.Parameter) -> None:
    if nn.parameter.is_lazy(param):
        raise ValueError(f"{name} has no shape yet. Run the model once before calling muon_groups.")
    try:
        refuse_flat_shard(param)
    except TensorMismatch as mismatch:
        raise ValueError(f"Muon cannot take {name}: {mismatch}") from None


def _trainable_entries(places: list[Place]) -> list[Entry]:
    outer_reasons = _parameters_of_outer_layers(places)
    entries: dict[nn.Parameter, Entry] = {}
    for place in places:
        for name, param in place.module.named_parameters(recurse=False, remove_duplicate=False):
            if not param.requires_grad:
                continue
            spellings = [".".join((*path, name)) for path in place.spellings()]
            layout = layout_of(place.module, name, param)
            entry = entries.setdefault(param, Entry(param, spellings[0], spellings[-1], layout))
            entry.spellings += spellings
            # Modules that share a parameter may read it differently.
            if layout is None or layout.keys != entry.layout_keys:
                entry.layout = None
            entry.adamw_reason = entry.adamw_reason or _adamw_reason(
                place, name, param, layout, outer_reasons
            )
    return list(entries.values())


def _parameters_of_outer_layers(places: list[Place]) -> dict[nn.Parameter, str]:
    """The parameters of the heads and the embeddings, and of peft's adapters on those."""
    reasons = find_heads(places)
    reasons |= {place.module: "embedding" for place in places if isinstance(place.module, EMBEDDINGS)}
    for place in places:
        if place.peft_wrapper is not None and place.module in reasons:
            reasons.setdefault(place.peft_wrapper, reasons[place.module])
    return {param: reason for module, reason in reasons.items() for param in module.parameters()}


def _adamw_reason(
    place: Place, name: str, param: nn.Parameter, layout: Layout | None, outer: dict[nn.Parameter, str]
) -> str | None:
    if param.ndim < 2:
        return "vector"
    if param in outer:
        return outer[param]
    if param.is_complex():
        return "complex"
    if is_depthwise(place.module):
        return "depthwise filters"
    if place.adapts_experts:
        return "adapter of several experts"
    if is_bias_of_a_stack(place.module, name, param):
        return "biases of a stack"
    if layout is not None and layout.has_one_row_or_column(param):
        return "one row or column"
    return None


def _override(entries: list[Entry], overrides: Overrides) -> None:
    index = NameIndex([entry.spellings for entry in entries])
    matches = {pattern: [entries[number] for number in index.matching(pattern)] for pattern in overrides}
    for pattern, matched in matches.items():
        if not matched:
            raise ValueError(
                f"The pattern {pattern!r} in overrides matches no trainable parameter. A pattern must match "
                f"a whole name, such as {entries[len(entries) // 2].plain_name!r}, and * stands for any text."
            )
        keys = dict(overrides[pattern])
        for entry in matched:
            entry.patterns.append(pattern)
            entry.overridden.update(keys)
    for pattern, matched in matches.items():  # Only now is each parameter's rule settled.
        for key in overrides[pattern]:
            _refuse_if_unread(pattern, key, matched)


def _refuse_if_unread(pattern: str, key: str, matched: list[Entry]) -> None:
    if any(is_read_by(key, entry.uses_muon) for entry in matched):
        return
    if key in LAYOUT_KEYS and any("use_muon" in entry.overridden for entry in matched):
        return  # The layout is still true of a parameter that another override has taken from Muon.
    raise ValueError(
        f"overrides[{pattern!r}] gives {key!r} only to parameters such as {matched[0].plain_name}, which go "
        f"to {'Muon' if matched[0].uses_muon else 'AdamW'}, where that key means nothing. Remove the key, or "
        f"set 'use_muon': {not matched[0].uses_muon}."
    )
