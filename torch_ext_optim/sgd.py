"""Drop-in SGD."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ._optimizer import FusedOptimizer
from ._options import Backend, Options
from ._rules import sgd
from ._rules.base import Hyper, Rule

__all__ = ["SGD"]


class SGD(FusedOptimizer, torch.optim.SGD):
    """`torch.optim.SGD`, with the same arguments and checkpoints. `Adam` describes the shared additions.

    Args:
        lr_in_momentum: use v = momentum * v - lr * grad, then w += v, as Keras and DL4J do.
    """

    _torch_class = torch.optim.SGD
    _slot_keys = ("momentum_buffer", "velocity")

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
    ) -> None:
        options = Options(
            backend,
            max_grad_norm,
            max_grad_value,
            skip_nonfinite,
            zero_grads,
            master_weights,
            lr_in_momentum=lr_in_momentum,
        )
        self._set_options(options, shard_group)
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
        return sgd.read_group(group, self._stepper.options.lr_in_momentum)
