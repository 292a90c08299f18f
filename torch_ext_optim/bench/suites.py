"""Choose cases, run them, and record the machine."""

import contextlib
import importlib.metadata
import json
import math
import os
import platform
import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import torch_ext_optim

from . import measure, report
from .case import MODES, Case, add_launch_counts, run_case
from .contenders import HYPERPARAMETERS, Contender, core_contenders, peer_contenders
from .workloads import Shapes, shapes_of

OPTIMIZERS = tuple(HYPERPARAMETERS)
_MODELS = ("gpt2", "resnet50", "lora", "tiny")
COUNT_SWEEP = tuple(f"{count}x256" for count in (10, 100, 1000, 10_000))
SIZE_SWEEP = tuple(f"100x{size}" for size in (256, 4096, 65_536, 1_048_576))

# Each suite's workloads, optimizers and modes.
SUITES: dict[str, tuple[Sequence[str], Sequence[str], Sequence[str]]] = {
    "core": ((*_MODELS, "llama"), OPTIMIZERS, MODES),
    "peers": (_MODELS, ("AdamW",), ("fp32",)),
    "sweep": (tuple(dict.fromkeys(COUNT_SWEEP + SIZE_SWEEP)), ("AdamW",), ("fp32",)),
}
_PACKAGES = ("triton", "torch-optimi", "torchao", "bitsandbytes", "flashoptim", "apex", "deepspeed")


def benchmark(
    model: torch.nn.Module | Iterable[Tensor],
    *,
    optimizers: Sequence[str] = ("AdamW",),
    modes: Sequence[str] = ("fp32",),
    peers: bool = False,
    device: str | torch.device | None = None,
    rounds: int = 7,
) -> dict[str, Any]:
    """Time steps on random tensors shaped like a model's trainable parameters. The model is not touched.

    Prints a table, and returns what the command line's `--json` writes.
    """
    device = choose_device(device)
    return run(
        {"model": model_shapes(model)}, optimizers, modes, choose_contenders(device, peers), device, rounds
    )


def model_shapes(model: torch.nn.Module | Iterable[Tensor]) -> Shapes:
    params = (
        [p for p in model.parameters() if p.requires_grad] if isinstance(model, torch.nn.Module) else model
    )
    shapes = [tuple(param.shape) for param in params]
    if not sum(map(math.prod, shapes)):
        raise ValueError("The model has no trainable parameters")
    return shapes


def choose_device(device: str | torch.device | None) -> torch.device:
    chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if chosen.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"Cannot use {chosen}: torch sees no GPU")
    return chosen


def choose_contenders(device: torch.device, peers: bool, without: Sequence[str] = ()) -> list[Contender]:
    known = core_contenders(device) + peer_contenders(device)
    if unknown := set(without) - {contender.name for contender in known}:
        raise ValueError(f"Unknown contenders {sorted(unknown)}: the names are {[c.name for c in known]}")
    return [
        contender
        for contender in (known if peers else core_contenders(device))
        if contender.name not in without
    ]


def check_rounds(rounds: int) -> None:
    if rounds < 2:
        raise ValueError(f"A spread needs at least 2 rounds, not {rounds}")


def named_shapes(workloads: Iterable[str]) -> dict[str, Shapes]:
    return {name: shapes_of(name) for name in workloads}


def run(
    workloads: Mapping[str, Shapes],
    optimizers: Sequence[str],
    modes: Sequence[str],
    contenders: list[Contender],
    device: torch.device,
    rounds: int,
    json_path: Path | None = None,
    brief: bool = False,
) -> dict[str, Any]:
    for given, known in ((optimizers, OPTIMIZERS), (modes, MODES)):
        if not set(given) <= set(known):
            raise ValueError(f"Expected some of {known}, not {given!r}")
    check_rounds(rounds)
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        results: dict[str, Any] = {"machine": describe_machine(device), "cases": [], "skipped": {}}
        results["machine"].update(rounds=rounds, copy_gb_per_s=round(measure.copy_bandwidth(device) / 1e9, 1))
        print(report.machine_line(results["machine"]), flush=True)
        running = sum(contender.runs_on(device) for contender in contenders)
        for name, shapes in workloads.items():
            if shortage := _memory_shortage(shapes, running, device):
                results["skipped"][name] = shortage
                print(f"{name} is skipped: {shortage}")
        cases = [
            Case(*parts)
            for parts in product(workloads, optimizers, modes)
            if parts[0] not in results["skipped"]
        ]
        if brief:  # Adam runs the same code as AdamW.
            cases = [case for case in cases if case.optimizer != "Adam" or case.mode == "fp32"]
        for number, case in enumerate(cases, 1):
            _show_progress(f"[{number}/{len(cases)}] timing {case.workload} {case.optimizer} {case.mode}")
            results["cases"].append(run_case(case, workloads[case.workload], contenders, device, rounds))
            write_json(results, json_path)  # So that an interrupted run leaves what it has.
        for number, record in enumerate(results["cases"] if device.type == "cuda" else [], 1):
            _show_progress(f"[{number}/{len(cases)}] counting launches")
            add_launch_counts(record, workloads[record["workload"]], contenders, device)
    write_json(results, json_path)
    print("\r\x1b[K" if sys.stderr.isatty() else "", end="", file=sys.stderr)
    print(report.as_text(results))
    return results


def describe_machine(device: torch.device) -> dict[str, Any]:
    versions = {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "torch-ext-optim": torch_ext_optim.__version__,
    }
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    cpuinfo = Path("/proc/cpuinfo").read_text().splitlines() if Path("/proc/cpuinfo").exists() else []
    cpu = next(
        (line.split(":")[1].strip() for line in cpuinfo if line.startswith("model name")), platform.machine()
    )
    name = (
        torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else cpu
        if device.type == "cpu"
        else str(device)
    )
    return {
        "device": name,
        "device_type": device.type,
        "cpu": cpu,
        "threads": torch.get_num_threads(),
        "versions": versions,
    }


def write_json(results: Mapping[str, Any], path: Path | None) -> None:
    """One line for each item of a list, which keeps the file short and its diffs readable."""
    if path is None:
        return

    def lines(value: Any) -> str:
        return (
            "[\n" + ",\n".join(map(json.dumps, value)) + "\n]"
            if isinstance(value, list)
            else json.dumps(value)
        )

    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        "{\n" + ",\n".join(f"{json.dumps(key)}: {lines(value)}" for key, value in results.items()) + "\n}\n"
    )


def _memory_shortage(shapes: Shapes, contenders: int, device: torch.device) -> str | None:
    # Shared weights, two sets of gradients and temporaries, then each contender's state.
    needed = sum(map(math.prod, shapes)) * (16 + 10 * contenders)
    if device.type == "cuda":
        torch.cuda.empty_cache()
        available = torch.cuda.mem_get_info(device)[0]
    elif hasattr(os, "sysconf"):
        available = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") * 3 // 4
    else:
        available = 16 << 30
    return (
        f"it needs about {needed / 1e9:.0f} GB, and {available / 1e9:.0f} GB are free"
        if needed > available
        else None
    )


def _show_progress(message: str) -> None:
    print(
        f"\r\x1b[K{message}" if sys.stderr.isatty() else message + "\n", end="", file=sys.stderr, flush=True
    )
