"""Sweep block size, warps and cache hints on this GPU, and report the fastest launch settings."""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import torch_ext_optim

from .._backends.triton import settings as backend
from . import measure, suites
from .contenders import HYPERPARAMETERS
from .workloads import gpt2

Settings = dict[str, int]

# For each key of the settings: a dtype that has it, and the elements a thread that are worth trying.
_STORAGE = {
    "4": (torch.float32, (4, 8, 16)),
    "2": (torch.bfloat16, (8, 16)),
    "mixed": (torch.bfloat16, (8, 16)),
    "8": (torch.float64, (2, 4)),
}
_HINTS = (2, 4, 6)  # Sums of the flags in `triton_kernels/memory.py`.


def _geometries(per_thread: tuple[int, ...]) -> list[Settings]:
    return [
        {"block": 32 * warps * elements, "warps": warps} for elements in per_thread for warps in (4, 8, 16)
    ]


def _gpt2(dtype: torch.dtype) -> list[torch.Tensor]:
    params = [torch.randn(shape, dtype=dtype, device="cuda") for shape in gpt2()]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def _trial(
    label: str, live: Settings, make: Callable[[], Any], log: list[dict[str, Any]], candidate: Settings
) -> float:
    live.update(candidate)
    step = make().step
    step()
    milliseconds = 1e3 * measure.device_time(step, lambda: None, host_seconds=1e-3, repeats=25)
    log.append({"kernel": label, **live, "step_ms": round(milliseconds, 4)})
    print(log[-1], flush=True)
    return milliseconds


def sweep() -> list[dict[str, Any]]:
    """Leaves the winners in `backend.SETTINGS`, and returns every trial."""
    log: list[dict[str, Any]] = []
    for key, (dtype, per_thread) in _STORAGE.items():
        params = _gpt2(dtype)
        for rule, kind in (("adam", "AdamW"), ("sgd", "SGD")):
            make = partial(getattr(torch_ext_optim, kind), params, **HYPERPARAMETERS[kind])
            live = backend.SETTINGS[rule][key]
            trial = partial(
                _trial,
                f"{rule} {key}",
                live,
                partial(make, backend="triton", master_weights=key == "mixed"),
                log,
            )
            live["hints"] = 0
            live.update(min(_geometries(per_thread), key=trial))
            live.update(min([{"hints": hints} for hints in (0, *_HINTS)], key=trial))
    make = partial(torch_ext_optim.SGD, _gpt2(torch.float32), backend="triton", max_grad_norm=1.0)
    live = backend.SETTINGS["norm"]
    live.update(min(_geometries((16, 32)), key=partial(_trial, "norm", live, make, log)))
    return log


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m torch_ext_optim.bench.tune", description=__doc__)
    parser.add_argument("--write", action="store_true", help="make the winners this installation's settings")
    parser.add_argument(
        "--json", type=Path, metavar="FILE", help="write every trial, with hardware and versions"
    )
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("tuning needs a GPU")
    trials = sweep()
    suites.write_json({"machine": suites.describe_machine(torch.device("cuda")), "trials": trials}, args.json)
    chosen = json.dumps(backend.SETTINGS, indent=2) + "\n"
    print(chosen)
    if args.write:
        backend.SETTINGS_FILE.write_text(chosen)


if __name__ == "__main__":
    main()
