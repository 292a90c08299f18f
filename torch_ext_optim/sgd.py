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

    bf16 and fp16 weights are rounded up or down at random, with their state, so that small updates add up on
    average. That takes no extra memory.

    The arguments up to `differentiable` are torch's, and the rest are added options. A param group may set
    the last four for its own parameters. `load_state_dict` takes each option that you leave out from the
    checkpoint, except `backend`, `zero_grads` and `shard_group`.

    Args:
        params: parameters, named parameters, or dicts that are param groups.
        lr: the learning rate, as a number or a tensor.
        momentum: the buffer's decay. With 0 there is no buffer, and w = w - lr * g.
        dampening: the share of each gradient that the buffer leaves out.
        weight_decay: the L2 penalty.
        nesterov: use Nesterov's momentum.
        maximize: climb the gradient.
        foreach: True selects torch's tensor ops in place of our kernels.
        fused: True selects the C kernel for fp32 and fp64 on a CPU too, and leaves a GradScaler's unscaling
            to the step. False selects tensor ops.
        differentiable: take torch's own step, which autograd can follow. It goes with none of the added
            options.
        backend: "auto" chooses a path for each parameter, and `explain()` says which. "triton" demands the
            Triton kernels, "native" the C kernel, and "foreach" torch's tensor ops.
        max_grad_norm: clip the global gradient norm as `clip_grad_norm_` does, leaving `.grad` alone.
        max_grad_value: clamp each gradient element as `clip_grad_value_` does, after any norm clipping.
        skip_nonfinite: change nothing on a step with an infinite or NaN gradient.
        zero_grads: zero the gradients in place during the step.
        shard_group: the process group whose ranks hold different parameters, for the global norm.
        lr_in_momentum: use b = momentum * b - lr * g, then w = w + b, as Keras and DL4J do.
        master_weights: keep exact fp32 weights, and fp32 state, for bf16 and fp16 parameters.
        stochastic_rounding: None, the default, rounds bf16 and fp16 weights without masters at random. False
            rounds to the nearest, as torch does. True is as None, but cannot go with `master_weights`. It
            also saves the noise's count in the state, for an exact resume from a distributed checkpoint.
        state_bits: store the buffer in 32 or 16 bits, whatever the parameter's dtype.
        ema_decay: keep an average of each weight, `average = decay * average + (1 - decay) * w`. See
            `averaged_weights()`.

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
