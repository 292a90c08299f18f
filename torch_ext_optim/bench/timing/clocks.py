"""Clocks, in seconds."""

import statistics
from collections.abc import Callable, Sequence
from itertools import pairwise
from time import perf_counter
from typing import Any, NamedTuple

import torch

Step = Callable[[], Any]
BURST_SECONDS = 0.02  # The length of one turn, unless a single step takes longer.
# Fewer than five turns show only a part of the noise, so what they show is widened by these factors.
_WIDENING = {2: 8, 3: 3, 4: 1.5}


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def time_alone(step: Step, device: torch.device) -> float:
    synchronize(device)
    start = perf_counter()
    step()
    synchronize(device)
    return perf_counter() - start


class Stopwatch:
    """Marks moments on the device's own timeline, without making the host wait."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._marks: list[Any] = []

    def mark(self) -> None:
        if self._device.type == "cpu":
            self._marks.append(perf_counter())
        else:
            self._marks.append(torch.Event(self._device, enable_timing=True))
            self._marks[-1].record()

    def laps(self) -> list[float]:
        if self._device.type == "cpu":
            return [end - start for start, end in pairwise(self._marks)]
        synchronize(self._device)
        return [start.elapsed_time(end) / 1e3 for start, end in pairwise(self._marks)]


class Burst(NamedTuple):
    wall: float
    host: float


def steps_to_fill(seconds: float, step_seconds: float, device: torch.device) -> int:
    return max(1 if device.type == "cpu" else 3, round(seconds / step_seconds))


def time_burst(step: Step, between: Step, steps: int, device: torch.device) -> Burst:
    """The mean time of steps issued back to back, as in training, less the host's time in `between`.

    A GPU keeps working during `between`, so the result can fall below the step's device time. The caller
    then reports the device time instead.
    """
    watch, host, outside = Stopwatch(device), 0.0, 0.0
    if device.type != "cpu":
        synchronize(device)
        step()  # Fills the queue, so that the clock starts in the steady state.
    watch.mark()
    for _ in range(steps):
        start = perf_counter()
        between()
        middle = perf_counter()
        step()
        host += perf_counter() - middle
        outside += middle - start
    watch.mark()
    return Burst((watch.laps()[0] - outside) / steps, host / steps)


def device_time(step: Step, between: Step, host_seconds: float, repeats: int = 5) -> float:
    """From the start of a step's GPU work to its end, when all of it is already queued."""
    times = []
    for _ in range(repeats):
        first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        between()
        # Holds the GPU up while the host queues the step. In cycles; torch has no public call for it.
        torch.cuda._sleep(int((2 * host_seconds + 1e-3) * 2e9))
        first.record()
        step()
        last.record()
        last.synchronize()
        times.append(first.elapsed_time(last) / 1e3)
    return statistics.median(times)


def milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1e3, 4)


def noise(seconds: Sequence[float]) -> float:
    """How far one contender seems to beat itself: a slow turn's time over a fast turn's, less one.

    The slowest fifth of the turns and the fastest tenth are left out, since the median ignores them too.
    """
    ordered, turns = sorted(seconds), len(seconds)
    fast, slow = ordered[turns // 10], ordered[-1 - turns // 5]
    return _WIDENING.get(turns, 1) * (slow / fast - 1)


def median_and_noise(seconds: Sequence[float], at_least: float = 0.0) -> dict[str, Any]:
    return {
        "wall_ms": milliseconds(max(statistics.median(seconds), at_least)),
        "noise": round(noise([max(turn, at_least) for turn in seconds]), 3),
    }
