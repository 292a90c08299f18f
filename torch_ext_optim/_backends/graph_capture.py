"""What a step must know while a CUDA graph is being captured."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

# Nothing tells us when a graph is gone, so what its replays use outside its own memory pool is kept for ever.
# That is a few scalars and the upload buffers. Its tables lie in the pool, like any temporary of a graph.
_kept_for_replays: list[Any] = []


def capturing_device() -> torch.device | None:
    """The device whose current stream is being captured, if one is."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return torch.device("cuda", torch.cuda.current_device())
    if torch.xpu.is_initialized() and torch.xpu.is_current_stream_capturing():
        return torch.device("xpu", torch.xpu.current_device())
    return None


def keep_for_replays(value: Any) -> None:
    _kept_for_replays.append(value)


def has_captured_steps() -> bool:
    return bool(_kept_for_replays)


def refusal(consequence: str) -> RuntimeError:
    return RuntimeError(
        f"Cannot capture this step in a CUDA graph: {consequence}. Take one eager step first."
    )


def refuse_host_tensors(hyperparameters: Mapping[str, Any]) -> None:
    """Refuse a hyperparameter that is a CPU tensor, because replays would not see it change."""
    for name, value in hyperparameters.items():
        parts = value if isinstance(value, tuple | list) else (value,)
        if any(isinstance(part, Tensor) and part.is_cpu for part in parts):
            raise RuntimeError(
                f"A CUDA graph would freeze {name}, a CPU tensor. Put it on the GPU, or pass a float."
            )
