"""Drop-in SGD."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ._optimizer.base import FusedOptimizer
from ._options import Backend, StateBits
from ._rules import sgd
from ._rules.base import Hyper, Rule

__all__ = ["SGD"]


class SGD(FusedOptimizer, torch.optim.SGD):
    """`torch.optim.SGD`, with the same arguments and checkpoints. `Adam` describes the shared additions.

    Args:
        lr_in_momentum: use v = momentum * v - lr * grad, then w += v, as Keras and DL4J do.
    """

    _torch_class = torch.optim.SGD
    _state_keys = sgd.STATE_KEYS

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        backend: Backend = "auto",
        max_grad_norm: float | None = None,
        max_grad_value: float | None = None,
        skip_nonfinite: bool = False,
        zero_grads: bool = False,
        master_weights: bool = False,
        shard_group: Any = None,
        lr_in_momentum: bool = False,
        stochastic_rounding: bool = False,
        state_bits: StateBits | None = None,
        ema_decay: float | None = None,
    ) -> None:
        self._set_options(
            shard_group,
            backend=backend,
            max_grad_norm=max_grad_norm,
            max_grad_value=max_grad_value,
            skip_nonfinite=skip_nonfinite,
            zero_grads=zero_grads,
            master_weights=master_weights,
            stochastic_rounding=stochastic_rounding,
            state_bits=state_bits,
            ema_decay=ema_decay,
            lr_in_momentum=lr_in_momentum,
        )
        self._torch_class.__init__(
            self,
            params,
            lr,
            momentum,
            dampening,
            weight_decay,
            nesterov,
            maximize=maximize,
            foreach=foreach,
            differentiable=differentiable,
            fused=fused,
        )

    def _read_group(self, group: Mapping[str, Any]) -> tuple[Rule, Hyper]:
        return sgd.read_group(group, self._step_driver.options.flags["lr_in_momentum"])
