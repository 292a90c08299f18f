"""Where a parameter's step count lives, and whether the host may read it."""

from typing import Any

import torch
from torch import Tensor

from .._routing import KERNEL_PATHS, Path
from .._state.counts import is_shared
from .._state.slots import Storage
from .._tensors.memory_layout import is_addressable
from .request import GroupSetup

_CPU = torch.device("cpu")


def counts_on_device(path: Path, device: torch.device, setup: GroupSetup, storage: Storage) -> bool:
    """Whether step counts stay on the parameter's device, never read by the host."""
    if device.type == "cpu":
        return path in KERNEL_PATHS or (setup.capturable and path != "aten")
    # A rule that needs no count has no `capturable` flag, yet a graph must not freeze its noise.
    only_for_noise = storage.stochastic and not storage.rule.counts_steps
    return path in ("triton", "aten") or setup.capturable or setup.sync_free or only_for_noise


def place_count(
    path: Path, device: torch.device, setup: GroupSetup, storage: Storage, count: Any, intercepted: bool
) -> tuple[torch.device, bool]:
    """The device for the step count, and whether the host may read the count."""
    if intercepted and isinstance(count, Tensor):
        return count.device, False  # Moving it would replace a real count with a traced one.
    if counts_on_device(path, device, setup, storage) and (device == _CPU or not is_shared(count)):
        return device, False
    return _CPU, not intercepted and (not isinstance(count, Tensor) or is_addressable(count))
