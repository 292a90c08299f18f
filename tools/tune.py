"""Sweep block size, warps and cache hints on this GPU, and report the fastest settings that do not spill.

Compiling takes far longer than timing, so other processes compile into Triton's disk cache, on every core.
"""

import argparse
import json
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, wait
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch

import torch_ext_optim
from torch_ext_optim._backends.triton import settings
from torch_ext_optim.bench.output.files import write_json
from torch_ext_optim.bench.timing import clocks
from torch_ext_optim.bench.timing.contenders import HYPERPARAMETERS
from torch_ext_optim.bench.timing.machine import describe_machine, usable_cores
from torch_ext_optim.bench.timing.turns import first_line
from torch_ext_optim.bench.timing.workloads import Shapes, gpt2

from . import offline

Settings = dict[str, int]
Trial = dict[str, Any]

# For each key of the settings: a dtype and options that use it, and the elements a thread worth trying.
# The low-memory formats come first, since their settings are untuned.
_STORAGE: dict[str, tuple[torch.dtype, dict[str, Any], tuple[int, ...]]] = {
    "stochastic": (torch.bfloat16, {}, (8, 16)),
    "mixed": (torch.bfloat16, {"master_weights": True}, (8, 16)),
    "4": (torch.float32, {}, (4, 8, 16)),
    "2": (torch.bfloat16, {"stochastic_rounding": False}, (8, 16)),
    "8": (torch.float64, {}, (2, 4)),
}
_CPU = torch.device("cpu")
_SMALL: Shapes = [(64,)]
_WARPS = (4, 8, 16)
_HINTS = (0, 2, 4, 6)  # Sums of the flags in `triton_kernels/memory.py`.


class Kernel(NamedTuple):
    """One entry of the settings, and a step whose time depends on it."""

    place: tuple[str, ...]
    kind: str
    dtype: torch.dtype
    options: dict[str, Any]
    per_thread: tuple[int, ...]

    @property
    def name(self) -> str:
        return " ".join(self.place)

    @property
    def live(self) -> Settings:
        """The entry itself, which every new optimizer in this process reads."""
        rule, *key = self.place
        return settings.SETTINGS[rule][key[0]] if key else settings.SETTINGS[rule]


def _kernels() -> Iterator[Kernel]:
    for rule, kind in (("adam", "AdamW"), ("sgd", "SGD")):
        for key, (dtype, options, per_thread) in _STORAGE.items():
            packed = {"state_bits": 8} if (rule, key) == ("adam", "stochastic") else {}
            yield Kernel((rule, key), kind, dtype, {**options, **packed}, per_thread)
    yield Kernel(("norm",), "SGD", torch.float32, {"max_grad_norm": 1.0}, (16, 32))


def _parameters(kernel: Kernel, shapes: Shapes, device: torch.device) -> list[torch.Tensor]:
    params = [torch.randn(shape, dtype=kernel.dtype, device=device) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def _new_step(kernel: Kernel, params: list[torch.Tensor]) -> clocks.Step:
    """A new optimizer's step, since an optimizer reads the settings only when it first steps."""
    options = {**HYPERPARAMETERS[kernel.kind], **kernel.options}
    return getattr(torch_ext_optim, kernel.kind)(params, backend="triton", **options).step


def precompile(kernel: Kernel, candidate: Settings) -> None:
    """In a worker, compile the step that will be timed. Only an sm_90 GPU then finds it in the cache."""
    kernel.live.update(candidate)
    with offline.recorded_launches() as launches:
        _new_step(kernel, _parameters(kernel, _SMALL, _CPU))()
    for launch in launches:
        offline.compile_for("sm_90", launch)


def spills(kernel: Kernel, candidate: Settings, share: slice) -> bool:
    """In a worker, whether any of this share of the variants that use the entry spills registers on sm_90."""
    kernel.live.update(candidate)
    is_norm = kernel.name == "norm"
    variants = [
        launch
        for labels, launches in offline.variant_launches()
        for launch in launches
        if launch.kernel.__name__ == ("norm_kernel" if is_norm else "update_kernel")
        and (is_norm or labels["settings"] == kernel.place)
    ]
    compiled = (offline.compile_for("sm_90", launch) for launch in variants[share])
    return any(offline.inspect_cubin(each).spilled_bytes for each in compiled)


def _seconds(kernel: Kernel, params: list[torch.Tensor]) -> float:
    step = _new_step(kernel, params)
    if params[0].device == _CPU:  # A rehearsal.
        with offline.recorded_launches():
            return clocks.time_alone(step, _CPU)
    step()
    return clocks.device_time(step, lambda: None, host_seconds=1e-3, repeats=25)


def tune(kernel: Kernel, seconds: Callable[[], float], pool: Executor, workers: int) -> list[Trial]:
    """Leaves the winner in the live settings, or the old ones if none is fit. Returns every trial."""
    old = dict(kernel.live)
    trials: list[tuple[Settings, Trial]] = []

    def attempt(candidates: list[Settings]) -> None:
        # A candidate that fails to compile in a worker fails again below, where its error is recorded.
        wait([pool.submit(precompile, kernel, candidate) for candidate in candidates])
        for candidate in candidates:
            kernel.live.update(candidate)
            trial: Trial = {"kernel": kernel.name, **candidate}
            try:
                trial["step_ms"] = clocks.milliseconds(seconds())
            except Exception as error:  # A large block can exceed what the card has.
                trial["error"] = first_line(error)
            trials.append((candidate, trial))
            print(trial, flush=True)

    def fastest_first() -> list[tuple[Settings, Trial]]:
        return sorted((each for each in trials if "step_ms" in each[1]), key=lambda each: each[1]["step_ms"])

    geometries = [
        {**old, "block": 32 * warps * elements, "warps": warps}
        for elements, warps in product(kernel.per_thread, _WARPS)
    ]
    attempt([old, *(geometry for geometry in geometries if geometry != old)])
    if "hints" in old and fastest_first():
        best, _ = fastest_first()[0]
        attempt([{**best, "hints": hints} for hints in _HINTS if hints != best["hints"]])
    # Compiling every variant is the slow part, so the search stops at the first candidate that passes.
    shares = [slice(first, None, workers) for first in range(workers)]
    for candidate, trial in fastest_first():
        trial["spills"] = any(list(pool.map(partial(spills, kernel, candidate), shares)))
        trial["chosen"] = not trial["spills"]
        if trial["chosen"]:
            kernel.live.update(candidate)
            break
    else:
        kernel.live.update(old)
    return [trial for _, trial in trials]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.tune", description=__doc__)
    add = parser.add_argument
    names = dict.fromkeys(name for kernel in _kernels() for name in (kernel.place[0], kernel.name))
    add("--kernels", nargs="+", choices=names, metavar="NAME", help=f"some of: {', '.join(names)}")
    add("--write", action="store_true", help="make the winners this installation's settings")
    add("--json", type=Path, metavar="FILE", help="write every trial, with hardware and versions")
    add("--rehearse", action="store_true", help="on a CPU: compile as usual, but time no kernel")
    args = parser.parse_args(argv)
    if args.rehearse and args.write:
        parser.error("a rehearsal's winners mean nothing, so it cannot --write")
    if not (args.rehearse or torch.cuda.is_available()):
        parser.error("tuning needs a GPU")
    device, shapes, workers = torch.device("cuda"), gpt2(), usable_cores()
    if args.rehearse:
        device, shapes, workers = _CPU, _SMALL, 1
    machine = describe_machine(device)
    results: dict[str, Any] = {"machine": machine, "settings": settings.SETTINGS, "trials": []}
    unfit = []
    # Spawned, since forking a process that uses CUDA is unsafe.
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for kernel in _kernels():
            if not args.kernels or {kernel.place[0], kernel.name} & set(args.kernels):
                seconds = partial(_seconds, kernel, _parameters(kernel, shapes, device))
                trials = tune(kernel, seconds, pool, workers)
                unfit += [] if any(trial.get("chosen") for trial in trials) else [kernel.name]
                results["trials"] += trials
                write_json(results, args.json)
    chosen = json.dumps(settings.SETTINGS, indent=2) + "\n"
    print(chosen)
    if args.write:
        settings.SETTINGS_FILE.write_text(chosen)
    if unfit:
        raise SystemExit(
            f"Every setting failed or spilled for {', '.join(unfit)}, which keep their old ones."
        )


if __name__ == "__main__":
    main()
