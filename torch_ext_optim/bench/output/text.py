"""Results as text for a terminal."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..timing import small_updates
from ..timing.modes import MODES, TRAINING_MODES
from .compare import (
    Record,
    baseline,
    best_rival,
    doubt,
    gb_per_s,
    share_of_baseline,
    share_of_copy,
    share_of_floor,
    speed_up,
)
from .verdicts import busy_warning, verdict

WRONG = "WRONG RESULT"
_MODE_TITLES = {
    **{name: mode.title for name, mode in MODES.items()},
    "unsteady": "fp32",
    "host": "Python time, with no kernel run",
}


def mode_title(case: Record) -> str:
    if case["mode"] == "training":
        return TRAINING_MODES[case["training_mode"]].title
    return _MODE_TITLES[case["mode"]]


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if value >= 999.5 else f"{value:.3g}"


class Row(NamedTuple):
    machine: Record
    case: Record
    name: str
    result: Record


class Column(NamedTuple):
    heading: str
    meaning: str
    value: Callable[[Row], float | str | None]  # A column with no value in any row is not shown.
    show: Callable[[Any], str] = number


def _field(key: str) -> Callable[[Row], float | None]:
    return lambda row: row.result.get(key)


def _of_baseline(key: str) -> Callable[[Row], float | None]:
    return lambda row: share_of_baseline(row.case, row.name, key)


def _on_a_gpu(value: Callable[[Row], float | None]) -> Callable[[Row], float | None]:
    return lambda row: None if row.machine["device_type"] == "cpu" else value(row)


def _of_floor(for_muon: bool) -> Callable[[Row], float | None]:
    def share(row: Row) -> float | None:
        is_muon = row.case.get("optimizer") == "Muon"
        return share_of_floor(row.case, row.name) if is_muon == for_muon else None

    return share


def _speed_up(row: Row) -> str | None:
    ratio = speed_up(row.case, row.name)
    if ratio is None or row.case["mode"] == "training":
        return None
    reservation = None if row.name == best_rival(row.case, row.name) else doubt(row.case, row.name)
    return f"{reservation}: {ratio:.2f}x" if reservation else f"{ratio:.2f}x"


def _range(row: Row) -> str | None:
    times = row.result.get("wall_ms_by_process")
    return f"{number(min(times))}-{number(max(times))}" if times else None


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f}"


_PERCENT = "{:.0%}".format
COLUMNS = (
    Column("forward ms", "the loss function", _field("forward_ms")),
    Column("backward ms", "backward(), with the update for one that steps in it", _field("backward_ms")),
    Column("update ms", "step() and zero_grad()", _field("update_ms")),
    Column("wall ms", "one step, as the median over the turns", _field("wall_ms")),
    Column("range", "the least and the most wall ms among the processes", _range, str),
    Column(
        "noise",
        "how much longer a slow turn of this row took than a fast one",
        _field("noise"),
        _PERCENT,
    ),
    Column("steps/s", "training steps a second", _field("steps_per_s")),
    Column(
        "speed-up",
        "over the fastest rival that computes the same thing; within the noise, a tie or unclear",
        _speed_up,
        str,
    ),
    Column(
        "GB/s", "the bytes that a step must move, over wall time", lambda row: gb_per_s(row.case, row.name)
    ),
    Column(
        "of copy",
        "GB/s as a share of copy bandwidth; a step that fits in the cache can pass 100%",
        _on_a_gpu(lambda row: share_of_copy(row.case, row.name, row.machine)),
        _PERCENT,
    ),
    Column(
        "of pass",
        "speed, as a share of that of an in-place pass over the bytes that the step must read",
        _of_floor(for_muon=False),
        _PERCENT,
    ),
    Column(
        "GFLOP",
        "in the matrix products that this row really does",
        _field("product_flops"),
        lambda flops: number(flops / 1e9),
    ),
    Column(
        "of products",
        "GFLOP over wall time, as a share of the rate of square products in the row's own dtype",
        _of_floor(for_muon=True),
        _PERCENT,
    ),
    Column("host ms", "the time inside step()", _on_a_gpu(_field("host_ms"))),
    Column("device ms", "the GPU's work alone, all queued in advance", _field("device_ms")),
    Column("first ms", "the first step, which makes state and may compile", _field("first_step_ms")),
    Column("extra MB", "a step's temporaries, at their peak", _field("extra_bytes"), _megabytes),
    Column("state B", "bytes of state a parameter", _field("state_bytes_per_element")),
    Column(
        "peak MB", "the most memory that tensors took, activations included", _field("peak_bytes"), _megabytes
    ),
    Column(
        "B/param",
        "weights, gradients and state, in bytes a trainable parameter",
        _field("bytes_per_parameter"),
    ),
    Column(
        "moved",
        f"the share of the weights that {small_updates.STEPS} steps at lr {small_updates.SMALL_LR:g} change, "
        "on a sample; a low share loses small updates",
        _field("moved_share"),
        _PERCENT,
    ),
    Column(
        "baseline",
        "the fastest rival's plain step on weights of the row's dtype",
        lambda row: baseline(row.case, row.name),
        str,
    ),
    Column("time", "wall time, as a share of the baseline's", _of_baseline("wall_ms"), _PERCENT),
    Column("memory", "peak memory, as a share of the baseline's", _of_baseline("peak_bytes"), _PERCENT),
)


def hardware(machine: Record) -> str:
    if machine["device_type"] != "cpu":
        return machine["device"]
    return f"{machine['device']} ({machine['cpu_capability']}), threads: {machine['threads']}"


def machine_line(machine: Record) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    commit = f"; commit {machine['commit']}" if machine.get("commit") else ""
    return f"{hardware(machine)}; {versions}{commit}"


def remark(result: Record) -> str:
    return WRONG if result["right"] is False else result["differs"] or ""


def case_title(case: Record) -> str:
    size = f"{case['elements']:,} parameters in {case['tensors']:,} tensors"
    return f"{case['workload']} ({size}), {case['optimizer']}, {mode_title(case)}"


def _rows(case: Record, machine: Record) -> list[Row]:
    return [Row(machine, case, name, result) for name, result in case["results"].items()]


def _filled_columns(rows: Sequence[Row]) -> list[Column]:
    return [column for column in COLUMNS if any(column.value(row) is not None for row in rows)]


def case_cells(case: Record, machine: Record) -> list[list[str]]:
    """Headings, then a row for each contender: its name, its figures and a remark."""
    rows = _rows(case, machine)
    columns = _filled_columns(rows)
    cells = [["", *(column.heading for column in columns), ""]]
    for row in rows:
        figures = ("-" if (value := column.value(row)) is None else column.show(value) for column in columns)
        cells.append([row.name, *figures, remark(row.result)])
    return cells


def aligned(cells: Sequence[Sequence[str]]) -> list[str]:
    """The first and last columns to the left, and the figures between them to the right."""
    widths = [max(map(len, column)) for column in zip(*cells)]
    return [
        "  ".join(["", name.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), note]).rstrip()
        for name, *figures, note in cells
    ]


def product_rates(case: Record) -> str | None:
    rates = [f"{number(rate)} GFLOP/s in {dtype}" for dtype, rate in case.get("gflop_per_s", {}).items()]
    return f"Square products ran at {' and '.join(rates)}." if rates else None


def case_text(case: Record, machine: Record) -> str:
    table = aligned(case_cells(case, machine)) if case["results"] else []
    failures = [f"{name} failed: {why}" for name, why in case["failed"].items()]
    notes = [*failures, product_rates(case), verdict(case), busy_warning(case)]
    return "\n".join(["", case_title(case), *table, *filter(None, notes)])


def launches_text(case: Record) -> str:
    counts = (f"{name}: {number(result['launches'])}" for name, result in case["results"].items())
    return f"\nKernels launched in a step of {case_title(case)}\n  {', '.join(counts)}"


def left_out_lines(run: Record) -> list[str]:
    """A line for each reason, which names all the contenders that it applies to."""
    names_by_reason: dict[str, list[str]] = {}
    for record in (run, *run["cases"]):
        for name, reason in record.get("left_out", {}).items():
            names = names_by_reason.setdefault(reason, [])
            if name not in names:
                names.append(name)
    return [f"Left out: {', '.join(names)}, because {reason}" for reason, names in names_by_reason.items()]


def opening(run: Record) -> str:
    skipped = [f"{name} is skipped: {why}" for name, why in run["skipped"].items()]
    return "\n".join([machine_line(run["machine"]), *skipped])


def legend(run: Record) -> str:
    rows = [row for case in run["cases"] for row in _rows(case, run["machine"])]
    lines = [f"{column.heading:>11}: {column.meaning}" for column in _filled_columns(rows)]
    if any(row.result["right"] is False for row in rows):
        lines.append(f"{WRONG}: it disagreed with the reference, so it is compared with nothing.")
    return "\n".join(["", *lines, *left_out_lines(run)])
