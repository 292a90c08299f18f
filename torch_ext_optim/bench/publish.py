"""Remake the documents' tables and charts from the JSON files in docs/results. Run it in a checkout.

A table stands between `<!-- table: NAME -->` and `<!-- end -->` in README.md or a page of docs/.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from . import report
from .report import Record, number, speed_up

Results = dict[str, Any]  # By file name.

_HEADLINE_WORKLOADS = ("gpt2", "resnet50", "lora", "tiny")
_TITLES = {
    "gpt2": "GPT-2",
    "resnet50": "ResNet-50",
    "lora": "LoRA",
    "tiny": "1,000 tiny",
    "llama": "Llama 1.1B",
}


def load_results(root: Path) -> Results:
    return {
        path.stem: json.loads(path.read_text()) for path in sorted((root / "docs" / "results").glob("*.json"))
    }


def _markdown(rows: Iterable[Sequence[Any]], machine: Record | None = None) -> str:
    headings, *body = rows
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (headings, ["---"] * len(headings), *body)]
    return "\n".join(lines) + (f"\n\n{report.machine_line(machine)}." if machine else "")


def _grid(run: Record, cell: Callable[[Record], str], machine: bool = False) -> str:
    """A row for each optimizer and mode, and a column for each workload."""
    workloads = list(dict.fromkeys(case["workload"] for case in run["cases"]))
    rows: dict[str, dict[str, str]] = {}
    for case in run["cases"]:
        rows.setdefault(f"{case['optimizer']}, {report.MODE_TITLES[case['mode']]}", {})[case["workload"]] = (
            cell(case)
        )
    body = [[title, *(cells.get(workload, "-") for workload in workloads)] for title, cells in rows.items()]
    return _markdown(
        [["", *map(_TITLES.get, workloads, workloads)], *body], run["machine"] if machine else None
    )


def _ratio(case: Record, name: str, over: str, digits: int = 2) -> str:
    ratio = speed_up(case, name, over)
    return "torch is wrong" if ratio is None else f"{ratio:.{digits}f}×"  # noqa: RUF001


def _gpu_speed_ups(results: Results) -> str:
    run = results["gpu-core"]

    def cell(case: Record) -> str:
        return f"{_ratio(case, 'ours', 'torch fused')} ({number(case['results']['ours']['wall_ms'])})"

    return _grid(run, cell, machine=True)


def _gpu_bandwidth(results: Results) -> str:
    run = results["gpu-core"]
    large = [case for case in run["cases"] if case["elements"] >= 1e8 and case["mode"] != "changing"]
    copy = run["machine"]["copy_gb_per_s"]

    def cell(case: Record) -> str:
        ours = case["results"]["ours"]
        return " / ".join(f"{case['bytes'] / ours[key] / 1e6 / copy:.0%}" for key in ("device_ms", "wall_ms"))

    return _grid({"cases": large}, cell)


def _gpu_costs(results: Results) -> str:
    keys = ("host_ms", "device_ms", "launches", "first_step_ms")
    rows = [["AdamW", "", "host ms", "device ms", "launches", "first step ms", "extra MB", "state bytes"]]
    for case in results["gpu-core"]["cases"]:
        if case["optimizer"] == "AdamW" and (case["mode"] == "fp32" or case["workload"] == "gpt2"):
            for name, title in (
                ("ours", f"{_TITLES[case['workload']]}, {report.MODE_TITLES[case['mode']]}"),
                ("torch fused", ""),
            ):
                result = case["results"][name]
                memory = f"{result['extra_bytes'] / 1e6:.1f}", number(result["state_bytes_per_element"])
                rows.append([title, name, *(number(result[key]) for key in keys), *memory])
    return _markdown(rows)


def _contenders(run: Record) -> str:
    """Milliseconds a step, a row for each contender. Device time follows in brackets."""
    cases = run["cases"]

    def cell(result: Record | None) -> str:
        device = f" ({number(result['device_ms'])})" if result and result["device_ms"] else ""
        return number(result["wall_ms"] if result else None) + device

    rows = [["ms a step", *(_TITLES.get(case["workload"], case["workload"]) for case in cases), ""]]
    for name in dict.fromkeys(name for case in cases for name in case["results"]):
        found = [case["results"].get(name) for case in cases]
        remarks = sorted({report.remark(result) for result in found if result} - {""})
        rows.append([name, *map(cell, found), ", ".join(remarks)])
    left_out = "".join(f"\n- {line}" for line in report.left_out_lines(run))
    return _markdown(rows, run["machine"]) + (f"\n{left_out}" if left_out else "")


def _adamw_cases(run: Record, mode: str) -> list[Record]:
    return [
        case
        for case in run["cases"]
        if (case["optimizer"], case["mode"]) == ("AdamW", mode) and case["workload"] in _HEADLINE_WORKLOADS
    ]


def _headline(results: Results) -> str:
    gpu, cpu = results["gpu-core"], results["cpu-core"]
    card, cores = gpu["machine"]["device"], f"{cpu['machine']['threads']}-core CPU"
    rows = [["AdamW speed-up", *map(_TITLES.__getitem__, _HEADLINE_WORKLOADS)]]
    for title, run, mode, name, over in [
        (f"{card}, over torch's default", gpu, "fp32", "ours", "torch default"),
        (f"{card}, over `fused=True`", gpu, "fp32", "ours", "torch fused"),
        (f"{card}, clip + step, over `fused=True`", gpu, "clip", "ours", "torch fused"),
        (f"{cores}, over torch's default", cpu, "fp32", "ours", "torch default"),
        (f"{cores}, both with `fused=True`", cpu, "fp32", "ours fused", "torch fused"),
    ]:
        cases = {case["workload"]: case for case in _adamw_cases(run, mode)}
        rows.append([title, *(_ratio(cases[each], name, over, digits=1) for each in _HEADLINE_WORKLOADS)])
    return _markdown(rows)


def _registers(results: Results) -> str:
    """The fewest and the most registers among each rule's variants for a storage format."""
    updates = [row for row in results["kernels"]["sm_90"] if row["kernel"] == "update_kernel"]
    rules = list(dict.fromkeys(row["rule"] for row in updates))
    rows = [["registers", *rules]]
    for storage in dict.fromkeys(row["storage"] for row in updates):
        counts = [
            [r["registers"] for r in updates if (r["rule"], r["storage"]) == (rule, storage)]
            for rule in rules
        ]
        rows.append([storage, *(f"{min(each)} to {max(each)}" for each in counts)])
    return _markdown(rows) + f"\n\nTriton {results['kernels']['machine']['versions']['triton']}."


def _python_time(results: Results) -> str:
    run = results["kernels"]
    table = _markdown(
        [["", "ours ms", "torch fused ms", "ratio"], *(list(row.values()) for row in run["python_time"])]
    )
    return f"{table}\n\n{run['machine']['cpu']}, torch {run['machine']['versions']['torch']}."


TABLES: dict[str, Callable[[Results], str]] = {
    "headline": _headline,
    "gpu": _gpu_speed_ups,
    "gpu-bandwidth": _gpu_bandwidth,
    "gpu-costs": _gpu_costs,
    "gpu-foreach": lambda r: _grid(
        {
            "cases": [
                c
                for c in r["gpu-core"]["cases"]
                if c["optimizer"] != "Adam" and c["mode"] in ("fp32", "bf16")
            ]
        },
        lambda case: _ratio(case, "ours foreach", "torch foreach"),
    ),
    "cpu-sweep": lambda r: _contenders(r["cpu-sweep"]),
    "cpu-peers": lambda r: _contenders(r["cpu-peers"]),
    "gpu-peers": lambda r: _contenders(r["gpu-peers"]),
    "cpu": lambda r: _grid(r["cpu-core"], lambda case: _ratio(case, "ours", "torch default"), machine=True),
    "cpu-fused": lambda r: _grid(r["cpu-core"], lambda case: _ratio(case, "ours fused", "torch fused")),
    "registers": _registers,
    "python-time": _python_time,
}


def refreshed_pages(root: Path) -> dict[Path, str]:
    results = load_results(root)

    def fill(match: re.Match[str]) -> str:
        return f"<!-- table: {match[1]} -->\n{TABLES[match[1]](results)}\n<!-- end -->"

    marked = re.compile(r"<!-- table: (\S+) -->.*?<!-- end -->", re.DOTALL)
    pages = [root / "README.md", *(root / "docs").glob("*.md")]
    return {page: marked.sub(fill, page.read_text(encoding="utf-8")) for page in pages}


def main() -> None:
    from . import charts

    root = Path.cwd()
    if not (root / "docs" / "results").is_dir():
        raise SystemExit("There is no docs/results here: run this at the root of a checkout.")
    for page, text in refreshed_pages(root).items():
        page.write_text(text, encoding="utf-8")
    results = load_results(root)
    for name, draw, cases in [
        ("gpu-core", charts.draw_bars, _adamw_cases(results["gpu-core"], "fp32")),
        ("gpu-peers", charts.draw_bars, results["gpu-peers"]["cases"]),
        ("cpu-sweep", charts.draw_sweeps, results["cpu-sweep"]["cases"]),
    ]:
        draw(cases, results[name]["machine"]["device"], root / "docs" / "images" / f"{name}.png")


if __name__ == "__main__":
    main()
