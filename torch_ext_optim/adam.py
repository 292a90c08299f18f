"""Drop-in Adam and AdamW."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from ._optimizer.base import FusedOptimizer
from ._options import AdamOptions, Options
from ._rules import adam
from ._rules.base import Hyper, Rule

__all__ = ["Adam", "AdamW"]


class Adam(FusedOptimizer, torch.optim.Adam):
    """A drop-in `torch.optim.Adam`, with the same arguments and checkpoints, and a faster step.

    For a weight w with gradient g, step number t does this::

        g = g + weight_decay * w
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        w = w - lr * (m / (1 - beta1**t)) / (sqrt(v / (1 - beta2**t)) + eps)

    With `amsgrad=True` the last line uses the largest v so far. The arguments up to `decoupled_weight_decay`
    are torch's. These are added, and a param group may set the last four for its own parameters.

    Args:
        backend: "auto" chooses a path for each parameter, and `explain()` says which. "triton" demands the
            Triton kernels, "native" the CPU kernel, and "foreach" torch's tensor ops.
        max_grad_norm: clip the global gradient norm as `clip_grad_norm_` does, leaving `.grad` alone.
        max_grad_value: clamp each gradient element as `clip_grad_value_` does, after any norm clipping.
        skip_nonfinite: change nothing on a step with an infinite or NaN gradient.
        zero_grads: zero the gradients in place during the step.
        shard_group: the process group whose ranks hold different parameters, for the global norm.
        eps_hat: add `eps` before the bias correction, as Keras and TensorFlow do.
        master_weights: keep exact fp32 weights, and fp32 state, for bf16 and fp16 parameters.
        stochastic_rounding: round bf16 weights and their state up or down at random, so that small updates
            add up on average. It needs no extra memory, and cannot go with `master_weights`.
        state_bits: store each moment in 32, 16 or 8 bits, whatever the parameter's dtype.
        ema_decay: keep an average of each weight, `average = decay * average + (1 - decay) * w`. See
            `averaged_weights()`. A param group can change the decay, or keep no average with None, but only
            the constructor switches averaging on.

    Example:
        >>> optimizer = torch_ext_optim.Adam(model.parameters(), lr=1e-3, max_grad_norm=1.0)
        >>> model(inputs).square().mean().backward()
        >>> optimizer.step()
        >>> optimizer.zero_grad()
    """

    _torch_class = torch.optim.Adam
    _family = "Adam"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **options: Unpack[AdamOptions],
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "foreach": foreach,
            "maximize": maximize,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        self._construct(params, defaults, options)

    @staticmethod
    def _read_group(group: Mapping[str, Any], options: Options) -> tuple[Rule, Hyper]:
        return adam.read_group(group, options.eps_hat)


class AdamW(Adam, torch.optim.AdamW):
    """A drop-in `torch.optim.AdamW`, with the same arguments and checkpoints, and a faster step.

    For a weight w with gradient g, step number t does this::

        w = w * (1 - lr * weight_decay)
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        w = w - lr * (m / (1 - beta1**t)) / (sqrt(v / (1 - beta2**t)) + eps)

    The arguments up to `fused` are torch's. These are added, and `Adam` describes them in full. A param group
    may set the last four for its own parameters.

    Args:
        backend: "auto", or one of "triton", "native" and "foreach" to demand that path.
        max_grad_norm: clip the global gradient norm within the step.
        max_grad_value: clamp each gradient element within the step.
        skip_nonfinite: change nothing on a step with an infinite or NaN gradient.
        zero_grads: zero the gradients in place during the step.
        shard_group: the process group whose ranks hold different parameters, for the global norm.
        eps_hat: add `eps` before the bias correction, as Keras and TensorFlow do.
        master_weights: keep exact fp32 weights, and fp32 state, for bf16 and fp16 parameters.
        stochastic_rounding: round bf16 weights and their state at random, without bias.
        state_bits: store each moment in 32, 16 or 8 bits.
        ema_decay: keep an exponential average of the weights, with this decay.

    Example:
        Train bf16 weights in 6 bytes a parameter, but keep 32-bit state for the embedding:

        >>> model.bfloat16()
        >>> groups = [
        ...     {"params": model.embedding.parameters(), "state_bits": 32},
        ...     {"params": model.layers.parameters()},
        ... ]
        >>> optimizer = torch_ext_optim.AdamW(groups, lr=1e-4, stochastic_rounding=True, state_bits=8)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = True,  # For libraries that pass `optimizer.defaults` back in.
        **options: Unpack[AdamOptions],
    ) -> None:
        if not decoupled_weight_decay:
            raise ValueError("AdamW always decouples its weight decay. For an L2 penalty, use Adam.")
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
            **options,
        )
