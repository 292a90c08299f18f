"""The interface between the step and a backend."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from .._batch import Operands
from .._inputs import Controls, GradWrite
from .._rules.base import Hyper

_LARGEST_OFFSET = 1 << 40  # Bytes. No gradient lies further into its storage.


class CompileError(RuntimeError):
    def __init__(self, device: torch.device, cause: Exception) -> None:
        super().__init__(f"its kernels do not compile ({type(cause).__name__}: {cause})")
        self.device = device


class Runner(ABC):
    """Updates one batch. It is built from the batch's entries, and must keep none of their tensors."""

    @abstractmethod
    def stage(self, operands: Operands, hypers: list[Hyper], grad_write: GradWrite) -> None:
        """Do all that can fail, changing nothing. Every step starts with this."""

    @abstractmethod
    def sum_squares(self, operands: Operands) -> Tensor:
        """The sum of the squared gradients, as a 0-dim tensor on the batch's device."""

    @abstractmethod
    def update(self, operands: Operands, hypers: list[Hyper], controls: Controls) -> None:
        """Advance the counts, the state and the weights of the parameters that have a gradient."""


def refuse_freed(grads: list[Tensor], starts: list[int]) -> None:
    """`starts` are their addresses. A view of freed storage has only its offset for one."""
    if min(starts, default=_LARGEST_OFFSET) < _LARGEST_OFFSET and any(
        start == grad.storage_offset() * grad.itemsize and grad.numel() for grad, start in zip(grads, starts)
    ):
        raise RuntimeError("Cannot step: the storage of a gradient has been freed")
