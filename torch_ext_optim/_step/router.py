"""Which path a parameter takes, and why. `explain()` shows the same answers."""

import importlib
import warnings
from collections.abc import Collection, Mapping
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._backends.interface import BatchKind, CompileError
from .._backends.native import compiler
from .._backends.tensor_ops import aten
from .._options import Backend, Options
from .._routing import KERNEL_PATHS, Path
from .._rules.base import Rule
from .._state.counts import is_shared
from .._state.parameter import irregularity
from .._state.slots import GRAD, WEIGHT, Storage
from .._tensors.dtypes import arithmetic_dtype
from . import count_placement
from .request import GroupSetup

AUTO_TRITON_DEVICE = "cuda"
_KERNEL_COUNT_DTYPES = (torch.float32, torch.float64, torch.int32, torch.int64)
_KERNEL_NAMES = {"triton": "Triton", "native": "its C kernel"}
_REMEDIES = {
    "triton": "Triton must be installed, with a C compiler, Python.h and a cache folder that it can write.",
    "native": "The kernel needs Linux, gcc 9 or later or clang as $CC, and a $TMPDIR that can run programs.",
}


def triton_module(name: str) -> ModuleType:
    """Imported on first use: Triton may be missing, and it reads TRITON_INTERPRET on import."""
    return importlib.import_module(f".._backends.triton.{name}", __package__)


def check_backend_flags(backend: Backend, foreach: bool | None, fused: bool | None) -> None:
    if backend in KERNEL_PATHS and (foreach or fused is False):
        flag = "foreach=True" if foreach else "fused=False"
        raise ValueError(f'{flag} asks for the foreach backend, so it cannot go with backend="{backend}"')


class Router:
    """One optimizer's choice of paths. It remembers the devices and the kinds whose kernels cannot run."""

    def __init__(self, options: Options) -> None:
        self._backend = options.backend
        self._device_obstacles: dict[tuple[Path, torch.device], str | None] = {}
        self.build_failures: dict[BatchKind, str] = {}
        self._warned_of: set[Path] = set()

    def route(
        self,
        setup: GroupSetup,
        tensors: Mapping[str, Tensor],
        storage: Storage,
        count: Any,
        intercepted: bool,
        build_failure: str | None = None,
    ) -> tuple[Path, str]:
        """The path for one parameter's tensors, and the reason. A `build_failure` rules out the kernels."""
        device = tensors[WEIGHT].device
        check_backend_flags(self._backend, setup.foreach, setup.fused)
        if GRAD in tensors and tensors[GRAD].is_sparse:
            return "sparse", "the gradient is sparse"
        if self._backend == "foreach":
            return "foreach", 'backend="foreach" was asked for'
        if intercepted:
            return "foreach", "a tracer or a dispatch mode must see every op"

        oddity = irregularity(tensors, storage)
        if is_shared(count) and device.type != "cpu":
            oddity = "its step count is in shared memory"
        kernels, reason = self._wanted_kernels(setup, tensors[WEIGHT], storage)
        if kernels:
            obstacle = build_failure or self._device_obstacle(kernels, device)
            if oddity and not obstacle:  # ATen's op could not take these tensors either.
                return "foreach", oddity
            obstacle = obstacle or _unsuited(kernels, storage, count)
            if not obstacle:
                return kernels, reason
            if self._backend == kernels:
                return "foreach", obstacle
            reason = obstacle
        return _among_tensor_ops(setup, tensors, storage, oddity, reason)

    def give_up(self, error: CompileError) -> None:
        """Send parameters of the error's kind to tensor ops from now on, unless the kernels were demanded."""
        if error.kind in self.build_failures:  # Planning again would meet the same error for ever.
            raise error
        self._report_fallback(error.kind.path, error.kind.device, str(error))
        self.build_failures[error.kind] = str(error)

    def forget_other_rules(self, rules: Collection[Rule]) -> None:
        failures = self.build_failures.items()
        self.build_failures = {kind: why for kind, why in failures if kind.storage.rule in rules}

    def _report_fallback(self, kernels: Path, device: torch.device, why: str) -> None:
        """Raise if the kernels were demanded. Otherwise warn once, unless the fallback is ordinary."""
        if self._backend == kernels:
            raise RuntimeError(f'backend="{kernels}" cannot run on {device}: {why}')
        if kernels in self._warned_of:
            return
        has_replicas = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        if kernels == "native" and not has_replicas and compiler.is_absent():
            return  # The C kernel is optional, and `explain()` gives the reason.
        self._warned_of.add(kernels)
        lines = [f"torch_ext_optim is using torch's ops and not {_KERNEL_NAMES[kernels]} on {device}: {why}"]
        if has_replicas:
            lines.append("The two round differently, so replicas drift apart unless all take the same path.")
        lines.append(_REMEDIES[kernels])
        lines.append('explain() lists the parameters. To choose torch\'s ops, pass backend="foreach".')
        warnings.warn("\n".join(lines), stacklevel=2)

    def _wanted_kernels(self, setup: GroupSetup, param: Tensor, storage: Storage) -> tuple[Path | None, str]:
        """The kernels that the options and the device call for, if any, and the reason either way."""
        if self._backend != "auto":
            return self._backend, f'backend="{self._backend}" was asked for'
        if setup.foreach or setup.fused is False:
            return None, f"{'foreach=True' if setup.foreach else 'fused=False'} was asked for"
        if param.device.type == AUTO_TRITON_DEVICE:
            return "triton", "it is on a CUDA device"
        if param.is_cpu and setup.fused:
            return "native", "fused=True was asked for on the CPU"
        if param.is_cpu and (param.itemsize == 2 or not storage.is_plain):
            return "native", "it is on the CPU, and is 16-bit or has a low-memory format"
        if param.is_cpu and storage.rule.recipe:
            return "native", "it is on the CPU, and uses Muon"
        reason = f"it is on {param.device.type}, not on a CUDA device"
        if param.is_cpu and storage.rule.c_file and not compiler.is_absent():
            reason += "; fused=True would use the C kernel"
        return None, reason

    def _device_obstacle(self, kernels: Path, device: torch.device) -> str | None:
        """Why no variant of these kernels can run on this device, if none can."""
        if (kernels, device) not in self._device_obstacles:
            find_obstacle = _triton_obstacle if kernels == "triton" else compiler.obstacle
            self._device_obstacles[kernels, device] = find_obstacle(device)
        obstacle = self._device_obstacles[kernels, device]
        if obstacle:
            self._report_fallback(kernels, device, obstacle)
        return obstacle


def _triton_obstacle(device: torch.device) -> str | None:
    try:
        triton_module("kernels")
        return triton_module("launchers").obstacle(device)
    except Exception as error:  # A broken or outdated Triton can raise anything.
        return f"Triton cannot be imported ({type(error).__name__}: {error})"


def _unsuited(kernels: Path, storage: Storage, count: Any) -> str | None:
    if isinstance(count, Tensor) and count.dtype not in _KERNEL_COUNT_DTYPES:
        return f"its step count is {count.dtype}"
    return "the rule has no C kernel" if kernels == "native" and not storage.rule.c_file else None


def _among_tensor_ops(
    setup: GroupSetup, tensors: Mapping[str, Tensor], storage: Storage, oddity: str | None, no_kernels: str
) -> tuple[Path, str]:
    """Choose between foreach ops and ATen's single-pass op. `no_kernels` says why our kernels are not used.

    Foreach ops need fp32 copies of 16-bit tensors to round only once, so ATen's op is faster for those.
    """
    rule, dtype, device = storage.rule, tensors[WEIGHT].dtype, tensors[WEIGHT].device
    dtypes = {slot.dtype or dtype for slot in storage.slots} | {tensor.dtype for tensor in tensors.values()}
    is_plain_16_bit = dtype.itemsize == 2 and dtypes == {dtype} and storage.is_plain
    # In these cases the op is given widened copies of whatever it cannot take as it is stored.
    may_widen = setup.fused or (dtype.itemsize == 2 and storage.stochastic)
    if not may_widen and not is_plain_16_bit:
        return "foreach", no_kernels
    if oddity:
        return "foreach", oddity
    host_reads_counts = not count_placement.counts_on_device("aten", device, setup, storage)
    if setup.writes_updates or not rule.has_single_pass(host_reads_counts):
        return "foreach", f"{no_kernels}, and ATen has no single-pass op for this rule"
    if not aten.is_right(rule, device, arithmetic_dtype(dtype) if may_widen else dtype):
        return "foreach", f"{no_kernels}, and ATen's single-pass op is missing or wrong for {dtype} here"
    wish = "fused=True was asked for" if setup.fused else f"ATen's single-pass op is the fastest for {dtype}"
    return "aten", f"{no_kernels}, and {wish}"
