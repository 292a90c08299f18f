"""`explain_muon_groups`: the routing as a table."""

import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from .keys import LAYOUT_KEYS
from .routing import Entry, Overrides, route


def explain_muon_groups(
    model: nn.Module, adamw: Mapping[str, Any] | None = None, overrides: Overrides | None = None
) -> str:
    """A table of what `muon_groups` does with the same arguments. The model may be on the meta device.

    Each row has a pattern of names, with its rule, its layout, its share of the trainable parameters and the
    reason. Numbered layers share a row, and so do all the vectors that no override names.

    Example:
        >>> print(explain_muon_groups(model))
    """
    entries = route(model, adamw, overrides)
    total = sum(entry.param.numel() for entry in entries) or 1
    alike: dict[tuple[str, str, str, str], list[Entry]] = {}
    for entry in sorted(entries, key=lambda entry: (not entry.uses_muon, entry.param.ndim < 2)):
        pattern = "(vectors)" if entry.param.ndim < 2 and not entry.patterns else pattern_of(entry)
        rule = "Muon" if entry.uses_muon else "AdamW"
        alike.setdefault((pattern, rule, _layout(entry), _reason(entry)), []).append(entry)

    rows = [("Parameters", "Rule", "Layout", "Share", "Reason")]
    for (pattern, rule, layout, reason), members in alike.items():
        names = members[0].plain_name if len(members) == 1 else pattern
        rows.append((names, rule, layout, f"{_size(members) / total:6.1%}", reason))
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    muon_size = _size([entry for entry in entries if entry.uses_muon])
    return "\n".join(
        [*lines, f"Muon gets {muon_size / total:.1%} of {_size(entries):,} trainable parameters."]
    )


def pattern_of(entry: Entry) -> str:
    """A pattern that stands for the same parameter of every layer."""
    return re.sub(r"(?<![^.])\d+(?=\.)", "*", entry.plain_name)


def _size(entries: list[Entry]) -> int:
    return sum(entry.param.numel() for entry in entries)


def _layout(entry: Entry) -> str:
    if not entry.uses_muon:
        return "-"
    keys = entry.layout_keys | {key: entry.overridden[key] for key in LAYOUT_KEYS if key in entry.overridden}
    words = [{True: "flattened", False: "stack"}.get(keys.get("flatten"), "matrix")]  # type: ignore[arg-type]
    if keys.get("transposed"):
        words.append("transposed")
    if keys.get("split_sizes"):
        words.append(f"{len(keys['split_sizes'])} blocks")
    return ", ".join(words)


def _reason(entry: Entry) -> str:
    reason = entry.adamw_reason or (entry.layout.description if entry.layout else "unknown layout")
    if any(key in entry.overridden for key in ("use_muon", *LAYOUT_KEYS)):
        return f"{reason}, overridden"
    return reason
