"""Unscale, clip and rewrite gradients."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._rules.base import Inputs, ListOps, Scalar, Tensors, is_zero
from ..._tensors.dtypes import at_least_fp32, widest_dtype
from ..._tensors.memory_layout import without_repeats
from ..._torch_private import is_zero_tensor
from ..interface import Controls


class Conditioning(NamedTuple):
    """What is done to gradients before the rule sees them: unscaling and clipping."""

    factor: Scalar | None  # Unscaling and clipping by norm, in one.
    limit: float | None  # `max_grad_value`.

    def applied(self, grads: Tensors) -> Tensors:
        """New gradients. The given ones are left as they are."""
        if self.factor is not None:
            grads = ListOps().scaled(grads, self.factor)
        if self.limit is not None:
            grads = list(torch._foreach_clamp_min(grads, -self.limit))
            torch._foreach_clamp_max_(grads, self.limit)
        return grads

    def apply_(self, grad: Tensor) -> None:
        if self.factor is not None:
            grad.mul_(self.factor)
        if self.limit is not None:
            grad.clamp_(-self.limit, self.limit)


def clamped_after_decay(inputs: Inputs, greatest: float) -> Inputs:
    """The same inputs, with any L2 decay moved into the gradients, and those clamped to `greatest`.

    Infinity becomes NaN, and so still shows in the weight.
    """
    grads, hyper = inputs.grads, inputs.hyper
    if not hyper.decoupled and not is_zero(hyper.weight_decay):
        # `maximize` will negate the sum, and must not negate the decay.
        decay = -hyper.weight_decay if hyper.maximize else hyper.weight_decay
        grads, hyper = ListOps().plus_scaled(grads, inputs.weights, decay), hyper._replace(weight_decay=0.0)
    clamped = Conditioning(None, greatest).applied(grads)
    torch._foreach_add_(clamped, torch._foreach_sub(grads, grads))
    return inputs._replace(grads=clamped, hyper=hyper)


def write_grads(grads: Tensors, controls: Controls) -> None:
    """Zero or unscale gradients of one device and dtype."""
    if controls.grad_write == "zero":
        torch._foreach_zero_(grads)
    elif controls.grad_write == "unscale":
        write_any_grads(grads, controls)


def write_any_grads(grads: Tensors, controls: Controls) -> None:
    """Zero or unscale gradients of any kind, on any devices. They may share memory."""
    grads = [grad for grad in grads if not is_zero_tensor(grad)]
    if controls.grad_write == "zero":
        for grad in grads:
            grad.zero_()
    elif controls.grad_write == "unscale" and controls.unscale is not None:
        factor = controls.unscale if controls.skip is None else controls.unscale.masked_fill(controls.skip, 1)
        grads = list(map(without_repeats, grads))
        # Widened first: the factor may be too small for fp16.
        unscaled = [
            grad.to(at_least_fp32(grad.dtype)) * factor.to(grad.device, widest_dtype(grad.device))
            for grad in grads
        ]
        for grad, values in zip(grads, unscaled):
            grad.copy_(values)
