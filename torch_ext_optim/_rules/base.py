"""What the step needs to know about an optimizer."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

# A tensor only where reading it would wait for a device.
Scalar = float | Tensor


class Hyper(NamedTuple):
    """One group's hyperparameters for one step. Flags are 0.0 or 1.0."""

    lr: Scalar
    weight_decay: Scalar
    decoupled: float
    maximize: float
    own: tuple[Scalar, Scalar, Scalar, Scalar]  # In the order that the rule's kernel takes them.

    def flat(self) -> tuple[Scalar, ...]:
        return (self.lr, self.weight_decay, self.decoupled, self.maximize, *self.own)


class Packed(NamedTuple):
    """A list of tensors in one run of memory, so that one op can work on them all."""

    whole: Tensor  # Flat, or for a list of one, that one.
    views: list[Tensor]


class Rule(ABC):
    """One variant of an optimizer. Variants are singletons, compared by identity."""

    kernel: ClassVar[str]  # The module in `triton_kernels` with the same formula.
    sparse_refusal: ClassVar[str | None] = None
    uses_spare: ClassVar[bool] = False

    slots: tuple[str, ...]  # The state tensors that are shaped like the parameter.
    required_keys: tuple[str, ...] = ()  # State that holds any of these must hold them all.
    # "saved": the step count is `state["step"]`. "private": it only tells a first step from later ones.
    counting: Literal["saved", "private"] | None

    @abstractmethod
    def apply(
        self,
        targets: list[Tensor],
        grads: list[Tensor],
        states: list[list[Tensor]],
        hyper: Hyper,
        count: Scalar,
        spare: Packed | None,
    ) -> None:
        """Advance `states` and add the weights' change to `targets`.

        Weight decay and `maximize` are already applied. `count` is this step's number, from 1:
        a float, or a vector with one value a tensor. `spare` is room for a temporary like `targets`.
        """

    @abstractmethod
    def apply_aten(
        self,
        weights: list[Tensor],
        grads: list[Tensor],
        states: list[list[Tensor]],
        hyper: Hyper,
        count: float,
    ) -> None:
        """The whole update, weight decay and `maximize` included, by ATen's single-pass CPU op."""

    def aten_handles(self, dtype: torch.dtype) -> bool:
        """Whether that op is right on tensors of this dtype. Others are widened first."""
        return True


def read_scalar(name: str, value: Any) -> Scalar:
    if type(value) is float:
        return value
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"Tensor {name} must be 1-element")
        return float(value.detach()) if value.is_cpu else value
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number or a 1-element tensor, not {value!r}")
    return float(value)


def is_zero(value: Scalar) -> bool:
    """Whether the value is known to be zero without asking a device."""
    return not isinstance(value, Tensor) and value == 0
