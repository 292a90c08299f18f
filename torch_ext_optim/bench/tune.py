"""Sweep block size, warps and cache hints on this GPU, and report the fastest settings that do not spill."""

import argparse
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

import torch_ext_optim

from .._backends.triton import settings
from . import offline
from .output.files import write_json
from .timing import clocks
from .timing.contenders import HYPERPARAMETERS
from .timing.machine import describe_machine
from .timing.turns import first_line
from .timing.workloads import gpt2

Settings = dict[str, int]
Trial = dict[str, Any]

# For each key of the settings: a dtype and options that have it, and the elements a thread worth trying.
_STORAGE: dict[str, tuple[torch.dtype, dict[str, Any], tuple[int, ...]]] = {
    "4": (torch.float32, {}, (4, 8, 16)),
    "2": (torch.bfloat16, {}, (8, 16)),
    "stochastic": (torch.bfloat16, {"stochastic_rounding": True}, (8, 16)),
    "mixed": (torch.bfloat16, {"master_weights": True}, (8, 16)),
    "8": (torch.float64, {}, (2, 4)),
}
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
        rule, *key = self.place
        return settings.SETTINGS[rule][key[0]] if key else settings.SETTINGS[rule]


def _kernels() -> Iterator[Kernel]:
    for rule, kind in (("adam", "AdamW"), ("sgd", "SGD")):
        for key, (dtype, options, per_thread) in _STORAGE.items():
            packed = {"state_bits": 8} if (rule, key) == ("adam", "stochastic") else {}
            yield Kernel((rule, key), kind, dtype, {**options, **packed}, per_thread)
    yield Kernel(("norm",), "SGD", torch.float32, {"max_grad_norm": 1.0}, (16, 32))


def spills(kernel: Kernel) -> bool:
    """Whether any variant that uses this kernel's live settings spills registers on sm_90."""
    is_norm, seen = kernel.name == "norm", set()
    for labels, launches in offline.variant_launches():
        for launch in launches if is_norm or labels["settings"] == kernel.place else ():
            if (launch.kernel.__name__ == "norm_kernel") == is_norm:
                compiled = offline.compile_for("sm_90", launch)
                if compiled.hash not in seen and offline.inspect_cubin(compiled).spilled_bytes:
                    return True
                seen.add(compiled.hash)
    return False


def _stopwatch(kernel: Kernel, rehearse: bool) -> Callable[[], float]:
    """Times a new optimizer's step, since an optimizer reads the settings when it first steps."""
    device = torch.device("cpu" if rehearse else "cuda")
    params = [
        torch.randn(shape, dtype=kernel.dtype, device=device) for shape in ([(64,)] if rehearse else gpt2())
    ]
    for param in params:
        param.grad = torch.randn_like(param)

    def seconds() -> float:
        options = {**HYPERPARAMETERS[kernel.kind], **kernel.options}
        step = getattr(torch_ext_optim, kernel.kind)(params, backend="triton", **options).step
        if rehearse:
            with offline.recorded_launches():
                return clocks.time_alone(step, device)
        step()
        return clocks.device_time(step, lambda: None, host_seconds=1e-3, repeats=25)

    return seconds


def tune(kernel: Kernel, seconds: Callable[[], float]) -> list[Trial]:
    """Leaves the winner in the live settings, or the old ones if none is fit. Returns every trial."""
    live, old = kernel.live, dict(kernel.live)
    trials: list[tuple[Settings, Trial]] = []

    def attempt(candidate: Settings) -> None:
        if any(candidate == tried for tried, _ in trials):
            return
        live.update(candidate)
        trial: Trial = {"kernel": kernel.name, **candidate}
        try:
            trial["step_ms"] = clocks.milliseconds(seconds())
        except Exception as error:  # A large block can exceed what the card has.
            trial["error"] = first_line(error)
        trials.append((candidate, trial))
        print(trial, flush=True)

    def fastest_first() -> list[tuple[Settings, Trial]]:
        return sorted((each for each in trials if "step_ms" in each[1]), key=lambda each: each[1]["step_ms"])

    attempt(old)
    for elements in kernel.per_thread:
        for warps in (4, 8, 16):
            attempt({**old, "block": 32 * warps * elements, "warps": warps})
    for geometry, _ in fastest_first()[:1] if "hints" in old else ():
        for hints in _HINTS:
            attempt({**geometry, "hints": hints})
    # Compiling every variant is the slow part, so it stops at the first candidate that passes.
    for candidate, trial in fastest_first():
        live.update(candidate)
        trial["spills"] = spills(kernel)
        trial["chosen"] = not trial["spills"]
        if trial["chosen"]:
            break
    else:
        live.update(old)
    return [trial for _, trial in trials]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m torch_ext_optim.bench.tune", description=__doc__)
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
    machine = describe_machine(torch.device("cpu" if args.rehearse else "cuda"))
    results: dict[str, Any] = {"machine": machine, "settings": settings.SETTINGS, "trials": []}
    unfit = []
    for kernel in _kernels():
        if not args.kernels or {kernel.place[0], kernel.name} & set(args.kernels):
            trials = tune(kernel, _stopwatch(kernel, args.rehearse))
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
