"""What one step is given, whether by an optimizer or by a functional call."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from .._options import Formats
from .._rules.base import Hyper, Rule
from .._state.slots import State


class GroupSetup(NamedTuple):
    """The part of a param group on which a plan depends."""

    rule: Rule
    formats: Formats
    foreach: bool | None = None
    fused: bool | None = None
    capturable: bool = False
    sync_free: bool = False  # A GPU may decide to skip the step, so the step counts must live on it.
    writes_updates: bool = False  # A functional call wants the weights' changes, and not new weights.


class GroupSnapshot(NamedTuple):
    """The param groups as this step sees them. Each list has an entry for each group."""

    setups: list[GroupSetup]
    sizes: list[int]  # How many parameters each group has.
    hypers: list[Hyper]


class Request(NamedTuple):
    """The parameters that one step updates, with their gradients and state.

    A parameter's *position* is its index in `all_params`. Its *row* is its index in `params`.
    """

    groups: GroupSnapshot
    all_params: list[Tensor]  # Those of all groups, in order, with or without a gradient.
    positions: range | tuple[int, ...]  # Sorted indices into `all_params`, parallel to the next three lists.
    params: list[Tensor]
    grads: list[Tensor]
    states: list[State | None]  # None for a parameter that has no state yet.
    describe: Callable[[int], str]  # Names the parameter at a position, for messages.
    adopt: Callable[[int, State], None]  # Applies changes to the state of the parameter at a position.

    def refusal(self, row: int, reason: object) -> RuntimeError:
        return RuntimeError(f"Cannot step {self.describe(self.positions[row])}: {reason}")


class Scaling(NamedTuple):
    """What `GradScaler` hands to an optimizer that unscales and skips for itself."""

    scale: Tensor | None = None
    found_inf: Tensor | None = None


NO_SCALING = Scaling()
