"""The manual's tables, as Markdown. Each is made from the result files, and says so if they lack it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from ..timing.contenders import is_ours
from . import targets, text
from .compare import Record, best_rival, share_of_copy, speed_up, verdict
from .text import MODE_TITLES, number

Results = Mapping[str, Record]  # By file name.

_HEADLINE_WORKLOADS = ("llama", "gpt2", "resnet50", "lora", "tiny")
_UNMEASURED = "Unmeasured."
_TITLES = {
    "gpt2": "GPT-2",
    "resnet50": "ResNet-50",
    "lora": "LoRA",
    "tiny": "1,000 tiny",
    "llama": "Llama 1.1B",
}
_MEMORY_ROWS = {
    "torch fused": "torch, fp32",
    "ours master": "bf16, `master_weights=True`",
    "ours master 16-bit": "bf16, `master_weights=True, state_bits=16`",
    "ours master 8-bit": "bf16, `master_weights=True, state_bits=8`",
    "FlashOptim 8-bit": "FlashOptim",
    "ours stochastic 8-bit": "bf16, `stochastic_rounding=True, state_bits=8`",
    "ours stochastic 8-bit in backward": "the same, stepping during backward",
}


def _markdown(rows: Iterable[Sequence[Any]]) -> str:
    headings, *body = rows
    return "\n".join(
        "| " + " | ".join(map(str, row)) + " |" for row in (headings, ["---"] * len(headings), *body)
    )


def _ratio(value: float | None, digits: int = 2) -> str:
    return "-" if value is None else f"{value:.{digits}f}×"  # noqa: RUF001


def _title(case: Record) -> str:
    workload: str = case["workload"]
    return _TITLES.get(workload, workload)


def _grid(cases: Iterable[Record], cell: Callable[[Record], str]) -> str:
    """A row for each optimizer and mode, and a column for each workload."""
    rows: dict[str, dict[str, str]] = {}
    for case in cases:
        rows.setdefault(f"{case['optimizer']}, {MODE_TITLES[case['mode']]}", {})[_title(case)] = cell(case)
    columns = list(dict.fromkeys(column for cells in rows.values() for column in cells))
    body = [[title, *(cells.get(column, "-") for column in columns)] for title, cells in rows.items()]
    return _markdown([["", *columns], *body])


def _range(cases: Sequence[Record], name: str, clock: str = "wall_ms") -> str:
    ratios = [ratio for case in cases if (ratio := speed_up(case, name, clock=clock))]
    span = " to ".join(dict.fromkeys(map(_ratio, (min(ratios), max(ratios))))) if ratios else "no ratio"
    return f"{name} is {span} as fast"


def _summary(cases: Sequence[Record], clock: str = "wall_ms") -> str:
    names = dict.fromkeys(
        name for case in cases for name in case["results"] if is_ours(name) and best_rival(case, name, clock)
    )
    spans = "; ".join(_range(cases, name, clock) for name in names)
    return f"Verdict: against the best rival in each case, {spans}." if spans else verdict(cases[0])


def _speed_ups(clock: str, run: Record) -> str | None:
    def cell(case: Record) -> str:
        ratios = [
            speed_up(case, name, clock=clock) for name in ("ours", "ours fused") if name in case["results"]
        ]
        return f"{' / '.join(map(_ratio, ratios))} ({number(case['results']['ours'][clock])})"

    cases = [case for case in run["cases"] if case["results"]["ours"].get(clock)]
    return f"{_grid(cases, cell)}\n\n{_summary(cases, clock)}" if cases else None


def _bandwidth(results: Results) -> str:
    run = results["gpu-core"]
    large = [case for case in run["cases"] if case["elements"] >= 1e8 and case["optimizer"] != "Adam"]
    return _grid(large, lambda case: f"{share_of_copy(case, 'ours', run['machine'], 'device_ms'):.0%}")


def _contenders(run: Record) -> str:
    """Milliseconds a step, a row for each contender. Device time follows in brackets."""
    cases = run["cases"]

    def cell(result: Record | None) -> str:
        if result is None or result["right"] is False:
            return "wrong result" if result else "-"
        return number(result["wall_ms"]) + (
            f" ({number(result['device_ms'])})" if result["device_ms"] else ""
        )

    rows = [["ms a step", *map(_title, cases), ""]]
    for name in dict.fromkeys(name for case in cases for name in case["results"]):
        found = [case["results"].get(name) for case in cases]
        rows.append([name, *map(cell, found), next(filter(None, found))["differs"] or ""])
    return f"{_markdown(rows)}\n\n{_summary(cases)}"


def _cases_in_full(hidden: Sequence[str], run: Record) -> str:
    parts = []
    for case in run["cases"]:
        results = {name: result for name, result in case["results"].items() if result["right"] is not False}
        columns = zip(*text.case_cells({**case, "results": results}, run["machine"]))
        table = _markdown(zip(*(column for column in columns if column[0] not in hidden)))
        parts += [f"{text.case_title(case)}:", table, verdict(case)]
        parts += [f"{name} gave a wrong result." for name in case["results"] if name not in results]
    return "\n\n".join(parts)


def _unsteady(run: Record) -> str:
    columns = dict.fromkeys(
        (case["optimizer"], name) for case in run["cases"] for name in case["results"] if is_ours(name)
    )
    cells: dict[str, dict[tuple[str, str], str]] = {}
    for case in run["cases"]:
        row = cells.setdefault(f"{case['workload']} ({case['tensors']:,})", {})
        for name in filter(is_ours, case["results"]):
            time = number(case["results"][name]["wall_ms"])
            row[case["optimizer"], name] = f"{_ratio(speed_up(case, name))} ({time})"
    rows = [[title, *(row.get(column, "-") for column in columns)] for title, row in cells.items()]
    return f"{_markdown([['Case (tensors)', *map(', '.join, columns)], *rows])}\n\n{_summary(run['cases'])}"


def _from_file(
    name: str, table: Callable[[Record], str | None], chart: bool = False
) -> Callable[[Results], str]:
    """A table under the command that measures it."""

    def make(results: Results) -> str:
        run = results.get(name)
        if not (run and run["cases"] and (body := table(run))):
            return _UNMEASURED
        left_out = "\n".join(f"- {line}" for line in text.left_out_lines(run))
        picture = f"![The same, as a chart](images/{name}.png)" if chart else ""
        return "\n\n".join(filter(None, [f"`{run['command']}`", body, left_out, picture]))

    return make


def adamw_cases(run: Record, mode: str) -> dict[str, Record]:
    cases = [case for case in run["cases"] if (case["optimizer"], case["mode"]) == ("AdamW", mode)]
    return {case["workload"]: case for case in cases}


def _headline(results: Results) -> str:
    rows = [["AdamW speed-up", *map(_TITLES.__getitem__, _HEADLINE_WORKLOADS)]]
    for file, title, mode, name, over in [
        ("gpu-core", "over `fused=True`", "fp32", "ours", "torch fused"),
        ("gpu-core", "clip + step, over `fused=True`", "clip", "ours", "torch fused"),
        ("gpu-core", "over torch's default", "fp32", "ours", "torch default"),
        ("cpu-core", "both with `fused=True`", "fp32", "ours fused", "torch fused"),
        ("cpu-core", "over torch's default", "fp32", "ours", "torch default"),
    ]:
        if file in results:
            machine, cases = results[file]["machine"], adamw_cases(results[file], mode)
            where, clock = f"{machine['device']} device time", "device_ms"
            if file == "cpu-core":
                where, clock = f"{machine['threads']}-core CPU", "wall_ms"
            ratios = [
                speed_up(cases[each], name, over, clock) if each in cases else None
                for each in _HEADLINE_WORKLOADS
            ]
            rows.append([f"{where}, {title}", *(_ratio(ratio, digits=1) for ratio in ratios)])
    return _markdown(rows)


def _memory(results: Results) -> str:
    """From one run, so that the peaks compare: a GPU's if there is one."""
    run = results.get("gpu-training") or results.get("cpu-memory-training")
    case = run and adamw_cases(run, "training").get("large")
    if not (run and case):
        return _UNMEASURED
    rows = [["AdamW", "Bytes a parameter", "Peak MB", "Peak, in bytes a parameter"]]
    for name, title in _MEMORY_ROWS.items():
        result = case["results"].get(name)
        if result and result["right"]:
            peak = result["peak_bytes"]
            figures = result["bytes_per_parameter"], peak / case["elements"]
            rows.append([title, f"{figures[0]:.1f}", number(peak / 1e6), f"{figures[1]:.1f}"])
        else:
            rows.append([title, "unmeasured", "-", "-"])
    where = run["machine"]["device"] if run["machine"]["device_type"] == "cuda" else "a CPU"
    return (
        f"{_markdown(rows)}\n\nMeasured on {where}, in whole training steps of a transformer with "
        f"{case['elements'] / 1e6:.0f}M parameters. The peak includes activations and temporaries."
        f"\n\n`{run['command']}`"
    )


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
        rows.append([storage, *(f"{min(each)} to {max(each)}" if each else "-" for each in counts)])
    return _markdown(rows)


def _machines(results: Results) -> str:
    files: dict[tuple[str, str, str], list[str]] = {}
    for name, run in results.items():
        machine = run["machine"]
        hardware, versions, *_ = text.machine_line(machine).split("; ")
        files.setdefault((hardware, versions, machine.get("commit") or "-"), []).append(f"`{name}`")
    rows = [[", ".join(names), *machine] for machine, names in files.items()]
    return _markdown([["Files in `results/`", "Hardware", "Versions", "Commit"], *rows])


_TRAINING = partial(_cases_in_full, ())
_LOW_MEMORY = partial(_cases_in_full, ("GB/s", "host ms", "first ms"))
_GPU_OTHERS = {
    "the step by wall time": _from_file("gpu-core", partial(_speed_ups, "wall_ms")),
    "whole training steps": _from_file("gpu-training", _TRAINING, chart=True),
    "the low-memory steps": _from_file("gpu-memory", _LOW_MEMORY),
    "peers": _from_file("gpu-peers", _contenders),
    "unsteady training": _from_file("gpu-unsteady", _unsteady),
    "the sweep": _from_file("gpu-sweep", _contenders, chart=True),
}


def _gpu_others(results: Results) -> str:
    made = {title: make(results) for title, make in _GPU_OTHERS.items()}
    missing = [title for title, table in made.items() if table == _UNMEASURED]
    parts = [f"#### {title.capitalize()}\n\n{table}" for title, table in made.items() if title not in missing]
    return "\n\n".join(parts + ([f"Unmeasured on a GPU: {', '.join(missing)}."] if missing else []))


TABLES: dict[str, Callable[[Results], str]] = {
    "headline": _headline,
    "memory": _memory,
    "machines": _machines,
    "registers": _registers,
    "gpu-targets": lambda results: _markdown(targets.cells(results)),
    "gpu-device": _from_file("gpu-core", partial(_speed_ups, "device_ms")),
    "gpu-bandwidth": _bandwidth,
    "gpu-others": _gpu_others,
    "cpu-core": _from_file("cpu-core", partial(_speed_ups, "wall_ms")),
    "cpu-sgd": _from_file("cpu-sgd", partial(_speed_ups, "wall_ms")),
    "cpu-training": _from_file("cpu-training", _TRAINING, chart=True),
    "cpu-memory": _from_file("cpu-memory", _LOW_MEMORY),
    "cpu-peers": _from_file("cpu-peers", _contenders),
    "cpu-unsteady": _from_file("cpu-unsteady", _unsteady),
    "cpu-host": _from_file("cpu-host", _unsteady),
    "cpu-sweep": _from_file("cpu-sweep", _contenders, chart=True),
}
