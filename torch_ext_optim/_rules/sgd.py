"""SGD in tensor ops. `triton_kernels/sgd.py` is the twin."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from . import ops
from .base import Hyper, Packed, Rule, Scalar, is_zero, read_scalar


class SGDRule(Rule):
    kernel = "sgd"

    def __init__(self, *slots: str, dampened: bool = False) -> None:
        self.slots = slots
        self.counting = "private" if dampened else None

    def apply(
        self,
        targets: list[Tensor],
        grads: list[Tensor],
        states: list[list[Tensor]],
        hyper: Hyper,
        count: Scalar,
        spare: Packed | None,
    ) -> None:
        if not states:
            ops.add_scaled_(targets, grads, -hyper.lr)
            return
        momentum, dampening, nesterov, lr_in_momentum = hyper.own
        buffers = states[0]
        # The first gradient enters the buffer undampened.
        past_first = (count > 1).to(count.dtype) if isinstance(count, Tensor) else count > 1
        gain = -hyper.lr if lr_in_momentum else 1 - dampening * past_first
        ops.accumulate_(buffers, momentum, grads, gain)
        if not nesterov:
            ops.add_scaled_(targets, buffers, 1.0 if lr_in_momentum else -hyper.lr)
        elif lr_in_momentum:
            ops.add_scaled_(targets, ops.plus_scaled(ops.scaled(grads, gain), buffers, momentum), 1.0)
        else:
            ops.add_scaled_(targets, ops.plus_scaled(grads, buffers, momentum), -hyper.lr)

    def apply_aten(
        self,
        weights: list[Tensor],
        grads: list[Tensor],
        states: list[list[Tensor]],
        hyper: Hyper,
        count: float,
    ) -> None:
        momentum, dampening, nesterov, _ = map(float, hyper.own)
        torch._fused_sgd_(
            weights,
            grads,
            states[0] if states else [],
            weight_decay=float(hyper.weight_decay),
            momentum=momentum,
            lr=float(hyper.lr),
            dampening=dampening if count > 1 else 0.0,
            nesterov=bool(nesterov and states),
            maximize=bool(hyper.maximize),
            is_first_step=False,
        )

    def aten_handles(self, dtype: torch.dtype) -> bool:
        return dtype.itemsize > 2 or _aten_steps_every_element(dtype)


@functools.cache
def _aten_steps_every_element(dtype: torch.dtype) -> bool:
    """In some torch releases, 2.11 and 2.13 among them, the op leaves most 16-bit elements as they were."""
    grad = (torch.arange(1001, device="cpu") % 7 + 1).to(dtype)
    weight, buffer = 8 * grad, 4 * grad
    _MOMENTUM.apply_aten([weight], [grad], [[buffer]], Hyper(1.0, 0.0, 0.0, 0.0, (0.5, 0.0, 0.0, 0.0)), 2.0)
    return torch.equal(weight, 5 * grad) and torch.equal(buffer, 3 * grad)


_PLAIN = SGDRule()
_MOMENTUM = SGDRule("momentum_buffer")
_DAMPENED = SGDRule("momentum_buffer", dampened=True)
# A key of its own, so that no checkpoint can be read with the wrong meaning.
_VELOCITY = SGDRule("velocity")


def read_group(group: Mapping[str, Any], lr_in_momentum: bool) -> tuple[Rule, Hyper]:
    momentum = read_scalar("momentum", group["momentum"])
    dampening = read_scalar("dampening", group["dampening"])
    hyper = Hyper(
        read_scalar("lr", group["lr"]),
        read_scalar("weight_decay", group["weight_decay"]),
        0.0,
        1.0 if group["maximize"] else 0.0,
        (momentum, dampening, 1.0 if group["nesterov"] else 0.0, float(lr_in_momentum)),
    )
    if lr_in_momentum and not is_zero(dampening):
        raise ValueError("lr_in_momentum=True has no dampening: its rule is v = momentum * v - lr * grad")
    if is_zero(momentum):
        return _PLAIN, hyper
    if lr_in_momentum:
        return _VELOCITY, hyper
    return _MOMENTUM if is_zero(dampening) else _DAMPENED, hyper
