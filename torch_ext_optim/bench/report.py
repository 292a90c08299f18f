"""Results as text."""

from collections.abc import Mapping, Sequence
from typing import Any

Record = Mapping[str, Any]

MODE_TITLES = {
    "fp32": "fp32",
    "bf16": "bf16",
    "clip": "fp32, clip + step",
    "master": "bf16, master weights",
    "changing": "fp32, changing gradient addresses",
}
_HEADINGS = (
    "", "wall ms", "spread", "speed-up", "GB/s", "of copy", "host ms", "device ms",
    "launches", "first ms", "extra MB", "state B", "",
)  # fmt: skip


def machine_line(machine: Record) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    threads = f", {machine['threads']} threads" if machine["device_type"] == "cpu" else ""
    return f"{machine['device']}{threads}; copy bandwidth {machine['copy_gb_per_s']:,} GB/s; {versions}"


def gb_per_s(case: Record, name: str) -> float:
    return case["bytes"] / case["results"][name]["wall_ms"] / 1e6


def speed_up(case: Record, name: str, over: str) -> float | None:
    """None if either is missing or gave a wrong result."""
    results = case["results"]
    if not all(key in results and results[key]["right"] for key in (name, over)):
        return None
    return results[over]["wall_ms"] / results[name]["wall_ms"]


def remark(result: Record) -> str:
    return result["differs"] or {True: "", False: "WRONG RESULT", None: "result not checked"}[result["right"]]


def number(value: float | None, pattern: str = "{:.3g}") -> str:
    return (
        "-"
        if value is None
        else f"{value:,.0f}"
        if value >= 1000 and pattern == "{:.3g}"
        else pattern.format(value)
    )


def case_rows(case: Record, copy_gb_per_s: float) -> list[Sequence[str]]:
    """Headings, then a row for each contender. The speed-up is over torch's default."""
    rows: list[Sequence[str]] = [_HEADINGS]
    for name, result in case["results"].items():
        extra = result["extra_bytes"]
        row = (
            name,
            number(result["wall_ms"]),
            f"{result['spread_ms'] / result['wall_ms']:.0%}",
            number(speed_up(case, name, "torch default"), "{:.2f}x"),
            number(gb_per_s(case, name)),
            f"{gb_per_s(case, name) / copy_gb_per_s:.0%}",
            *(number(result[key]) for key in ("host_ms", "device_ms", "launches", "first_step_ms")),
            number(None if extra is None else extra / 1e6, "{:.1f}"),
            number(result["state_bytes_per_element"]),
            remark(result),
        )
        rows.append(row)
    return rows


def case_title(case: Record) -> str:
    size = f"{case['elements']:,} parameters in {case['tensors']:,} tensors"
    return f"{case['workload']} ({size}), {case['optimizer']}, {MODE_TITLES[case['mode']]}"


def left_out_lines(results: Record) -> list[str]:
    reasons = {(name, why): None for case in results["cases"] for name, why in case["left_out"].items()}
    return [f"Left out: {name}, because {why}" for name, why in reasons]


def as_text(results: Record) -> str:
    lines = []
    for case in results["cases"]:
        rows = case_rows(case, results["machine"]["copy_gb_per_s"])
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines += ["", case_title(case)]
        for name, *figures, note in rows:
            lines.append(
                "  ".join(["", name.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), note]).rstrip()
            )
    legend = (
        "Wall time is a median, and its spread the interquartile range. The speed-up is over torch's default."
    )
    if any("WRONG RESULT" in line for line in lines):
        legend += "\nWRONG RESULT: it disagreed with fp64, as some releases' fused bf16 SGD does on a CPU."
    return "\n".join([*lines, "", legend, *left_out_lines(results)])
