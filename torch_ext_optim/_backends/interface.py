"""What the step and a backend tell each other."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from .._routing import Path
from .._rules.base import Hyper
from .._state.slots import WEIGHT, Storage
from .._tensors.dtypes import arithmetic_dtype
from .._tensors.memory_layout import Form
from .._tensors.sharding import Sharding
from .._tensors.unwrap import Wrapping

# What a step leaves in `.grad`. The C kernel numbers these in this order.
GradWrite = Literal["keep", "zero", "unscale"]
# A batch's tensors for one step: a list for each name, with an entry for each parameter. The names are
# WEIGHT, GRAD and the state's keys. DTensors appear as their local shards, and complex tensors as real views.
Operands = dict[str, list[Tensor]]


class BatchKind(NamedTuple):
    """What the parameters of a batch have in common. Parameters of one kind can be updated together."""

    path: Path
    device: torch.device
    storage: Storage
    dtypes: tuple[tuple[str, torch.dtype], ...]  # Each operand's name and dtype: WEIGHT, GRAD, then state.
    count_device: torch.device
    host_reads_counts: bool  # Reading the step counts, or whether to skip, does not wait for a device.
    addressable: bool  # The operands, sparse gradients aside, are ordinary memory.
    dense_grads: bool  # The gradients have no gaps, and no two of their elements are one memory location.
    has_wrappers: bool  # An operand is a subclass, such as a quantised weight, that we can only copy.
    unwrapped: bool  # The operands are views or copies of the user's tensors, not those tensors.
    intercepted: bool  # A tracer or a dispatch mode is watching every op.
    sharding: Sharding | None  # Set only if the gradient norm needs it.

    @property
    def arithmetic(self) -> torch.dtype:
        return arithmetic_dtype(dict(self.dtypes)[WEIGHT])


class Roster(NamedTuple):
    """What differs among the parameters of a batch. Each list has an entry for each parameter."""

    groups: list[int]  # Indices into the step's `hypers`.
    forms: list[Form]
    first_elements: list[int]  # Where each starts in its whole tensor: 0 unless it is a shard.
    wrappings: list[Wrapping]


class Addresses(NamedTuple):
    """Where a batch's operands are. A field is replaced when a tensor moves, so `is` detects a move."""

    written: dict[str, list[int]]  # Of the weights and the state, by operand name.
    grads: list[int]


class Controls(NamedTuple):
    """What an update does beside its rule. The tensors are 0-dim, and None where nothing is to be done."""

    unscale: Tensor | None = None  # The inverse of a GradScaler's scale.
    clip: Tensor | None = None  # The factor that brings the norm down to `max_grad_norm`.
    skip: Tensor | None = None
    grad_write: GradWrite = "keep"
    max_grad_value: float | None = None
    advance_counts: bool = True  # False where an earlier pass of this step has advanced them.


class Decision(NamedTuple):
    """The last step's norm and what followed from it.

    These 0-dim tensors are written in place, so that a CUDA graph's replays show in them.
    """

    norm: Tensor
    clip: Tensor
    skip: Tensor
    skipped: Tensor  # How many steps have been skipped in all.


class Squares(NamedTuple):
    """A batch's squared gradients, summed in runs. No run crosses from one parameter into the next."""

    sums: Tensor  # One for each run, on the batch's device. The runner's next step may overwrite them.
    owners: Callable[[], list[int]]  # For each run, its parameter's index in the batch. Holds no tensor.

    def total(self) -> Tensor:
        # On a CPU, `sum` would split a long table among threads, and its last bits would depend on them.
        return self.sums.cumsum(0)[-1] if self.sums.is_cpu and len(self.sums) else self.sums.sum()


class CompileError(RuntimeError):
    """The kernels for `kind` cannot be built. Parameters of that kind then take another path."""

    def __init__(self, kind: BatchKind, cause: Exception) -> None:
        super().__init__(f"its kernels cannot be built ({type(cause).__name__}: {cause})")
        self.kind = kind


class Decider(Protocol):
    """A runner whose kernels can get from the gradients to a `Decision` with no tensor op."""

    def decide(self, decision: Decision, scaler: Controls, is_first: bool, is_last: bool) -> Squares:
        """Add this batch's gradients to the norm. The last batch also fills in the rest of `decision`."""


class Runner(ABC):
    """Updates one batch on every step, and keeps none of the user's tensors alive in between."""

    def stage(self, addresses: Addresses, hypers: list[Hyper], grad_write: GradWrite) -> None:  # noqa: B027
        """Compile and upload, changing nothing of the user's. All batches are staged before any update."""

    def deciders(self) -> list[Decider]:
        """This runner, if it is a `Decider`."""
        return []

    @abstractmethod
    def sum_squares(self, operands: Operands) -> Squares:
        """Read each gradient once, for the norm."""

    @abstractmethod
    def update(self, operands: Operands, hypers: list[Hyper], controls: Controls) -> None:
        """Advance the counts, the state and the weights. `hypers` has an entry for each param group."""


MakeRunner = Callable[[Roster], Runner]


def picker(indices: Sequence[int]) -> Callable[[Any], Any]:
    """A fast function that takes a list, and returns a list of its items at these ascending indices."""
    if not indices:
        return itemgetter(slice(0))
    if indices[-1] - indices[0] == len(indices) - 1:
        return itemgetter(slice(indices[0], indices[-1] + 1))
    scattered = itemgetter(*indices)
    return lambda items: list(scattered(items))
