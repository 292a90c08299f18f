"""The speeds that we aim for on an H100 or H200, beside what a GPU run's files hold."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch_ext_optim.bench.output.compare import Record, share_of_copy, speed_up
from torch_ext_optim.bench.timing.contenders import ELEMENTWISE, SIX_BYTES

_BIG, _ALL = ("gpt2", "llama"), ("gpt2", "resnet50", "lora", "tiny", "llama")


class Figure(NamedTuple):
    """How to read a target's figure from a case and its machine, and how to print it."""

    read: Callable[[Record, Record], float | None]
    show: Callable[[float], str]


_OF_COPY = Figure(lambda case, machine: share_of_copy(case, "ours", machine), "{:.0%} of copy".format)
_OVER_FUSED = Figure(lambda case, _: speed_up(case, "ours", "torch fused"), "{:.2f}x".format)
_SIX_OF_COPY = _OF_COPY._replace(read=lambda case, machine: share_of_copy(case, SIX_BYTES.name, machine))
_SIX_OVER_PEERS = _OVER_FUSED._replace(read=lambda case, _: speed_up(case, SIX_BYTES.name, clock="device_ms"))


class Target(NamedTuple):
    work: str
    workloads: Sequence[str]
    optimizers: Sequence[str]
    mode: str
    figure: Figure
    goal: float


TARGETS = (
    Target("Llama 1.1B, fp32", ["llama"], ELEMENTWISE, "fp32", _OF_COPY, 1.0),
    Target("GPT-2, fp32", ["gpt2"], ELEMENTWISE, "fp32", _OF_COPY, 0.9),
    Target("Llama 1.1B, clip + step", ["llama"], ELEMENTWISE, "clip", _OVER_FUSED, 1.55),
    Target("GPT-2, clip + step", ["gpt2"], ELEMENTWISE, "clip", _OVER_FUSED, 3),
    Target("ResNet-50", ["resnet50"], ELEMENTWISE, "fp32", _OVER_FUSED, 1.5),
    Target("LoRA", ["lora"], ELEMENTWISE, "fp32", _OVER_FUSED, 2),
    Target("1,000 tiny tensors", ["tiny"], ELEMENTWISE, "fp32", _OVER_FUSED, 2),
    Target("LoRA, clip + step, both as CUDA graphs", ["lora"], ELEMENTWISE, "graph", _OVER_FUSED, 4),
    Target("New gradient addresses on every step", _ALL, ELEMENTWISE, "changing", _OVER_FUSED, 1),
    Target("GPT-2 and Llama, step + weight average", _BIG, ELEMENTWISE, "ema", _OVER_FUSED, 1.2),
    Target("GPT-2, AdamW in 6 bytes", ["gpt2"], ["AdamW"], "low-memory", _SIX_OF_COPY, 0.85),
    Target(
        "The same, by device time over 8-bit peers", ["gpt2"], ["AdamW"], "low-memory", _SIX_OVER_PEERS, 2
    ),
)


def _figures(target: Target, results: Mapping[str, Record]) -> list[float]:
    """The figure of each of the target's cases that was measured, and gave the right result."""
    run = results.get("gpu-memory" if target.mode == "low-memory" else "gpu-core", {"cases": []})
    figures = [
        target.figure.read(case, run["machine"])
        for case in run["cases"]
        if case["workload"] in target.workloads
        and case["optimizer"] in target.optimizers
        and case["mode"] == target.mode
    ]
    return [figure for figure in figures if figure is not None]


def cells(results: Mapping[str, Record]) -> list[list[str]]:
    """Headings, then each target with its worst case. If none was measured, only the targets."""
    rows = [["Work", "Target", "Measured", ""]]
    for target in TARGETS:
        figures, show = _figures(target, results), target.figure.show
        worst, outcome = "-", ""
        if figures:
            wanted = len(target.workloads) * len(target.optimizers)
            worst = show(min(figures))
            outcome = "met" if round(min(figures), 2) >= target.goal else "missed"
            outcome += f" ({len(figures)} of {wanted} cases ran)" if len(figures) < wanted else ""
        rows.append([target.work, show(target.goal), worst, outcome])
    return rows if any(outcome for *_, outcome in rows) else [row[:2] for row in rows]
