"""The benchmark, from Python. Each function prints its tables, and returns what `--json` writes."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .suites import Run
from .timing.machine import choose_device
from .timing.muon import Overrides
from .timing.training import model_device
from .timing.workloads import model_shapes, model_workload


def _execute(run: Run) -> dict[str, Any]:
    results = run.execute()
    if run.errors:
        raise run.errors[0]
    return results


def benchmark(
    model: nn.Module | Iterable[Tensor],
    *,
    optimizers: Sequence[str] = ("AdamW",),
    modes: Sequence[str] = ("fp32",),
    overrides: Overrides | None = None,
    peers: bool = False,
    device: str | torch.device | None = None,
    rounds: int = 7,
) -> dict[str, Any]:
    """Time the optimizer's step alone, ours beside torch's, and print a table for each case.

    The steps run on random tensors with the shapes of the model's trainable parameters, so the model is
    not touched, and may be on the "meta" device. Each contender's result is checked before it is timed.

    Args:
        model: a module, or the parameters themselves.
        optimizers: any of "SGD", "Adam", "AdamW" and "Muon". Muon takes the matrices that `muon_groups`
            gives it, and AdamW the rest.
        modes: the kinds of step. "fp32", "bf16" and "fp16" are plain steps, whatever the model's own dtype.
            In 16 bits ours rounds stochastically, as it does by default, and the rivals round to the nearest.
            "clip" adds gradient clipping, "ema" a weight average, "clip-ema" both, and "master" fp32 master
            weights. "low-memory" compares the low-memory formats. "dtensor" and "dtensor-clip" step DTensors,
            as under FSDP2. "changing" moves the gradients on every step, and "graph" replays a CUDA graph.
        overrides: yours for `muon_groups`. Their routing and layouts are timed, with the benchmark's own
            learning rate and other hyperparameters.
        peers: also time `torch.compile` and the other optimizer libraries that are installed.
        device: where to step. The default is "cuda" if there is one, and otherwise "cpu".
        rounds: how many timed turns each contender gets, at least 2.

    Returns:
        What `--json` writes. `results["cases"]` has a dict for each optimizer and mode, whose "results"
        maps each contender's name to its figures, such as "wall_ms", "noise" and "right".
        `results["failed"]` names any row of ours that raised or gave a wrong result.

    Example:
        >>> results = benchmark(torch.nn.Linear(512, 512), modes=["fp32", "clip"])
        >>> milliseconds = results["cases"][0]["results"]["ours"]["wall_ms"]
    """
    run = Run(choose_device(device), rounds, peers)
    run.add_steps({"model": model_workload(model, "Muon" in optimizers, overrides)}, optimizers, modes)
    return _execute(run)


def benchmark_training(
    model: nn.Module,
    loss: Callable[[nn.Module], Tensor],
    *,
    optimizers: Sequence[str] = ("AdamW",),
    modes: Sequence[str] = ("plain",),
    overrides: Overrides | None = None,
    peers: bool = False,
    rounds: int = 7,
    chart: str | Path | None = None,
) -> dict[str, Any]:
    """Time whole training steps and measure their peak memory, with torch's optimizers and with ours.

    Each contender trains its own deep copy of the model, on the model's device, and a table is printed.
    The low-memory contenders cast their copy, and the float tensors that it is called with, to bf16.
    The model itself and torch's random generators are left as they were.

    Args:
        model: a module whose trainable parameters are all on one device.
        loss: a function that is given a copy of the model, and returns that copy's loss on one batch.
        optimizers: any of "SGD", "Adam", "AdamW" and "Muon".
        modes: the loops to time. "plain" only steps, "clip" also clips the gradients' norm to 1, "ema" keeps
            a weight average, and "clip-ema" does both.
        overrides: yours for `muon_groups`. Their routing and layouts are timed, with the benchmark's own
            learning rate and other hyperparameters.
        peers: also train with the 8-bit optimizers, or the Muon, of the other libraries that are installed.
        rounds: how many timed turns each contender gets, at least 2.
        chart: the path of a picture to draw. This needs matplotlib.

    Returns:
        What `--json` writes. `results["cases"]` has a dict for each optimizer and mode, whose "results"
        maps each contender's name to its figures, such as "wall_ms", "peak_bytes", "bytes_per_parameter"
        and "moved_share".
        `results["failed"]` names any row of ours that raised or gave a wrong result.

    Example:
        >>> inputs = torch.randn(32, 512)
        >>> results = benchmark_training(torch.nn.Linear(512, 512), lambda copy: copy(inputs).square().mean())
        >>> peak = results["cases"][0]["results"]["ours stochastic 8-bit"]["peak_bytes"]
    """
    if chart:  # Imported first, so that a missing matplotlib does not waste a run.
        from .output import charts

    model_shapes(model)  # Refuses a model with nothing to train.
    device = model_device(model)
    run = Run(device, rounds, peers)
    run.add_training("model", model, loss, optimizers, modes, overrides)
    on_cpu = device.type == "cpu"
    with (
        torch.random.fork_rng([] if on_cpu else [device], device_type="cuda" if on_cpu else device.type),
        torch.enable_grad(),
    ):
        results = _execute(run)
    if chart and (cases := [case for case in results["cases"] if case["results"]]):
        charts.draw(cases, results["machine"]["device"], Path(chart))
    return results
