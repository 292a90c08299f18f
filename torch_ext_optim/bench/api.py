"""The benchmark, from Python. Each function prints its tables, and returns what `--json` writes."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .suites import Run
from .timing.machine import choose_device
from .timing.training import model_device
from .timing.workloads import model_shapes


def benchmark(
    model: nn.Module | Iterable[Tensor],
    *,
    optimizers: Sequence[str] = ("AdamW",),
    modes: Sequence[str] = ("fp32",),
    peers: bool = False,
    device: str | torch.device | None = None,
    rounds: int = 7,
) -> dict[str, Any]:
    """Time steps on random tensors shaped like a model's trainable parameters. The model is not touched."""
    run = Run(choose_device(device), rounds, peers)
    run.add_steps({"model": model_shapes(model)}, optimizers, modes)
    return run.execute()


def benchmark_training(
    model: nn.Module,
    loss: Callable[[nn.Module], Tensor],
    *,
    optimizers: Sequence[str] = ("AdamW",),
    peers: bool = False,
    rounds: int = 7,
    chart: str | Path | None = None,
) -> dict[str, Any]:
    """Time whole training steps, and measure their peak memory, on the model's device.

    `loss` is called with a copy of the model, and returns that copy's loss on a batch. The model itself
    and torch's random generators are left as they were. `chart` names a picture to draw, with matplotlib.
    """
    if chart:
        from .output import charts

    model_shapes(model)
    device = model_device(model)
    run = Run(device, rounds, peers)
    run.add_training("model", model, loss, optimizers)
    on_cpu = device.type == "cpu"
    with (
        torch.random.fork_rng([] if on_cpu else [device], device_type="cuda" if on_cpu else device.type),
        torch.enable_grad(),
    ):
        results = run.execute()
    if chart:
        charts.draw(results["cases"], results["machine"]["device"], Path(chart))
    return results
