"""Results as pictures. Needs matplotlib."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .report import MODE_TITLES, Record, number, remark
from .suites import COUNT_SWEEP, SIZE_SWEEP

_OURS, _THEIRS = "#0b6bcb", "#9aa4af"


def draw_bars(cases: Sequence[Record], device: str, path: Path) -> None:
    """A panel for each case, with the fastest contender on top."""
    columns = min(len(cases), 2 if len(cases) == 4 else 5)
    rows = -(-len(cases) // columns)
    height = 0.9 + 0.2 * max(len(case["results"]) for case in cases)
    figure = Figure(figsize=(4 * columns, height * rows + 0.3), layout="constrained")
    figure.suptitle(f"Milliseconds a step on {device} (shorter is faster)")
    for index, case in enumerate(cases, 1):
        axes = figure.add_subplot(rows, columns, index)
        results = sorted(case["results"].items(), key=lambda item: -item[1]["wall_ms"])
        times = [result["wall_ms"] for _, result in results]
        names = [f"{name} (wrong)" if remark(result) == "WRONG RESULT" else name for name, result in results]
        # A few very slow bars would flatten the rest, so they run off the edge.
        limit = min(times[0], 8 * times[-1])
        colours = [_OURS if name.startswith("ours") else _THEIRS for name in names]
        bars = axes.barh(names, [min(time, limit) for time in times], color=colours)
        axes.bar_label(
            bars, [("» " if time > limit else "") + number(time) for time in times], padding=3, fontsize=8
        )
        axes.set(xlim=(0, 1.18 * limit), xticks=[])
        axes.set_title(f"{case['workload']}: {case['optimizer']}, {MODE_TITLES[case['mode']]}", fontsize=10)
        axes.tick_params(labelsize=8, length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    _save(figure, path)


def draw_sweeps(cases: Sequence[Record], device: str, path: Path) -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    figure.suptitle(f"{cases[0]['optimizer']} on {device}")
    by_workload = {case["workload"]: case for case in cases}
    panels = [
        (COUNT_SWEEP, "tensors", "tensors of 256 elements"),
        (SIZE_SWEEP, "elements", "parameters, in 100 tensors"),
    ]
    for axes, (workloads, key, label) in zip(figure.subplots(1, 2), panels):
        points = [by_workload[workload] for workload in workloads if workload in by_workload]
        for name in cases[0]["results"]:
            times = [point["results"][name]["wall_ms"] for point in points]
            axes.loglog(
                [point[key] for point in points],
                times,
                "o-" if name.startswith("ours") else ".--",
                label=name,
            )
        axes.set(xlabel=label, ylabel="ms a step")
    axes.legend(fontsize=8)
    _save(figure, path)


def _save(figure: Any, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
