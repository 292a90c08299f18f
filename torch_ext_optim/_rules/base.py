"""What the step needs to know about an optimizer."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .._matrices.recipe import Recipe
from .._options import read_flag
from .._tensors.unwrap import whole
from .._torch_private import ops_are_intercepted
from .list_ops import ListOps, Scalar, Tensors


class TensorMismatch(ValueError):
    """A tensor cannot be stepped. Whoever catches this adds the parameter's name."""


class Hyper(NamedTuple):
    """One group's hyperparameters for one step."""

    lr: Scalar
    weight_decay: Scalar
    decoupled: bool  # Whether weight decay shrinks the weight, as in AdamW, or is added to the gradient.
    maximize: bool
    own: tuple[Scalar, ...]  # The rule's own: at most four, in the order that its kernels take them.
    ema_decay: float = 0.0  # Unused where no average is kept.

    def with_ema_decay(self, decay: float) -> "Hyper":
        """A step calls this for every group, and `_replace` takes three times as long."""
        return Hyper(self.lr, self.weight_decay, self.decoupled, self.maximize, self.own, decay)


class Inputs(NamedTuple):
    """What a rule works on. The lists of tensors are parallel, with an entry for each parameter."""

    weights: Tensors
    grads: Tensors
    states: list[Tensors]  # A list for each of the rule's `states`.
    hyper: Hyper
    step: Scalar  # This step's number, from 1. It means nothing unless the rule `counts_steps`.


class Rule(ABC):
    """One variant of an optimizer. Variants are singletons, compared by identity."""

    name: ClassVar[str]  # Its key among the tuned launch settings, if it has any.
    kernel: ClassVar[str]  # The module with the same formula in Triton.
    c_file: ClassVar[str | None] = None  # The same formula in C, if there is one. See `_backends/native/c/`.
    sparse_refusal: ClassVar[str | None] = None
    ranks_must_agree: ClassVar[bool] = False  # Whether ranks compare each step before they take it.
    state_keys: ClassVar[tuple[str, ...]]  # The state keys of all its variants.
    # The group keys that a checkpoint may lack, as torch's old ones do. The optimizer then keeps its own.
    optional_in_checkpoints: ClassVar[tuple[str, ...]] = ()
    # Group keys that describe the model, and not the run. A checkpoint gives only those left out.
    layout_keys: ClassVar[tuple[str, ...]] = ()

    states: tuple[str, ...]  # The keys of its state tensors, which are shaped like the parameter.
    counts_steps = False  # Whether `apply` needs the step's number, which is kept in `state["step"]`.
    first_step_differs = False  # Whether new state must be stepped with `for_first_step(hyper)`.
    recipe: Recipe | None = None  # Set if what `apply` adds must be orthogonalised before it moves a weight.

    @abstractmethod
    def apply(self, ops: ListOps, inputs: Inputs) -> None:
        """Advance the states, and add each weight's change to `inputs.weights`, in place.

        Weight decay and `maximize` have been applied. Do not read the weights: for a functional call with
        `updates`, they are the updates so far.
        """

    def for_first_step(self, hyper: Hyper) -> Hyper:
        """The hyperparameters for a parameter whose state has just been made."""
        return hyper

    def check_state(self, held: Collection[str]) -> None:  # noqa: B027
        """Raise `TensorMismatch` if state with these keys is not this rule's."""

    def check_param(self, param: Tensor) -> None:  # noqa: B027
        """Raise `TensorMismatch` if this rule cannot step a parameter of this shape or kind."""

    def has_single_pass(self, host_reads_counts: bool) -> bool:
        """Whether ATen has one op for the whole update, which may need the host to know the step."""
        return False

    def apply_single_pass(self, inputs: Inputs, **amp: Tensor) -> None:
        """The whole update by that op, weight decay and `maximize` included. `amp` is a GradScaler's part.

        Of the hyperparameters, only `lr` may be a tensor.
        """
        raise NotImplementedError


def apply_rule(rule: Rule, ops: ListOps, inputs: Inputs, updates: Tensors | None = None) -> None:
    """Advance the states, and change the weights. Given `updates`, the changes are added to those instead."""
    weights, grads, states, hyper, count = inputs
    if hyper.maximize:
        grads = list(torch._foreach_neg(grads))
    if not hyper.decoupled and not is_zero(hyper.weight_decay):
        grads = ops.plus_scaled(grads, weights, hyper.weight_decay)
    # The share of each weight that decoupled decay takes away.
    shrink = hyper.lr * hyper.weight_decay if hyper.decoupled and not is_zero(hyper.weight_decay) else 0.0
    if updates and not is_zero(shrink):
        ops.add_scaled_(updates, weights, -shrink)
    elif not is_zero(shrink):
        ops.scale_(weights, 1 - shrink)
    rule.apply(ops, Inputs(updates or weights, grads, states, hyper, count))


def read_scalar(name: str, value: Any) -> Scalar:
    """A hyperparameter as a float, unless reading it would wait for a device."""
    if type(value) is float:
        return value
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"Tensor {name} must be 1-element")
        value = whole(value)
        return float(value.detach()) if may_read(value) else value
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number or a 1-element tensor, not {value!r}")
    return float(value)


def is_set(group: Mapping[str, Any], name: str) -> bool:
    """A flag's value. Text such as "false" is refused, where Python would take it for true."""
    value = group[name]
    return value is True or (bool(value) and read_flag(name, value))


def may_read(value: Tensor) -> bool:
    """Whether the host can have the value without waiting for a device, or hiding it from a tracer."""
    return value.is_cpu and not ops_are_intercepted()


def is_zero(value: Scalar) -> bool:
    """Whether the value is known to be zero without asking a device."""
    return isinstance(value, (float, int)) and value == 0
