"""SGD. The Triton and C kernels have twins, in their `rules/` folders.

torch keeps the learning rate out of the momentum, so a new rate acts on the whole buffer at once::

    b = momentum * b + (1 - dampening) * g
    w = w - lr * b

With `lr_in_momentum`, as in Keras, each gradient keeps the rate of the step on which it came::

    v = momentum * v - lr * g
    w = w + v

Nesterov's variant looks ahead. In place of b it takes g + momentum * b, and likewise for v.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from .base import Hyper, Inputs, ListOps, Rule, TensorMismatch, is_set, is_zero, read_scalar

# `lr_in_momentum` has a key of its own, so that no checkpoint can be read with the wrong meaning.
STATE_KEYS = _BUFFER, _VELOCITY = ("momentum_buffer", "velocity")


class SGDRule(Rule):
    """A variant has no state, a buffer or a velocity. Its own hyperparameters are those in `read_group`."""

    name = "sgd"
    kernel = "torch_ext_optim.triton_kernels.rules.sgd"
    c_file = "rules/sgd.h"
    state_keys = STATE_KEYS
    optional_in_checkpoints = ("maximize", "nesterov")

    def __init__(self, *states: str, dampened: bool = False) -> None:
        self.states = states
        self.first_step_differs = dampened

    def apply(self, ops: ListOps, inputs: Inputs) -> None:
        weights, grads, states, hyper, _ = inputs
        if not states:
            ops.add_scaled_(weights, grads, -hyper.lr)
            return
        momentum, dampening, nesterov, lr_in_momentum = hyper.own
        buffers = states[0]
        # A velocity already has the rate and the sign in it. A buffer gets them on its way to the weight.
        gain = -hyper.lr if lr_in_momentum else 1 - dampening
        ops.accumulate_(buffers, momentum, grads, gain)
        if not nesterov:
            ops.add_scaled_(weights, buffers, 1.0 if lr_in_momentum else -hyper.lr)
        elif lr_in_momentum:
            ops.add_scaled_(weights, ops.plus_scaled(ops.scaled(grads, gain), buffers, momentum), 1.0)
        else:
            ops.add_scaled_(weights, ops.plus_scaled(grads, buffers, momentum), -hyper.lr)

    def for_first_step(self, hyper: Hyper) -> Hyper:
        """As in torch, the first gradient enters the buffer undampened."""
        momentum, _, *flags = hyper.own
        return hyper._replace(own=(momentum, 0.0, *flags))

    def check_state(self, held: Collection[str]) -> None:
        uses_velocity = _VELOCITY in self.states
        if self.states and (_BUFFER if uses_velocity else _VELOCITY) in held:
            raise TensorMismatch(
                f"its momentum was built with lr_in_momentum={not uses_velocity}, "
                f"but this optimizer has it {uses_velocity}"
            )

    def has_single_pass(self, host_reads_counts: bool) -> bool:
        return _VELOCITY not in self.states  # ATen knows only torch's form.

    def apply_single_pass(self, inputs: Inputs, **amp: Tensor) -> None:
        weights, grads, states, hyper, _ = inputs
        momentum, dampening, nesterov, _ = map(float, hyper.own)
        single_pass: Any = torch._fused_sgd_
        single_pass(
            weights,
            grads,
            states[0] if states else [],
            weight_decay=hyper.weight_decay,
            momentum=momentum,
            lr=hyper.lr,
            dampening=dampening,
            nesterov=bool(nesterov and states),
            maximize=hyper.maximize,
            is_first_step=False,  # A new buffer is zero, and `for_first_step` has removed the dampening.
            **amp,
        )


WITHOUT_MOMENTUM = SGDRule()
_WITH_MOMENTUM = SGDRule(_BUFFER)
_DAMPENED = SGDRule(_BUFFER, dampened=True)
_WITH_VELOCITY = SGDRule(_VELOCITY)


def read_group(group: Mapping[str, Any], lr_in_momentum: bool) -> tuple[Rule, Hyper]:
    """The variant and the hyperparameters that a param group asks for at this step."""
    momentum = read_scalar("momentum", group["momentum"])
    dampening = read_scalar("dampening", group["dampening"])
    hyper = Hyper(
        read_scalar("lr", group["lr"]),
        read_scalar("weight_decay", group["weight_decay"]),
        False,
        is_set(group, "maximize"),
        (momentum, dampening, float(is_set(group, "nesterov")), float(lr_in_momentum)),
    )
    if lr_in_momentum and not is_zero(dampening):
        raise ValueError("lr_in_momentum=True has no dampening: its rule is v = momentum * v - lr * grad")
    if is_zero(momentum):  # As in torch, no buffer is made, and an existing one is left as it is.
        return WITHOUT_MOMENTUM, hyper
    if lr_in_momentum:
        return _WITH_VELOCITY, hyper
    return _WITH_MOMENTUM if is_zero(dampening) else _DAMPENED, hyper
