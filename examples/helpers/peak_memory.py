"""Measure and print the most memory that tensors take during a block of code. Shared by the examples."""

import contextlib
import gc
import itertools
import os
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def print_peak_memory(label: str) -> Iterator[None]:
    """Print "LABEL: peak memory 12.3 MB" when the block ends.

    Only tensors made inside the block count, so build the model there too. A GPU's allocator keeps this
    figure itself. On a CPU, torch's profiler records every allocation, which suits only a short run.
    """
    gc.collect()  # Older garbage would lower the figure if it were freed inside the block.
    if torch.cuda.is_available():
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        yield
        peak = torch.cuda.max_memory_allocated() - before
    else:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler logs its start and its stop.
        with torch.autograd.profiler.profile(profile_memory=True) as profiler:
            yield
        # Each of these events is an allocation, or a release with a negative size.
        events = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        peak = max(itertools.accumulate((event.nbytes() for event in events), initial=0))
    print(f"{label}: peak memory {peak / 1e6:.1f} MB", flush=True)
