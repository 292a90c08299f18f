"""The manual's tables, as Markdown. `TABLES` makes each one from the result files."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from torch_ext_optim.bench.output import text
from torch_ext_optim.bench.output.compare import (
    Record,
    baseline,
    best_rival,
    doubt,
    share_of_copy,
    share_of_floor,
    speed_up,
    speed_ups_by_process,
)
from torch_ext_optim.bench.output.text import mode_title, number
from torch_ext_optim.bench.timing.contenders import SIX_BYTES, is_ours

from . import targets

Results = Mapping[str, Record]  # By file name.
Table = Callable[[Record], str]  # From one file to its Markdown.
Cell = tuple[str, str, str]  # The title of its row, the title of its column, and its text.

# The workloads that have a real model's shapes.
_MODEL_TITLES = {"llama": "Llama 1.1B", "gpt2": "GPT-2", "resnet50": "ResNet-50", "lora": "LoRA"}
_TITLES = {**_MODEL_TITLES, "tiny": "1,000 tiny"}
# The README's rows: each title, with its file and mode.
_HEADLINE_ROWS = {
    "bf16": ("cpu-bf16", "bf16"),
    "fp32": ("cpu-core", "fp32"),
    "with clipping": ("cpu-core", "clip"),
    "with master weights": ("cpu-core", "master"),
}
_MEMORY_ROWS = {
    "torch fused": "torch, fp32",
    "torch fused bf16": "torch, plain bf16, which loses small updates",
    "ours master": "bf16, `master_weights=True`",
    "ours master 16-bit": "bf16, `master_weights=True, state_bits=16`",
    "ours master 8-bit": "bf16, `master_weights=True, state_bits=8`",
    "ours stochastic": "bf16, with no option",
    "FlashOptim 8-bit": "FlashOptim",
    "ours stochastic 8-bit": "bf16, `state_bits=8`",
    "ours stochastic 8-bit in backward": "the same, stepping during backward",
}


def _markdown(rows: Iterable[Sequence[Any]]) -> str:
    headings, *body = rows
    return "\n".join(
        "| " + " | ".join(map(str, row)) + " |" for row in (headings, ["---"] * len(headings), *body)
    )


def _grid(corner: str, cells: Iterable[Cell]) -> str:
    """Rows and columns stand in the order in which their titles first appear."""
    texts = {(row, column): content for row, column, content in cells}
    rows, columns = (dict.fromkeys(place[axis] for place in texts) for axis in (0, 1))
    body = [[row, *(texts.get((row, column), "-") for column in columns)] for row in rows]
    return _markdown([[corner, *columns], *body])


def _ratio(case: Record, name: str, over: str | None = None, clock: str = "wall_ms") -> str:
    """The median speed-up, with its range if several processes ran. A tie is called one."""
    ratios = speed_ups_by_process(case, name, over, clock)
    if not ratios:
        return "-"
    digits = 2 if min(ratios) < 10 else 0
    words = f"{speed_up(case, name, over, clock):.{digits}f}×"  # noqa: RUF001
    if len(ratios) > 1:
        words += f" ({min(ratios):.{digits}f}–{max(ratios):.{digits}f})"  # noqa: RUF001
    reservation = doubt(case, name, over) if clock == "wall_ms" else None
    return f"{reservation}: {words}" if reservation else words


def _workload(case: Record) -> str:
    workload: str = case["workload"]
    return _TITLES.get(workload, workload)


def _step(case: Record) -> str:
    return f"{case['optimizer']}, {mode_title(case)}"


def _gain(case: Record, name: str, over: str | None = None, clock: str = "wall_ms") -> str:
    return f"{_ratio(case, name, over, clock)}, {number(case['results'][name][clock])} ms"


def _speed_ups(name: str, run: Record) -> str:
    """A row for each rule and mode, and a column for each workload. It is empty without wall times."""
    cases = [case for case in run["cases"] if "wall_ms" in case["results"].get(name, ())]
    cells = [(_step(case), _workload(case), _gain(case, name)) for case in cases]
    return _grid("Speed-up, our time", cells) if cells else ""


def _defaults(run: Record) -> str:
    """What changing only the import gains. A mode in which torch's default step is wrong has no row."""
    cases = [case for case in run["cases"] if speed_up(case, "ours", "torch default")]
    return _grid(
        "Speed-up", ((_step(case), _workload(case), _ratio(case, "ours", "torch default")) for case in cases)
    )


def _kernel_steps(run: Record) -> str:
    """The speed-ups with `fused=True`, then how near the largest workload's steps come to their floor."""
    table = _speed_ups("ours fused", run)
    largest = max(run["cases"], key=lambda case: case["elements"])
    shares = [
        f"{share:.0%} in `{case['mode']}`"
        for case in run["cases"]
        if (case["workload"], case["optimizer"]) == (largest["workload"], largest["optimizer"])
        and (share := share_of_floor(case, "ours fused"))
    ]
    if not shares:
        return table
    return f"{table}\n\nOn {_workload(largest)}, our share of the memory pass's speed is {', '.join(shares)}."


def _muon_steps(name: str, run: Record) -> str:
    """A row for each case. Where `name` is missing, as in the low-memory mode, the 6-byte row stands in."""
    rows = [
        ["Muon", "Speed-up, our time", "Best rival", "GFLOP, ours / its", "Our share of the product rate"]
    ]
    for case in run["cases"]:
        ours = name if name in case["results"] else SIX_BYTES.name
        if ours not in case["results"]:
            continue
        rival = best_rival(case, ours) or baseline(case, ours)
        flops = [case["results"].get(each, {}).get("product_flops") for each in (ours, rival)]
        share = share_of_floor(case, ours)
        rows.append(
            [
                f"{_workload(case)}, {mode_title(case)}",
                _gain(case, ours, rival),
                rival or "-",
                " / ".join(number(count and count / 1e9) for count in flops),
                f"{share:.0%}" if share else "-",
            ]
        )
    return "\n\n".join(filter(None, [_markdown(rows), text.product_rates(run["cases"][0])]))


def _device_times(run: Record) -> str:
    """Adam runs the same code as AdamW, so it has no rows."""
    cases = [c for c in run["cases"] if c["workload"] in _MODEL_TITLES and c["optimizer"] != "Adam"]
    cells = [(_step(case), _workload(case), _gain(case, "ours", clock="device_ms")) for case in cases]
    large = [case for case in cases if case["elements"] >= 1e8]
    shares = [share_of_copy(case, "ours", run["machine"], "device_ms") or 0 for case in large]
    bandwidth = f"{min(shares, default=0):.0%} to {max(shares, default=0):.0%}"
    return (
        f"{_grid('Speed-up, our device time', cells)}\n\n"
        f"On models of over 100M parameters, the kernels reach {bandwidth} of copy bandwidth."
    )


def _wall_time(result: Record) -> str:
    if result["right"] is False:
        return "wrong result"
    median, times = number(result["wall_ms"]), result.get("wall_ms_by_process")
    return f"{median} ({number(min(times))}–{number(max(times))})" if times else median  # noqa: RUF001


def _contenders(run: Record) -> str:
    """Wall time, with a row for each contender."""
    cells = [
        (name, _workload(case), _wall_time(result))
        for case in run["cases"]
        for name, result in case["results"].items()
    ]
    return _grid("ms a step", cells)


def _cases_in_full(hidden: Collection[str], run: Record) -> str:
    """The terminal's table for each case, without the columns that are `hidden`."""
    parts = []
    for case in run["cases"]:
        *columns, remarks = zip(*text.case_cells(case, run["machine"]))
        shown = [column for column in columns if column[0] not in hidden]
        if text.WRONG in remarks:
            shown.append(remarks)
        table = _markdown(zip(*shown))
        parts += [f"{text.case_title(case)}:", table]
    return "\n\n".join(parts)


def _unsteady(run: Record) -> str:
    cells = [
        (f"{case['workload']} ({case['tensors']:,})", f"{case['optimizer']}, {name}", _ratio(case, name))
        for case in run["cases"]
        for name in filter(is_ours, case["results"])
    ]
    return _grid("Case (tensors)", cells)


def _measured_with(run: Record) -> str:
    machine = run["machine"]
    processes = machine.get("processes", 1)
    runs = f"Median and range of {processes} processes" if processes > 1 else "One process"
    return f"{runs}, version {machine['versions']['torch-ext-optim']}, {text.hardware(machine)}."


def _from_file(name: str, table: Table, results: Results) -> str:
    """A table, then how it was measured. It is empty if nothing has been measured."""
    run = results.get(name)
    if not (run and run["cases"]):
        return ""
    body = table(run)
    picture = f"![The results, as a chart]({name}.png)" if has_chart(name) else ""
    if not (body or picture):
        return ""
    left_out = "\n".join(f"- {line}" for line in text.left_out_lines(run) if "only on cuda" not in line)
    command = f"```sh\n{run['command']}\n```"
    return "\n\n".join(filter(None, [body, left_out, picture, _measured_with(run), command]))


def has_chart(file_name: str) -> bool:
    return file_name.endswith("-sweep")


def _adamw_cases(results: Results, file_name: str, mode: str) -> list[Record]:
    cases = results[file_name]["cases"] if file_name in results else []
    return [case for case in cases if (case["optimizer"], case["mode"]) == ("AdamW", mode)]


def _bf16_and_core_sources(results: Results) -> str:
    """For a table with rows from both files, which may come from different machines."""
    bf16, core = _measured_with(results["cpu-bf16"]), _measured_with(results["cpu-core"])
    return core if bf16 == core else f"Plain bf16: {bf16} The other rows: {core}"


def _bf16_and_core(table: Table, results: Results) -> str:
    runs = [results["cpu-bf16"], results["cpu-core"]]
    body = table({"cases": [case for run in runs for case in run["cases"]]})
    commands = "\n".join(run["command"] for run in runs)
    return f"{body}\n\n{_bf16_and_core_sources(results)}\n\n```sh\n{commands}\n```"


def _headline(results: Results) -> str:
    cells = [
        (title, _workload(case), _ratio(case, "ours fused", over="torch fused"))
        for title, (file_name, mode) in _HEADLINE_ROWS.items()
        for case in _adamw_cases(results, file_name, mode)
        if case["workload"] in _MODEL_TITLES
    ]
    return (
        f"{_grid('AdamW speed-up on a CPU', cells)}\n\n"
        f"torch's time for a step over ours, both with `fused=True`. {_bf16_and_core_sources(results)}"
    )


def _memory(results: Results) -> str:
    """From one run, so that the peaks compare: a GPU's if there is one."""
    file_name = "gpu-training" if "gpu-training" in results else "cpu-memory-training"
    (case,) = (case for case in _adamw_cases(results, file_name, "training") if case["workload"] == "large")
    rows = [["AdamW", "Bytes a parameter", "Peak MB", "Peak, as a share of torch's in fp32"]]
    for name, title in _MEMORY_ROWS.items():
        if (result := case["results"].get(name)) and result["right"]:
            peak = result["peak_bytes"]
            share = peak / case["results"]["torch fused"]["peak_bytes"]
            rows.append([title, f"{result['bytes_per_parameter']:.1f}", number(peak / 1e6), f"{share:.0%}"])
    return (
        f"{_markdown(rows)}\n\nThe peak is that of whole training steps of a transformer with "
        f"{case['elements'] / 1e6:.0f}M parameters, and includes activations and temporaries. "
        f"{_measured_with(results[file_name])}\n\n```sh\n{results[file_name]['command']}\n```"
    )


def _registers(results: Results) -> str:
    """The fewest and the most registers among each rule's variants for a storage format."""
    counts: dict[tuple[str, str], list[int]] = {}
    for row in results["kernels"]["sm_90"]:
        if row["kernel"] == "update_kernel":
            counts.setdefault((row["storage"], row["rule"]), []).append(row["registers"])
    table = _grid("Registers", ((*place, f"{min(each)}-{max(each)}") for place, each in counts.items()))
    versions = results["kernels"]["machine"]["versions"]
    return f"{table}\n\nVersion {versions['torch-ext-optim']}, compiled by Triton {versions['triton']}."


def _machines(results: Results) -> str:
    files: dict[tuple[str, str, str], list[str]] = {}
    for name, run in results.items():
        if name == "kernels":  # Machine code depends on no hardware.
            continue
        machine = run["machine"]
        hardware, versions, *_ = text.machine_line(machine).split("; ")
        files.setdefault((hardware, versions, machine.get("commit") or "-"), []).append(f"`{name}`")
    rows = [[", ".join(names), *machine] for machine, names in files.items()]
    return _markdown([["Files", "Hardware", "Versions", "Commit"], *rows])


# The table for the result files `cpu-NAME` and `gpu-NAME`, where both have the same.
_SUITE_TABLES: dict[str, Table] = {
    "training": partial(
        _cases_in_full, ("forward ms", "backward ms", "steps/s", "baseline", "time", "memory")
    ),
    "memory": partial(_cases_in_full, ("GB/s", "host ms", "first ms", "baseline", "time")),
    "peers": _contenders,
    "sweep": lambda run: "",  # Its chart says it all.
    "unsteady": _unsteady,
}
_OUR_SPEED_UPS = partial(_speed_ups, "ours")
_GPU_TABLES: dict[str, Table] = {
    "core": _OUR_SPEED_UPS,
    "sharded": _OUR_SPEED_UPS,
    "muon": partial(_muon_steps, "ours"),
    "muon-1b": partial(_muon_steps, "ours"),
    "muon-training": _SUITE_TABLES["training"],
    **_SUITE_TABLES,
}
_CPU_TABLES: dict[str, Table] = {
    "sgd": _kernel_steps,
    "sharded": partial(_speed_ups, "ours fused"),
    "six-bytes": partial(_speed_ups, SIX_BYTES.name),
    "muon": partial(_muon_steps, "ours"),
    "host": _unsteady,
    **_SUITE_TABLES,
}


def _gpu_wall_times(results: Results) -> str:
    made = {name: _from_file(f"gpu-{name}", table, results) for name, table in _GPU_TABLES.items()}
    return "\n\n".join(
        f"### The `{name}` suite, by wall time\n\n{body}" for name, body in made.items() if body
    )


TABLES: dict[str, Callable[[Results], str]] = {
    "headline": _headline,
    "memory": _memory,
    "cpu-core": partial(_bf16_and_core, _kernel_steps),
    "cpu-default": partial(_bf16_and_core, _defaults),
    "machines": _machines,
    "registers": _registers,
    "gpu-targets": lambda results: _markdown(targets.cells(results)),
    "gpu-device": partial(_from_file, "gpu-core", _device_times),
    "gpu-others": _gpu_wall_times,
    **{f"cpu-{name}": partial(_from_file, f"cpu-{name}", table) for name, table in _CPU_TABLES.items()},
}
