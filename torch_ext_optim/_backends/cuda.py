"""All that only runs on a GPU: streams, pinned uploads, launches and graph capture."""

import ctypes
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

# A graph reads its tables and upload buffers on every replay, and nothing tells us when it is gone.
_kept_for_replays: list[Any] = []


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def keep_for_replays(*objects: Any) -> None:
    _kept_for_replays.append(objects)


def capture_refusal(consequence: str) -> RuntimeError:
    return RuntimeError(
        f"Cannot capture this step in a CUDA graph: {consequence}. Take one eager step first."
    )


def refuse_host_tensors(hyperparameters: Mapping[str, Any]) -> None:
    """Whoever passes a tensor expects to change it between replays, but a CPU one is read only once."""
    for name, value in hyperparameters.items():
        parts = value if isinstance(value, tuple | list) else (value,)
        if any(isinstance(part, Tensor) and part.is_cpu for part in parts):
            raise RuntimeError(
                f"A CUDA graph would freeze {name}, a CPU tensor. Put it on the GPU, or pass a float."
            )


class CudaLink:
    """One runner's way to its GPU."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._tables: list[Tensor] = []
        self._streams: set[int] = set()
        self._stream = 0
        self.captured = False  # Once set, replays rewrite the tables without our knowing.
        self.begin_step()

    def begin_step(self) -> None:
        self._stream = torch._C._cuda_getCurrentRawStream(self._device.index)
        if is_capturing():
            if self._device.index != torch.cuda.current_device():
                raise RuntimeError(
                    f"This CUDA graph would not replay the update of the parameters on {self._device}"
                )
            self.captured = True
        elif self._stream not in self._streams:
            # The user orders steps on different streams, since they share the weights. What is left
            # to us is that the allocator must not reuse a table while this stream still reads it.
            self._streams.add(self._stream)
            for table in self._tables:
                table.record_stream(torch.cuda.current_stream(self._device))

    def hold(self, table: Tensor) -> Tensor:
        self._tables.append(table)
        return table

    def upload(self, table: Tensor, data: bytes) -> None:
        # A pageable copy would wait for all queued work. torch does not hand this buffer out again
        # until the copy has finished.
        pinned = torch.empty(table.shape, dtype=table.dtype, device="cpu", pin_memory=True)
        ctypes.memmove(pinned.data_ptr(), data, pinned.nbytes)
        table.copy_(pinned, non_blocking=True)
        if is_capturing():
            keep_for_replays(pinned)

    def bind(
        self,
        kernel: Any,
        programs: int,
        args: tuple[Any, ...],
        constants: dict[str, Any],
        options: dict[str, Any],
    ) -> Callable[..., None]:
        """Compile and load a kernel. The result launches it, given arguments like `args`."""
        # Triton works on the current device, whatever its arguments.
        with torch.cuda.device(self._device):
            compiled = kernel.warmup(*args, grid=(programs,), **constants, **options)
            # Launching the compiled kernel skips Triton's binding of arguments, which costs tens of µs.
            run = compiled[(programs, 1, 1)]
        ordered = [constants[name] for name in kernel.arg_names[len(args) :]]

        def launch(*args: Any) -> None:
            # Given a tensor, Triton would ask the driver about its pointer on every launch.
            plain = [arg if type(arg) is int else arg.data_ptr() for arg in args]
            previous = torch.cuda._exchange_device(self._device.index)
            try:
                run(*plain, *ordered, stream=self._stream)
            finally:
                torch.cuda._maybe_exchange_device(previous)

        return launch
