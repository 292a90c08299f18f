"""Drop-in SGD."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from ._optimizer.base import FusedOptimizer
from ._options import Options, SGDOptions
from ._rules import sgd
from ._rules.base import Hyper, Rule

__all__ = ["SGD"]


class SGD(FusedOptimizer, torch.optim.SGD):
    """A drop-in `torch.optim.SGD`, with the same arguments and checkpoints, and a faster step.

    For a weight w with gradient g and momentum buffer b, a step does this::

        g = g + weight_decay * w
        b = momentum * b + (1 - dampening) * g    # On the first step, b = g.
        w = w - lr * (g + momentum * b if nesterov else b)

    Without momentum there is no buffer, and w = w - lr * g. The arguments up to `fused` are torch's. These
    are added, and `Adam` describes the shared ones in full. A param group may set the last four for its own
    parameters.

    Args:
        backend: "auto", or one of "triton", "native" and "foreach" to demand that path.
        max_grad_norm: clip the global gradient norm within the step.
        max_grad_value: clamp each gradient element within the step.
        skip_nonfinite: change nothing on a step with an infinite or NaN gradient.
        zero_grads: zero the gradients in place during the step.
        shard_group: the process group whose ranks hold different parameters, for the global norm.
        lr_in_momentum: use b = momentum * b - lr * g, then w = w + b, as Keras and DL4J do.
        master_weights: keep exact fp32 weights, and an fp32 buffer, for bf16 and fp16 parameters.
        stochastic_rounding: round bf16 weights and their buffer at random, without bias.
        state_bits: store the buffer in 32 or 16 bits.
        ema_decay: keep an exponential average of the weights, with this decay.

    Example:
        >>> optimizer = torch_ext_optim.SGD(model.parameters(), lr=0.1, momentum=0.9, max_grad_norm=1.0)
        >>> model(inputs).square().mean().backward()
        >>> optimizer.step()
        >>> optimizer.zero_grad()
    """

    _torch_class = torch.optim.SGD
    _family = "SGD"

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
        **options: Unpack[SGDOptions],
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
            "foreach": foreach,
            "differentiable": differentiable,
            "fused": fused,
        }
        self._construct(params, defaults, options)

    @staticmethod
    def _read_group(group: Mapping[str, Any], options: Options) -> tuple[Rule, Hyper]:
        return sgd.read_group(group, options.lr_in_momentum)
