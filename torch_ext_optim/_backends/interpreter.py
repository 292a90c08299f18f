"""Runs the kernels on CPU tensors, under TRITON_INTERPRET=1."""

import ctypes
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class InterpreterLink:
    """The same interface as `cuda.CudaLink`."""

    captured = False

    def __init__(self, device: torch.device) -> None:
        pass

    def begin_step(self) -> None:
        pass

    def hold(self, table: Tensor) -> Tensor:
        return table

    def upload(self, table: Tensor, data: bytes) -> None:
        ctypes.memmove(table.data_ptr(), data, table.nbytes)

    def bind(
        self,
        kernel: Any,
        programs: int,
        args: tuple[Any, ...],
        constants: dict[str, Any],
        options: dict[str, Any],
    ) -> Callable[..., None]:
        def launch(*args: Any) -> None:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", RuntimeWarning)  # NumPy reports each inf and NaN.
                kernel[(programs,)](*args, **constants, **options)

        return launch
