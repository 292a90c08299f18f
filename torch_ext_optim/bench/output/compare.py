"""Ratios between contenders, and the verdict on a case."""

from collections.abc import Mapping
from typing import Any

from ..timing.contenders import is_ours

Record = Mapping[str, Any]


def _time(case: Record, name: str | None, clock: str) -> float | None:
    """None for one that is missing, or gave a wrong result."""
    result = case["results"].get(name)
    return result.get(clock) if result and result["right"] is not False else None


def best_rival(case: Record, name: str, clock: str = "wall_ms") -> str | None:
    """The fastest that is not ours, gave the right result, and computes the same thing as `name`."""
    results = case["results"]
    rivals = [
        rival
        for rival, result in results.items()
        if name in results
        and not is_ours(rival)
        and result["differs"] == results[name]["differs"]
        and _time(case, rival, clock)
    ]
    return min(rivals, key=lambda rival: results[rival][clock], default=None)


def speed_up(case: Record, name: str, over: str | None = None, clock: str = "wall_ms") -> float | None:
    """Over its best rival, unless another is named."""
    mine, theirs = _time(case, name, clock), _time(case, over or best_rival(case, name, clock), clock)
    return theirs / mine if mine and theirs else None


def gb_per_s(case: Record, name: str, clock: str = "wall_ms") -> float | None:
    time = _time(case, name, clock)
    traffic = time and case["results"][name].get("bytes", case.get("bytes"))
    return traffic / time / 1e6 if time and traffic else None


def share_of_copy(case: Record, name: str, machine: Record, clock: str = "wall_ms") -> float | None:
    rate = gb_per_s(case, name, clock)
    return rate and rate / machine["copy_gb_per_s"]


def _against(case: Record, name: str, rival: str) -> str:
    mine, theirs = case["results"][name], case["results"][rival]
    ratio = theirs["wall_ms"] / mine["wall_ms"]
    words = f"{name} is {ratio:.2f}x as fast" if ratio >= 1 else f"{name} takes {1 / ratio:.2f}x as long"
    if abs(mine["wall_ms"] - theirs["wall_ms"]) <= max(mine["spread_ms"], theirs["spread_ms"]):
        words += " (within the spread)"
    if mine.get("peak_bytes") and theirs.get("peak_bytes"):
        words += f" in {mine['peak_bytes'] / theirs['peak_bytes']:.0%} of the memory"
    return words


def verdict(case: Record) -> str:
    """One line. For each thing computed it judges our first row, and our fastest if that is another."""
    results = case["results"]
    by_rival: dict[str, list[str]] = {}
    for name in filter(is_ours, results):
        if rival := best_rival(case, name):
            by_rival.setdefault(rival, []).append(name)
    clauses = []
    for rival, names in by_rival.items():
        judged = dict.fromkeys([names[0], min(names, key=lambda name: results[name]["wall_ms"])])
        kind = f" with {results[rival]['differs']}" if results[rival]["differs"] else ""
        comparisons = ", and ".join(_against(case, name, rival) for name in judged)
        clauses.append(f"against {rival}, the best rival{kind}, {comparisons}")
    return f"Verdict: {'; '.join(clauses) or 'no rival here computes the same thing as ours'}."
