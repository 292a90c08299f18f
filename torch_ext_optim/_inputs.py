"""What one step is given, whether by an optimizer or by a functional call."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from torch import Tensor

from ._rules.base import Hyper, Rule

State = dict[str, Any]
GradWrite = Literal["keep", "zero", "unscale"]

COUNT_KEY = "step"
UPDATE_KEY = "update"  # Only functional calls have this slot.


class GroupSetup(NamedTuple):
    """The part of a param group on which a plan depends."""

    rule: Rule
    size: int
    foreach: bool | None = None
    fused: bool | None = None
    capturable: bool = False
    sync_free: bool = False  # A device decides something, so step counts must live there.
    writes_updates: bool = False


class StepInputs(NamedTuple):
    setups: list[GroupSetup]
    hypers: list[Hyper]
    # These three run over all groups in order.
    params: list[Tensor]
    grads: list[Tensor | None]
    states: list[State | None]
    describe: Callable[[int], str]  # Names a parameter, for errors.
    adopt: Callable[[int, State], State]  # Adds entries to a parameter's state, and returns it.


class Controls(NamedTuple):
    """What the step does to all gradients. The tensors are 0-dim, and None where nothing is to be done."""

    unscale: Tensor | None = None
    clip: Tensor | None = None
    skip: Tensor | None = None
    grad_write: GradWrite = "keep"
