"""Which path a parameter takes, and why."""

import importlib
import warnings
from types import ModuleType
from typing import NamedTuple

import torch

from ._entry import Entry, Path
from ._options import Backend, Options

AUTO_TRITON_DEVICE = "cuda"


class Route(NamedTuple):
    """One line of `optimizer.explain()`."""

    name: str
    path: Path
    reason: str


def triton_backend() -> ModuleType:
    """Imported on first use: Triton may be missing, and it reads TRITON_INTERPRET on import."""
    return importlib.import_module("._backends.triton", __package__)


def check_backend_flags(backend: Backend, foreach: bool | None, fused: bool | None) -> None:
    if backend == "triton" and (foreach or fused is False):
        flag = "foreach=True" if foreach else "fused=False"
        raise ValueError(f'{flag} asks for the foreach backend, so it cannot go with backend="triton"')


class Router:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._obstacles: dict[torch.device, str | None] = {}
        self._warned = False

    def route(self, entry: Entry) -> tuple[Path, str]:
        backend, setup, device = self._options.backend, entry.setup, entry.param.device
        check_backend_flags(backend, setup.foreach, setup.fused)
        if entry.grad is not None and entry.grad.is_sparse:
            return "sparse", "the gradient is sparse"
        if backend == "foreach":
            return "foreach", 'backend="foreach" was asked for'
        if setup.foreach or setup.fused is False:
            return "foreach", f"{'foreach=True' if setup.foreach else 'fused=False'} was asked for"
        if backend == "triton" or device.type == AUTO_TRITON_DEVICE:
            obstacle = self._triton_obstacle(device) or entry.irregularity()
            if obstacle:
                return "foreach", obstacle
            return (
                "triton",
                'backend="triton" was asked for' if backend == "triton" else "it is on a CUDA device",
            )
        if setup.fused and device.type == "cpu":
            unsupported = self._options.lr_in_momentum or setup.writes_updates
            obstacle = "ATen has no single-pass op for this rule" if unsupported else entry.irregularity()
            return ("foreach", obstacle) if obstacle else ("aten", "fused=True was asked for on the CPU")
        return "foreach", f"it is on {device.type}, not on a CUDA device"

    def give_up_triton(self, device: torch.device, why: str) -> None:
        """Send this device's parameters to foreach from now on, or raise if Triton was demanded."""
        if self._options.backend == "triton":
            raise RuntimeError(f'backend="triton" cannot run on {device}: {why}')
        self._obstacles[device] = why
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"torch_ext_optim is using its slower foreach backend on {device}: {why}", stacklevel=2
            )

    def _triton_obstacle(self, device: torch.device) -> str | None:
        if device not in self._obstacles:
            try:
                obstacle = triton_backend().obstacle(device)
            except Exception as error:  # A broken or outdated Triton can raise anything.
                obstacle = f"Triton cannot be imported ({type(error).__name__}: {error})"
            if obstacle:
                self.give_up_triton(device, obstacle)
            self._obstacles[device] = obstacle
        return self._obstacles[device]
