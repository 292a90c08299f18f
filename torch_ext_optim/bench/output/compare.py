"""Ratios between contenders, and whether a ratio shows a real difference."""

import statistics
from collections.abc import Mapping
from typing import Any

from ..timing.contenders import PLAIN_BF16, is_ours

Record = Mapping[str, Any]
# Any smaller difference is a tie, however steady the turns were. Where tensors lie in memory also moves
# a step's time, and that stays the same for a whole run.
_LEAST_DIFFERENCE = 0.05
# Beyond this much noise, "no difference was seen" no longer means "they are about equal".
TOO_NOISY = 0.25
# Where processes disagree, it is a tie only if their median is this near to equal.
_NEARLY_EQUAL = 0.1
# The share of its time that the benchmark may spend waiting for a core.
_TOO_MUCH_WAITING = 0.1
TIE, UNCLEAR = "tie", "unclear"


def figure(case: Record, name: str | None, key: str) -> Any:
    """None for a contender that is missing, or gave a wrong result."""
    result = case["results"].get(name)
    return result.get(key) if result and result["right"] is not False else None


def fastest_other(case: Record, differs: str | None, clock: str = "wall_ms") -> str | None:
    """Among those that are not ours, gave the right result, and compute what `differs` names."""
    results = case["results"]
    others = [
        name
        for name, result in results.items()
        if not is_ours(name) and result["differs"] == differs and figure(case, name, clock)
    ]
    return min(others, key=lambda name: results[name][clock], default=None)


def best_rival(case: Record, name: str, clock: str = "wall_ms") -> str | None:
    """The fastest that is not ours, gave the right result, and computes the same thing as `name`."""
    return fastest_other(case, case["results"][name]["differs"], clock) if name in case["results"] else None


def baseline(case: Record, name: str) -> str | None:
    """The fastest rival's plain step in this row's dtype, in a table whose rows compute different things."""
    if case["mode"] not in ("training", "low-memory"):
        return None
    is_bf16 = case["results"][name]["differs"] is not None  # True of every low-memory row, and of no other.
    return fastest_other(case, PLAIN_BF16 if is_bf16 else None)


def share_of_baseline(case: Record, name: str, key: str) -> float | None:
    mine, theirs = figure(case, name, key), figure(case, baseline(case, name), key)
    return mine / theirs if mine and theirs else None


def times_by_process(result: Record, clock: str = "wall_ms") -> list[float]:
    """A row's time in each process. A run of one process records no list."""
    return result.get(f"{clock}_by_process", [result[clock]])


def speed_ups_by_process(
    case: Record, name: str, over: str | None = None, clock: str = "wall_ms"
) -> list[float]:
    """How many times as fast `name` was as its best rival, or as the contender `over`, in each process."""

    def times(contender: str | None) -> list[float]:
        return times_by_process(case["results"][contender], clock) if figure(case, contender, clock) else []

    rival = over or best_rival(case, name, clock)
    return [theirs / mine for mine, theirs in zip(times(name), times(rival))]


def speed_up(case: Record, name: str, over: str | None = None, clock: str = "wall_ms") -> float | None:
    """The median of `speed_ups_by_process`."""
    ratios = speed_ups_by_process(case, name, over, clock)
    return statistics.median(ratios) if ratios else None


def noise_between(case: Record, name: str, rival: str) -> float:
    return max(case["results"][name]["noise"], case["results"][rival]["noise"])


def was_busy(case: Record) -> bool:
    """Threads that share their cores can slow one row severalfold, and steadily, so that no noise shows."""
    return case["waiting_share"] > _TOO_MUCH_WAITING


def _all_differ(ratios: list[float], margin: float) -> bool:
    return min(ratios) > 1 + margin or max(ratios) < 1 / (1 + margin)


def doubt(case: Record, name: str, over: str | None = None) -> str | None:
    """TIE or UNCLEAR if no difference in wall time can be claimed, and otherwise None.

    In one process a difference must exceed the noise. Over several, every process must show it: a gain
    by a margin, and a loss by any amount.
    """
    rival = over or best_rival(case, name)
    ratios = speed_ups_by_process(case, name, rival)
    if rival is None or not ratios:
        return None
    if was_busy(case):
        return UNCLEAR
    if len(ratios) > 1 and max(ratios) < 1:
        return None
    pair_noise = noise_between(case, name, rival)
    margin = _LEAST_DIFFERENCE if len(ratios) > 1 else max(_LEAST_DIFFERENCE, pair_noise)
    if _all_differ(ratios, margin):
        return None
    processes_disagree = len(ratios) > 1 and _all_differ([statistics.median(ratios)], _NEARLY_EQUAL)
    return UNCLEAR if processes_disagree or pair_noise > TOO_NOISY else TIE


def gb_per_s(case: Record, name: str, clock: str = "wall_ms") -> float | None:
    time = figure(case, name, clock)
    traffic = time and case["results"][name].get("bytes", case.get("bytes"))
    return traffic / time / 1e6 if time and traffic else None


def share_of_copy(case: Record, name: str, machine: Record, clock: str = "wall_ms") -> float | None:
    rate = gb_per_s(case, name, clock)
    return rate and rate / machine["copy_gb_per_s"]


def share_of_floor(case: Record, name: str) -> float | None:
    """The time of the memory pass, or of Muon's products at their measured rate, over the step's time."""
    floor = figure(case, name, "floor_ms")
    return floor / case["results"][name]["wall_ms"] if floor else None
