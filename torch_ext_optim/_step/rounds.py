"""The parts of a plan that are updated one after another."""

from abc import ABC, abstractmethod

from .._backends.interface import Controls, GradWrite, Operands
from .._rules.base import Hyper
from .batch import Batch


class Round(ABC):
    """Updates some of a plan's batches. All rounds are staged before any is updated."""

    @abstractmethod
    def stage(self, hypers: list[Hyper], grad_write: GradWrite) -> None:
        """Do all that can fail, such as compiling and uploading, and change nothing of the user's."""

    @abstractmethod
    def update(self, operands: dict[Batch, Operands], hypers: list[Hyper], controls: Controls) -> None:
        """`operands` has this step's tensors for every batch of the plan."""


class ElementwiseRound(Round):
    """Batches of elementwise rules whose tensors do not overlap. Each takes one pass of its runner."""

    def __init__(self, batches: list[Batch]) -> None:
        self._batches = batches

    def stage(self, hypers: list[Hyper], grad_write: GradWrite) -> None:
        for batch in self._batches:
            batch.runner.stage(batch.addresses, hypers, grad_write)

    def update(self, operands: dict[Batch, Operands], hypers: list[Hyper], controls: Controls) -> None:
        for batch in self._batches:
            batch.runner.update(operands[batch], hypers, controls)
