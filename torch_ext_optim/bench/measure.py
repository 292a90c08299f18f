"""Clocks and counters. Times are in seconds."""

import os
import statistics
from collections.abc import Callable
from itertools import accumulate
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

Step = Callable[[], Any]


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def time_alone(step: Step, device: torch.device) -> float:
    synchronize(device)
    start = perf_counter()
    step()
    synchronize(device)
    return perf_counter() - start


def time_burst(step: Step, between: Step, steps: int, device: torch.device) -> tuple[float, float]:
    """Wall and host time a step, over steps issued back to back as in training.

    Host time leaves `between` out. On a GPU wall time cannot, since the GPU works on meanwhile.
    """

    def burst() -> float:
        host = 0.0
        for _ in range(steps):
            between()
            start = perf_counter()
            step()
            host += perf_counter() - start
        return host / steps

    if device.type == "cpu":
        return (burst(),) * 2
    first, last = (torch.Event(device, enable_timing=True) for _ in range(2))
    synchronize(device)
    step()  # Fills the queue, so that the clock starts in the steady state.
    first.record()
    host = burst()
    last.record()
    last.synchronize()
    return first.elapsed_time(last) / 1e3 / steps, host


def device_time(step: Step, between: Step, host_seconds: float, repeats: int = 5) -> float:
    """From the start of a step's GPU work to its end, when all of it is already queued."""
    times = []
    for _ in range(repeats):
        first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        between()
        torch.cuda._sleep(int((2 * host_seconds + 1e-3) * 2e9))  # In cycles.
        first.record()
        step()
        last.record()
        last.synchronize()
        times.append(first.elapsed_time(last) / 1e3)
    return statistics.median(times)


def _quieten_profiler() -> None:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it logs each start and stop, over the progress line.


def count_launches(step: Step) -> int | None:
    """Kernels, not counting copies. None where the profiler cannot see the GPU."""
    _quieten_profiler()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        step()
        torch.cuda.synchronize()
    on_gpu = [event.name for event in profiler.events() or () if event.device_type.name == "CUDA"]
    return sum(not name.startswith(("Memcpy", "Memset", "Optimizer.")) for name in on_gpu) or None


def peak_extra_bytes(step: Step, device: torch.device) -> int | None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    if device.type != "cpu":
        return None
    _quieten_profiler()
    with torch.autograd.profiler.profile(profile_memory=True) as profiler:
        step()
    results: Any = profiler.kineto_results
    changes = sorted(
        (event.start_ns(), event.nbytes()) for event in results.events() if event.name() == "[memory]"
    )
    return max(accumulate((change for _, change in changes), initial=0))


def held_bytes(value: Any, seen: set[int]) -> int:
    """The bytes of all tensors reachable from `value`, through containers, wrappers and attributes."""
    if id(value) in seen:
        return 0
    seen.add(id(value))
    if isinstance(value, Tensor) and not hasattr(value, "__tensor_flatten__"):
        return value.nbytes
    if isinstance(value, list | tuple):
        return sum(held_bytes(item, seen) for item in value)
    members = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return sum(held_bytes(member, seen) for member in members.values())


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read plus written a second, by a 1 GiB copy."""
    source = torch.rand(1 << 28, device=device)
    target = source.clone()
    steps = 1 if device.type == "cpu" else 10
    times = [time_burst(lambda: target.copy_(source), lambda: None, steps, device)[0] for _ in range(7)]
    return 2 * source.nbytes / statistics.median(times)
